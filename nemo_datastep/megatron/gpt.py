"""The default forward step: megatron-core's `GPTModel` on any batch that the data step knows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.errors import BatchError, LayoutError
from nemo_datastep.head import positions_of
from nemo_datastep.megatron import head, masks
from nemo_datastep.megatron.chunks import Chunk, running_chunk
from nemo_datastep.running.loss import masked_sum, offer_sum
from nemo_datastep.step.host import on_host
from nemo_datastep.step.packed_params import params_for
from nemo_datastep.step.rows import Rows
from nemo_datastep.step.share import Share, refuse

Output = Tensor | tuple[Tensor, Tensor]


def gpt_forward_step(model: nn.Module, batch: Mapping[str, Any], *, per_token: bool = False) -> Output:
    """Run one chunk of a `GPTModel` on a Megatron or Hugging Face batch, dense or packed.

    Before the last stage it returns activations. On the last it returns per-token losses, or logits if
    `labels` is absent or `None`. For unshifted labels, which it shifts, it returns (sum, count).
    With `per_token`, it returns the weighted losses for any labels: 0 where nothing is trained on.
    """
    share = Share(batch)
    keys, tokens = share.keys, share.tensors.tokens
    if not keys.has_ids or keys.parent or not isinstance(batch, Mapping):
        found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise BatchError(f"gpt_forward_step needs a dict with 'tokens' or 'input_ids', not {found}.")
    chunk, part = running_chunk(model), share.part
    if chunk.config.context_parallel_size > live.current_rank().topology.cp:
        raise LayoutError("The model is context-parallel, and its run has ended. Use trainer.predict or parallel_run.")
    labels = share.labels() if keys.labels and len(keys.labels) == 1 else None
    weights = share.weights(labels)
    if problem := part.fault or (labels is not None and share.targets.objection) or _positions_problem(chunk, share):
        refuse(problem)
    inputs = dict(input_ids=tokens, position_ids=share.positions(), labels=labels, loss_mask=weights)  # noqa: C408
    if share.tensors.padding_mask is not None:
        inputs["padding_mask"] = share.tensors.padding_mask
    mask, packed = masks.for_chunk(chunk, share), None
    rows = share.tensors.shape[0] if share.tensors.shape else 1
    if part.documents is not None and not part.fault:
        packed = params_for(part.documents, share.device, masks.is_causal(chunk))
        if rows > 1:  # packed attention takes one long row
            inputs = {name: _one_row(tensor, rows) for name, tensor in inputs.items()}
            mask = masks.one_row(mask, rows)
    if (scope := live.current_scope()) is not None:
        scope.running = part
    arguments = inputs | {"attention_mask": mask, "packed_seq_params": packed}
    if labels is None or weights is None or not chunk.post_process:
        output = chunk(**arguments)
        return output.reshape(rows, -1, *output.shape[2:]) if chunk.post_process and packed else output

    return _losses(chunk, arguments, share, weights, per_token)


def _losses(chunk: Chunk, arguments: dict[str, Any], share: Share, weights: Tensor, per_token: bool) -> Output:
    """Run the last stage, through our head where that serves."""
    is_summed = not per_token and not share.targets.shifted
    if head.has_a_plain_head(chunk) and not share.part.fault and share.has_constant_weights:
        head.add_hooks(chunk)
        # Losses that are returned unweighted may yet get other weights than the batch's.
        positions = positions_of(share, chunk.vocab_size, only_trained=per_token or is_summed, summed=not per_token)
        output = chunk(**arguments, **{head.POSITIONS: positions})
        if is_summed:
            return output.total, weights.float().sum()
        losses = positions.spread(output.each)
        if not per_token:
            offer_sum(losses, output.total, share)
    else:
        losses = chunk(**arguments).reshape(share.tensors.shape or weights.shape)
    if per_token:
        return losses.masked_fill(weights == 0, 0) * weights
    return masked_sum(losses, weights) if is_summed else losses


def _one_row(tensor: Tensor | None, rows: int) -> Tensor | None:
    return None if tensor is None else tensor.expand(*tensor.shape[:-2], rows, -1).flatten(-2).unsqueeze(-2)


def _positions_problem(chunk: nn.Module, share: Share) -> str | None:
    kind = getattr(chunk, "position_embedding_type", None)
    if kind == "mrope" and not share.part.rows.positioned:
        return "The model's positions have three axes (mrope), which only the dataset knows. Add 'position_ids'."
    unknown = share.tensors.positions is None and not share.part.is_whole
    if kind == "learned_absolute" and share.tensors.tokens is not None and unknown:
        return "The model has learned positions, and the data step cut the batch without 'position_ids'. Add them."
    if kind in ("rope", "yarn") and share.part.is_whole and (jump := _first_jump(share.part.rows)) is not None:
        return (
            f"'position_ids' do not go up by one at token {jump[1]} of row {jump[0]}, and megatron-core's RoPE would "
            "ignore that: it counts the tokens of each document. If a new document starts there, give boundaries "
            "such as 'cu_seqlens'. Otherwise leave the positions out, or train under FSDP2Strategy, which uses them."
        )
    return None


def _first_jump(rows: Rows) -> list[int] | None:
    """RoPE sees only distances, so positions may start anywhere, and again where a square mask hides what is before."""
    places = np.argwhere(rows.position_jumps())
    matrix = rows.matrix
    if len(places) and matrix is not None and matrix.dtype is torch.bool and matrix.shape[-2] == rows.shape[1]:
        hidden = on_host(matrix).reshape(len(matrix), -1, *matrix.shape[-2:])[:, 0]
        row, slot = places.T
        places = places[~hidden[row % len(hidden), slot, slot - 1]]
    return places[0].tolist() if len(places) else None


def check_labels(chunk: nn.Module, _: tuple[object, ...], inputs: dict[str, Tensor | None]) -> None:
    """A hook for a `GPTModel`, which trains on `labels` as they are, whoever calls it."""
    scope, labels = live.current_scope(), inputs.get("labels")
    for known in (scope.carried or ()) if scope is not None else ():
        if known.gave("labels", labels):
            if not known.targets.shifted and (known.targets.declared or known.targets.copies):
                refuse("GPTModel does not shift its labels. Pass it 'shift_labels', or use gpt_forward_step.")
            elif known.targets.objection and known.targets.shifted:
                refuse(known.targets.objection)
