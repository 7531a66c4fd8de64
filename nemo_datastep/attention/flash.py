"""torch's flash kernel for sequences of varying length, and the rules for when it can run."""

from __future__ import annotations

import functools
import logging

import torch
from torch import Tensor

from nemo_datastep.attention.segments import CAUSAL, Segments

log = logging.getLogger("nemo_datastep")

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_LARGEST_HEAD = 256
_HEAD_MULTIPLE = 8
_OLDEST_CAPABILITY = (8, 0)


def can_run(query: Tensor, value: Tensor, segments: Segments, dropout: float) -> bool:
    """Whether the kernel serves this call. On a GPU, each reason why it does not is logged once."""
    if not query.is_cuda:
        return False
    obstacle = _obstacle(query, value, segments, dropout)
    if obstacle is not None:
        _log_fallback(obstacle)
    return obstacle is None


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    """Attend inside each segment. The tensors are [tokens, heads, dim], and keys and values may have fewer heads."""
    keys_before, keys_after = segments.window
    # The public varlen_attn wraps this operator, but it takes a scale and fewer key heads only from torch 2.12 on.
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        segments.cu_queries,
        segments.cu_keys,
        max(run.queries for run in segments.runs),
        max(run.keys for run in segments.runs),
        dropout_p=0.0,
        is_causal=segments.window == CAUSAL,
        return_debug_mask=False,
        scale=scale,
        window_size_left=keys_before,
        window_size_right=keys_after,
    )
    return output


def _obstacle(query: Tensor, value: Tensor, segments: Segments, dropout: float) -> str | None:
    head_size = query.shape[-1]
    if query.dtype not in _HALF_DTYPES:
        return f"it computes in {query.dtype}, and the kernel needs half precision"
    if dropout:
        return "it has dropout"
    if head_size != value.shape[-1]:
        return "its queries and values differ in size"
    if head_size > _LARGEST_HEAD or head_size % _HEAD_MULTIPLE:
        return f"its head size of {head_size} is no multiple of {_HEAD_MULTIPLE} up to {_LARGEST_HEAD}"
    if not segments.suits_flash_attention:
        return "its window reaches past the queries of a segment"
    if _capability(query.device) < _OLDEST_CAPABILITY:
        return "the GPU is older than Ampere"
    return None


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def _log_fallback(obstacle: str) -> None:
    log.warning("Attention runs without the flash kernel, which is slower, because %s.", obstacle)
