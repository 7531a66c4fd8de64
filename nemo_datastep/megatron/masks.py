"""A batch's attention mask as a chunk's attention core takes it, or a refusal where the core would ignore it."""

from __future__ import annotations

import numpy as np
import torch
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor, nn

from nemo_datastep.megatron.attention import ContextParallelAttention
from nemo_datastep.step.host import host_tensor
from nemo_datastep.step.rows import Rows
from nemo_datastep.step.share import Share, refuse

_OTHER_CORE = "Use gpt_layer_spec(), whose ContextParallelAttention follows it."


def _attention(chunk: nn.Module) -> Attention | None:
    return next((module for module in chunk.modules() if isinstance(module, Attention)), None)


def is_causal(chunk: nn.Module) -> bool:
    attention = _attention(chunk)
    return attention is None or "causal" in attention.attn_mask_type.name


def for_chunk(chunk: nn.Module, share: Share) -> Tensor | None:
    """Bool, with four axes, and True where a key is hidden."""
    if (mask := share.tensors.mask) is None or mask.ndim < 2 or mask.shape[1:].numel() == 1:
        return None
    rows, attention = share.part.rows, _attention(chunk)
    if getattr(chunk, "mtp_process", False) and rows.pads_before_a_token():
        refuse("'attention_mask' pads on the left, where multi-token prediction would learn from it. Pad on the right.")
    if attention is None:
        return None
    core = attention.core_attention
    if mask.ndim > 2:
        if rows.matrix is not None and (problem := _matrix_problem(rows, core, is_causal(chunk))):
            refuse(problem)
        return mask
    # A [B, S] mask is Hugging Face's, in which 0 hides a token.
    if rows.additive:
        refuse("'attention_mask' [B, S] holds negative numbers. Give 1 for a token and 0 for padding.")
        return None
    if isinstance(core, ContextParallelAttention):
        is_needless = is_causal(chunk) and share.part.is_whole and not rows.pads_before_a_token()
        return None if is_needless else (mask == 0)[:, None, None]
    # Other cores ignore such a mask or drop causality for it. Causal attention never sees right padding.
    if rows.pads_before_a_token():
        refuse(f"'attention_mask' pads on the left, which this attention core cannot follow. {_OTHER_CORE}")
    return None


def one_row(mask: Tensor | None, rows: int) -> Tensor | None:
    """A mask of keys for rows that are joined."""
    if mask is not None and mask.shape[-2] > 1:
        refuse(f"'attention_mask' {list(mask.shape)} cannot follow packed rows that are joined. Drop the mask.")
        return None
    return None if mask is None else mask.expand(rows, -1, -1, -1).reshape(1, 1, 1, -1)


def _matrix_problem(rows: Rows, core: object, causal: bool) -> str | None:
    assert rows.matrix is not None
    length = rows.matrix.shape[-1]
    if rows.matrix.dtype is not torch.bool or rows.matrix.shape[-2] not in (1, length):
        return None if _follows_masks(core) or not causal else _ignored("cannot be checked against it")
    # On the device this waits, but only for a batch that the step did not see.
    hidden = host_tensor(rows.matrix)
    if hidden.shape[-2] > 1 and (hidden.diagonal(dim1=-2, dim2=-1).all(-1) & ~hidden[..., 0, :].all(-1)).any():
        return (
            "'attention_mask' hides every token from itself, so True seems to keep a key in it, as in Hugging "
            "Face's masks. In megatron-core True hides one: pass ~mask."
        )
    if _follows_masks(core) or not causal or _is_implied(hidden.numpy(), rows):
        return None
    return _ignored("is not the causal one")


def _ignored(reason: str) -> str:
    return f"This causal attention core ignores 'attention_mask', and the batch's mask {reason}. {_OTHER_CORE}"


def _follows_masks(core: object) -> bool:
    plain = isinstance(core, DotProductAttention) and not core.scale_mask_softmax.scaled_masked_softmax_fusion
    return plain or isinstance(core, ContextParallelAttention)


def _is_implied(hidden: np.ndarray, rows: Rows) -> bool:
    """Whether each token sees just what causal attention inside documents lets it see."""
    length = hidden.shape[-1]
    places = np.arange(length)
    first = np.zeros((1, length), dtype=np.int64)
    if rows.packed and rows.documents is not None and rows.shape[1] == length:
        first = places - rows.documents.offsets().reshape(rows.shape)
    hidden = hidden.reshape(len(hidden), -1, *hidden.shape[-2:])
    if hidden.shape[-2] == 1:  # of keys alone: it may hide only what ends a row
        return not (hidden[..., :-1] & ~hidden[..., 1:]).any()
    implied = (places > places[:, None]) | (places < first[:, None, :, None])
    is_padding = np.logical_and.accumulate(hidden.diagonal(axis1=-2, axis2=-1)[..., ::-1], axis=-1)[..., ::-1]
    return not ((hidden != implied).any(axis=-1) & ~is_padding).any()
