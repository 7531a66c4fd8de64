"""Attention on packed rows beside the same documents as a dense batch, and its memory on one long document."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F

from benchmarks.memory import peak_of
from benchmarks.timing import interleaved, ratio, spread, table
from nemo_datastep.attention import Documents, attend, function, plan_segments
from nemo_datastep.attention.segments import CAUSAL

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


def inputs(tokens, heads, size):
    return [torch.randn(tokens, heads, size, device=DEVICE, dtype=DTYPE, requires_grad=True) for _ in range(3)]


def forward_and_backward(call, tensors):
    output = call(*tensors)
    torch.autograd.grad(output, tensors, output.detach())
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def peak_mb(call, tensors):
    """Above the inputs."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        forward_and_backward(call, tensors)
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    return peak_of(partial(forward_and_backward, call, tensors)) / 1e6


def dense(*tensors):
    rows = (tensor.unflatten(0, (64, 256)).transpose(1, 2) for tensor in tensors)
    return F.scaled_dot_product_attention(*rows, is_causal=True).transpose(1, 2).flatten(0, 1)


def packed(slots, *tensors):
    plan_segments.cache_clear()  # as in a microbatch's first layer
    return attend(*tensors, plan_segments(Documents.unpadded(slots), CAUSAL, 1, 0, DEVICE))


def packed_and_dense():
    tensors = inputs(64 * 256, 4, 64)
    calls = {"a dense batch of 64 x 256": dense, "the same as a packed row": partial(packed, (256,) * 64)}
    calls["a packed row of 64 lengths from 193 to 319"] = partial(packed, tuple(range(193, 320, 2)))
    # On a GPU the two run different kernels, which round differently in bf16.
    tolerance = {"atol": 0.02, "rtol": 0.02} if DTYPE is torch.bfloat16 else {}
    torch.testing.assert_close(packed((256,) * 64, *tensors), dense(*tensors), **tolerance)
    times = interleaved(
        {name: partial(forward_and_backward, call) for name, call in calls.items()}, lambda _: tensors, 12
    )
    first, least = next(iter(times.values())), peak_mb(dense, tensors)
    for name, call in calls.items():
        peak = peak_mb(call, tensors)
        yield name, spread(times[name], 1e3), f"{ratio(times[name], first):.2f}", f"{peak:.0f}", f"{peak / least:.2f}"


def one_long_document(cp=8):
    """One rank's work. Its own keys stand in for those that it would gather."""
    for length in (16384, 32768, 65536, 131072):
        planned = plan_segments(Documents.unpadded((length,)), CAUSAL, cp, 1, DEVICE)
        with patch.object(function, "all_gather", lambda piece, *_: piece.repeat(cp, 1, 1)):
            call = partial(attend, segments=planned, group=SimpleNamespace(size=lambda: cp))
            peak = peak_mb(call, inputs(length // cp, 1, 16))
        yield f"{length:,}", f"{peak:.1f}", f"{peak * 1e6 / length:.0f}"


def kept_under_cp(length=8192):
    """What one rank holds between the forward and the backward pass, with 8 query and 2 key heads of 64."""

    def kept(cp):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        tensors = [inputs(length // cp, heads, 64)[0] for heads in (8, 2, 2)]
        planned = plan_segments(Documents.unpadded((length,)), CAUSAL, cp, 0, DEVICE)
        with (
            patch.object(function, "all_gather", lambda piece, *_: piece.repeat(cp, 1, 1)),
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        ):
            note(attend(*tensors, planned, SimpleNamespace(size=lambda: cp)))
        return sum(storages.values())

    sizes = {cp: kept(cp) for cp in (1, 2, 4, 8)}
    return [(cp, f"{size / 1e6:.1f}", f"{size / sizes[1]:.2f}") for cp, size in sizes.items()]


def main():
    headings = ["Rows", "ms, median (quartiles)", "Times dense", "Peak MB", "Times dense"]
    table(f"Attention, forward and backward, on {DEVICE.type}", headings, packed_and_dense())
    table("One document at CP=8", ["Tokens", "Peak MB", "Bytes a token"], one_long_document())
    table("Kept for the backward pass", ["CP", "MB", "Of one process"], kept_under_cp())
