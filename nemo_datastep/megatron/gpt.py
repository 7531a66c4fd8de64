"""The default forward step: megatron-core's `GPTModel` on any batch that the data step knows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.megatron.attention import ContextParallelAttention
from nemo_datastep.megatron.chunks import running_chunk
from nemo_datastep.megatron.loss import masked_sum
from nemo_datastep.step import huggingface
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.packed_params import documents_of, params_for


def gpt_forward_step(model: Any, batch: Mapping[str, Any]) -> Any:
    """Run one chunk of a `GPTModel` on a Megatron or Hugging Face batch, dense or packed.

    Before the last stage it returns activations. On the last it returns per-token losses, or logits if
    `labels` is absent or `None`. For a Hugging Face batch, whose labels it shifts, it returns (sum, count).
    """
    if not isinstance(batch, Mapping) or not ("tokens" in batch or "input_ids" in batch):
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise BatchError(f"gpt_forward_step needs a dict with 'tokens' or 'input_ids', not {found}.")
    chunk, packed = running_chunk(model), documents_of(batch)
    documents = packed and packed[0]
    tokens = batch["tokens" if "tokens" in batch else "input_ids"]
    positions, labels, weights = batch.get("position_ids"), batch.get("labels"), batch.get("loss_mask")
    is_hf = "input_ids" in batch and "loss_mask" not in batch
    if is_hf and labels is not None:
        labels = batch.get("shift_labels")
        labels = huggingface.shifted(batch["labels"], documents) if labels is None else labels
    if weights is None and labels is not None:
        weights = labels != IGNORE_INDEX  # the MTP loss would otherwise count every token
    if positions is None and tokens is not None and live.current_rank().topology.cp == 1:
        positions = huggingface.positions(tokens.shape, documents).to(tokens.device, non_blocking=True)
    inputs = {"input_ids": tokens, "position_ids": positions, "labels": labels, "loss_mask": weights}
    if batch.get("padding_mask") is not None:
        inputs["padding_mask"] = batch["padding_mask"]
    rows = next((len(t) for t in (tokens, labels) if t is not None), 1)
    if packed and rows > 1:  # packed attention takes one long row
        inputs = {name: _one_row(tensor, rows) for name, tensor in inputs.items()}
    mask = _megatron_mask(chunk, batch.get("attention_mask"))
    output = chunk(**inputs, attention_mask=mask, packed_seq_params=packed and params_for(*packed))
    if not chunk.post_process:
        return output
    if packed and rows > 1:
        output = output.reshape(rows, -1, *output.shape[2:])
    return masked_sum(output, weights) if is_hf and weights is not None else output


def _one_row(tensor: Tensor | None, rows: int) -> Tensor | None:
    return None if tensor is None else tensor.expand(*tensor.shape[:-2], rows, -1).flatten(-2).unsqueeze(-2)


def _megatron_mask(chunk: Any, mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.ndim < 2 or mask.shape[1:].numel() == 1:
        return None
    if mask.ndim > 2:
        return mask
    # A [B, S] mask is Hugging Face's, in which 1 keeps a token.
    layers = chunk.decoder.layers
    if not layers or isinstance(layers[0].self_attention.core_attention, ContextParallelAttention):
        return (mask == 0)[:, None, None]
    # Other cores ignore such a mask or drop causality for it. Causal attention never sees right padding.
    torch._assert_async(
        (mask[:, 1:] <= mask[:, :-1]).all(),
        "'attention_mask' pads on the left, which only ContextParallelAttention can follow. Pad on the right.",
    )
    return None
