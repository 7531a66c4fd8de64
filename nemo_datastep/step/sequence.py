"""Cut one tensor for a rank, and put the ranks' pieces back together. Both are differentiable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.step import documents
from nemo_datastep.step.cut import TokenCut
from nemo_datastep.step.host import on_host
from nemo_datastep.step.layout import SPLITS, Layout
from nemo_datastep.topology import Rank


def split_sequence(
    tensor: Tensor,
    rank: Rank | None = None,
    *,
    dim: int = 1,
    split: str | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    pad: float = 0,
) -> Tensor:
    """The rank's share of `tensor` along `dim`, filled with `pad` to the length that the layout needs.

    `cu_seqlens` are the boundaries of the documents along `dim`, if it is packed. `split` is "zigzag" or "contiguous".
    Without it, inside a step, the cut is the one that the microbatch got; elsewhere it is "zigzag".
    """
    rank = rank or live.current_rank()
    layout = _steps_own(rank, split, tensor.shape[dim], cu_seqlens)
    if layout is None or layout.merged_rows > 1:
        layout = _layout(rank, split, tensor.shape[dim], cu_seqlens)
    return TokenCut(tuple(tensor.shape), dim % tensor.ndim, layout.owned(rank.cp), pad).copy(tensor)


def gather_sequence(
    piece: Tensor | Sequence[Tensor],
    rank: Rank | None = None,
    *,
    dim: int = 1,
    split: str | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    length: int | None = None,
) -> Tensor:
    """The whole sequence in input order, without padding: the inverse of `split_sequence`.

    `piece` is this rank's, and all CP ranks must call; or it is a list of every rank's piece.
    Give the uncut `length` or `cu_seqlens`. Inside a step they and `split` default to those of the microbatch,
    and joined rows are parted again.
    """
    rank = rank or live.current_rank()
    scope = live.current_scope()
    first = piece if isinstance(piece, Tensor) else piece[0]
    dim %= first.ndim
    if length is not None or cu_seqlens is not None:
        layout = _steps_own(rank, split, length, cu_seqlens)
        if layout is None or first.shape[dim] * layout.cp_size != layout.padded.sum():
            layout = _layout(rank, split, length, cu_seqlens)
    elif scope is not None and scope.layout is not None:
        layout = scope.layout
    elif rank.topology.cp == 1 and isinstance(piece, Tensor) and (scope or not rank.topology.sequence_parallel):
        return piece
    else:
        raise BatchError("gather_sequence needs length=... or cu_seqlens=... to tell padding from tokens.")
    joined = _join(piece, dim, layout.cp_size)
    if joined.shape[dim] != layout.padded.sum():
        raise BatchError(
            f"The pieces hold {joined.shape[dim]} tokens on axis {dim}, but this sequence was cut from "
            f"{layout.padded.sum()} over cp={layout.cp_size}. Check rank, dim and length."
        )
    order = torch.from_numpy(layout.input_order()).to(joined.device, non_blocking=True)
    whole = joined.index_select(dim, order)
    if layout.merged_rows == 1:
        return whole
    if dim == 0:  # Megatron's [S, B, H]
        return whole.squeeze(1).unflatten(0, (layout.merged_rows, -1)).transpose(0, 1)
    return whole.unflatten(dim, (layout.merged_rows, -1)).squeeze(dim - 1)


def _steps_own(
    rank: Rank, split: str | None, length: int | None, cu_seqlens: Tensor | Sequence[int] | None
) -> Layout | None:
    """The running microbatch's cut, which may go by documents, if the caller says no more than its rows' length."""
    scope = live.current_scope()
    if scope is None or scope.layout is None or split is not None or cu_seqlens is not None:
        return None
    layout = scope.layout
    is_same = layout.cp_size == rank.topology.cp and layout.lengths.sum() // layout.merged_rows == length
    return layout if is_same else None


def _layout(rank: Rank, split: str | None, length: int | None, cu_seqlens: Tensor | Sequence[int] | None) -> Layout:
    if split is None:
        scope = live.current_scope()
        split = scope.layout.split if scope is not None and scope.layout is not None else "zigzag"
    if split not in SPLITS:
        raise ValueError(f"split={split!r}: use one of {SPLITS}.")
    if cu_seqlens is None:
        return Layout.of(np.array([length]), rank.topology, split)
    bounds = torch.as_tensor(cu_seqlens)
    length = length or int(on_host(bounds).max(initial=0))
    found = documents.from_boundaries({("cu_seqlens",): bounds}, 1, length)
    return Layout.of(found.lengths, rank.topology, split, packed=True)


def _join(piece: Tensor | Sequence[Tensor], dim: int, cp_size: int) -> Tensor:
    if not isinstance(piece, Tensor):
        return torch.cat(list(piece), dim)
    if cp_size == 1:
        return piece
    if (group := live.cp_group()) is None:
        raise BatchError("There is no CP group to gather from. Pass the list of every rank's piece.")
    return all_gather(piece, dim, group)


def all_gather(piece: Tensor, dim: int, group: Any) -> Tensor:
    """The group's pieces joined in rank order. In backward, each rank gets the sum over all of them."""
    return _AllGather.apply(piece, dim, group)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, dim: int, group: Any) -> Tensor:
        ctx.dim, ctx.group = dim, group
        piece = piece.contiguous()
        pieces = [torch.empty_like(piece) for _ in range(group.size())]
        dist.all_gather(pieces, piece, group=group)
        return torch.cat(pieces, dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        parts = torch.stack(grads[0].chunk(ctx.group.size(), ctx.dim))
        own = parts.new_empty(parts.shape[1:])
        _reduce_scatter(own.view(-1), parts.contiguous().view(-1), group=ctx.group)
        return own, None, None


def _reduce_scatter(own: Tensor, parts: Tensor, group: Any) -> None:
    name = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
    getattr(dist, name)(own, parts, group=group)  # torch 2.13 has renamed it.
