"""Cut each tensor and bring it to the device, sending only the rank's own bytes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_datastep.step.cut import ChunkCut, Cut
from nemo_datastep.step.host import remember
from nemo_datastep.step.tree import Leaves, Path

ALIGNMENT_BYTES = 64
# From this size on, a copy of its own costs less than staging the bytes first.
DIRECT_BYTES = 256 * 1024


class Piece(NamedTuple):
    """One tensor that the rank needs. The host may want to look at `read_later` ones after the move."""

    path: Path
    cut: Cut | None
    host: bool
    read_later: bool


def deliver(values: Leaves, pieces: list[Piece], device: str | None) -> None:
    """Replace each piece's tensor in `values` with the rank's share of it, on `device` if there is one."""
    cuda = device is not None and device.startswith("cuda")
    if cuda:
        pieces = _send_host_tensors(values, pieces, torch.device(str(device)))
    for path, cut, host, _ in pieces:
        share = values[path] if cut is None else cut.copy(values[path])
        if host or device == "cpu":
            share = share if share.is_cpu else share.cpu()
        elif device is not None:
            # Only a copy towards CUDA is ordered by a stream. One from pinned memory would read it after the return.
            share = share.to(device, non_blocking=cuda and not share.is_pinned())
        values[path] = share


def _send_host_tensors(values: Leaves, pieces: list[Piece], device: torch.device) -> list[Piece]:
    """Send what lies on the host to a CUDA device. Returns the pieces that are left."""
    staged, direct, left = [], [], []
    for piece in pieces:
        tensor = values[piece.path]
        if piece.host or not _is_plain_host_tensor(tensor):
            left.append(piece)
        elif piece.read_later:  # That takes a copy of the share on the host, which only staging makes.
            staged.append(piece)
        elif goes_directly(tensor, piece.cut) and tensor.is_pinned():
            direct.append(piece)
        else:
            staged.append(piece)
    with _sending_directly(values, direct, device):
        send_together(values, staged, device)
    return left


@contextmanager
def _sending_directly(values: Leaves, pieces: list[Piece], device: torch.device) -> Iterator[None]:
    """Copy from the caller's pinned tensors while the body runs, and end only when the caller may refill them.

    The copies have a stream of their own, so the host does not wait for the kernels that are queued on the device.
    """
    if not pieces:
        yield
        return
    users_stream = torch.cuda.current_stream(device)
    copy_stream = _copy_stream(users_stream.device)
    with torch.cuda.stream(copy_stream):
        for piece in pieces:
            moved = send_directly(values[piece.path], piece.cut, device)
            moved.record_stream(users_stream)
            values[piece.path] = moved
    copied = copy_stream.record_event()
    yield
    copied.synchronize()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # torch hands out the streams of one priority in turn, so at the usual one this could be a stream that computes.
    return torch.cuda.Stream(device, priority=-1)


def _is_plain_host_tensor(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and not tensor.requires_grad


def _share_bytes(tensor: Tensor, cut: Cut | None) -> int:
    return math.prod(tensor.shape if cut is None else cut.shape) * tensor.element_size()


def goes_directly(tensor: Tensor, cut: Cut | None) -> bool:
    """Whether the share lies in unbroken runs that are each large enough for a copy of their own."""
    if not tensor.is_contiguous() or not (cut is None or isinstance(cut, ChunkCut)):
        return False
    return _share_bytes(tensor, cut) >= DIRECT_BYTES * max(1 if cut is None else cut.runs, 1)


def send_directly(tensor: Tensor, cut: Cut | None, device: torch.device) -> Tensor:
    if not isinstance(cut, ChunkCut):
        return tensor.to(device, non_blocking=True)
    chunks = cut.view(tensor)
    moved = torch.empty(cut.shape, dtype=tensor.dtype, device=device)
    runs = moved.view(chunks.shape)
    for run in itertools.product(*map(range, chunks.shape[: cut.dim + 1])):
        runs[run].copy_(chunks[run], non_blocking=True)
    return moved


def send_together(values: Leaves, pieces: list[Piece], device: torch.device) -> None:
    """Cut the pieces straight into a pinned buffer, and send it in one copy.

    Each dtype has its own, since `torch.save` refuses tensors that read the same memory as different types.
    """
    by_dtype: dict[torch.dtype, list[Piece]] = {}
    for piece in pieces:
        by_dtype.setdefault(values[piece.path].dtype, []).append(piece)
    for dtype, alike in by_dtype.items():
        _send_in_one_buffer(values, alike, dtype, device)


def _send_in_one_buffer(values: Leaves, pieces: list[Piece], dtype: torch.dtype, device: torch.device) -> None:
    offsets, total = [], 0
    for piece in pieces:
        offsets.append(total // dtype.itemsize)
        total += -(-_share_bytes(values[piece.path], piece.cut) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
    # torch's pinned allocator takes a buffer back only once the copies that read it have ended.
    buffer = torch.empty(total // dtype.itemsize, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    slots = []
    for piece, offset in zip(pieces, offsets, strict=True):
        tensor = values[piece.path]
        slot = _part(buffer, offset, tensor.shape if piece.cut is None else piece.cut.shape)
        slots.append(slot.copy_(tensor) if piece.cut is None else piece.cut.copy(tensor, out=slot))
    sent = buffer.to(device, non_blocking=True)
    for piece, offset, slot in zip(pieces, offsets, slots, strict=True):
        values[piece.path] = _part(sent, offset, slot.shape)
        if piece.read_later:
            remember(values[piece.path], slot)


def _part(buffer: Tensor, offset: int, shape: tuple[int, ...]) -> Tensor:
    # Not a view: views share a version counter, so editing one key would spoil another for autograd.
    tensor = torch.empty(0, dtype=buffer.dtype, device=buffer.device)
    return tensor.set_(buffer.untyped_storage(), offset, shape)  # type: ignore[call-overload]
