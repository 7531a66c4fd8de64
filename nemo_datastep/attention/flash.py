"""torch's flash kernel for sequences of varying length, and the rules for when it can run."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_datastep.attention.segments import CAUSAL, Segments

log = logging.getLogger("nemo_datastep")

Gather = Callable[[Tensor], tuple[Tensor, ...]]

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
    output, *_ = _forward(query, key, value, segments, scale)
    return output


def gathering_attention(query: Tensor, own: Tensor, gather: Gather, segments: Segments, scale: float | None) -> Tensor:
    """As `flash_attention`, on the keys and values that `gather` makes of `own`. Only `own` is kept for backward."""
    return _GatheringAttention.apply(query, own, gather, segments, scale)


class _GatheringAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, own: Tensor, gather: Gather, segments: Segments, scale: float | None
    ) -> Tensor:
        key, value = gather(own)
        output, log_sum_exp, seed, offset, _ = _forward(query, key, value, segments, scale)
        ctx.save_for_backward(query, own, output, log_sum_exp, seed, offset)
        ctx.gather, ctx.segments, ctx.scale = gather, segments, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        query, own, output, log_sum_exp, seed, offset = ctx.saved_tensors
        with torch.enable_grad():
            own = own.detach().requires_grad_()
            key, value = ctx.gather(own)
        tensors = of_output.contiguous(), query, key.detach(), value.detach(), output, log_sum_exp
        of_query, of_key, of_value = torch.ops.aten._flash_attention_backward(
            *tensors, *_shapes(ctx.segments), seed, offset, **_options(ctx.segments, ctx.scale)
        )
        (of_own,) = torch.autograd.grad((key, value), own, (of_key, of_value))
        return of_query, of_own, None, None, None


def _forward(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> tuple[Tensor, ...]:
    # The public varlen_attn wraps this operator, but it takes a scale and fewer key heads only from torch 2.12 on.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *_shapes(segments), return_debug_mask=False, **_options(segments, scale)
    )


def _shapes(segments: Segments) -> tuple[Tensor, Tensor, int, int, float, bool]:
    """The arguments that follow the tensors, in the forward and the backward kernel."""
    most_queries = max(run.queries for run in segments.runs)
    most_keys = max(run.keys for run in segments.runs)
    dropout = 0.0
    return segments.cu_queries, segments.cu_keys, most_queries, most_keys, dropout, segments.window == CAUSAL


def _options(segments: Segments, scale: float | None) -> dict[str, float | None]:
    keys_before, keys_after = segments.window
    return {"scale": scale, "window_size_left": keys_before, "window_size_right": keys_after}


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
