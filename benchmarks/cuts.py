"""The whole `default_data_step` call on the host, beside the peers and a bare copy of its output."""

from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import peers
from benchmarks.timing import interleaved, ratio, spread, table
from nemo_datastep import DataStep, Topology, default_data_step
from nemo_datastep.step import move, tree
from nemo_datastep.step.names import signature

CASES = [  # name, CP, batch, rounds
    ("B=1, S=8192, CP=2", 2, partial(peers.dense, 1, 8192), 2000),
    ("B=1, S=131072, CP=8", 8, partial(peers.dense, 1, 131072), 400),
    ("B=4, S=4096, CP=2, `[B,1,S,S]` mask", 2, partial(peers.dense, 4, 4096, mask=True), 15),
    ("64 documents in 32768 tokens, CP=4", 4, partial(peers.packed, 64, 32768, 8), 600),
]
CP_RANK = 1


def contenders(rank, mesh, example):
    own_step = DataStep()  # a step remembers its last rank, and a process has but one
    found = {
        "ours": lambda batch: own_step(iter([batch]), rank=rank),
        "ours, rank from `parallel_state`": lambda batch: default_data_step(iter([batch])),
    }
    if "cu_seqlens" in example:
        return found | {"per-document loop": partial(peers.document_loop, rank.topology.cp, rank.cp)}
    return found | {"megatron-core": peers.megatron_core, "torch": partial(peers.torch_sharding, mesh)}


def measure(name, cp, make, rounds):
    rank = Topology(cp=cp).rank(cp=CP_RANK, device="cpu")
    with peers.as_cp_rank(cp, CP_RANK) as mesh:
        calls = contenders(rank, mesh, make())
        if torch.cuda.is_available():  # with a live rank the batch would go to the GPU
            del calls["ours, rank from `parallel_state`"]
        output = calls["ours"](make())
        for call in calls.values():
            torch.testing.assert_close(call(make()), output, rtol=0, atol=0)
        output_bytes = np.ones(sum(tensor.nbytes for tensor in output.values()), dtype=np.uint8)
        times = interleaved(calls | {"floor": lambda _: output_bytes.copy()}, make, rounds)
    for number, (contender, seconds) in enumerate(times.items()):
        yield "" if number else name, contender, spread(seconds), f"{ratio(seconds, times['ours']):.2f}"


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default:
            self.sizes.append(args[0].nbytes)
        return func(*args, **kwargs or {})


def bytes_moved(name, cp, make, _):
    """The staging code of the CUDA path, with the meta device as its target."""
    batch, rank = make(), Topology(cp=cp).rank(cp=CP_RANK, device="cpu")
    needed = sum(tensor.nbytes for tensor in default_data_step(iter([batch]), rank=rank).values())
    values = tree.leaves(batch)
    pieces = default_data_step._plan(signature(values), rank).work(values).pieces
    with Copies() as copies:
        move.send_together(values, pieces, torch.device("meta"))
    sent, whole = sum(copies.sizes), sum(tensor.nbytes for tensor in batch.values())
    return name, f"{needed:,}", f"{sent:,}", f"{sent / needed:.4f}", len(copies.sizes), f"{whole / needed:.1f}"


def main():
    rows = (row for case in CASES for row in measure(*case))
    table("The cut on the host", ["Work", "Contender", "µs, median (quartiles)", "Times ours"], rows)
    headings = ["Work", "Needed", "Sent", "Sent / needed", "Copies", "Whole batch / needed"]
    table("Bytes for the device", headings, (bytes_moved(*case) for case in CASES))
