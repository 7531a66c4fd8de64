"""Time until a rank's batch is ready on the GPU."""

import importlib.util
from functools import partial

import torch

from benchmarks import peers
from benchmarks.cuts import CASES, CP_RANK
from benchmarks.timing import interleaved, ratio, spread, table
from nemo_datastep import Topology, default_data_step


def until_ready(call):
    def ready(batch):
        result = call(batch)
        torch.cuda.synchronize()
        return result

    return ready


def measure(name, cp, make, rounds, pinned):
    def fresh(seed=0):
        return {key: tensor.pin_memory() if pinned else tensor for key, tensor in make(seed).items()}

    def moved_first(cut):
        return lambda batch: cut({key: tensor.cuda(non_blocking=True) for key, tensor in batch.items()})

    rank, cuts = Topology(cp=cp).rank(cp=CP_RANK), {"megatron-core": peers.megatron_core}
    if "cu_seqlens" in make():
        if not importlib.util.find_spec("transformer_engine"):
            return
        importlib.import_module("transformer_engine.pytorch")
        cuts = {"Transformer Engine": partial(peers.transformer_engine, cp, CP_RANK)}
    with peers.as_cp_rank(cp, CP_RANK):
        torch.cuda._sleep(200_000_000)  # the copy must be right behind a slow kernel too
        torch.cuda.set_sync_debug_mode("error")
        output = default_data_step(iter([fresh()]), rank=rank)
        torch.cuda.set_sync_debug_mode("default")
        calls = {f"`.cuda()`, then {peer}": moved_first(cut) for peer, cut in cuts.items()}
        for call in calls.values():
            torch.testing.assert_close(call(fresh()), output, rtol=0, atol=0)
        calls = {"ours": lambda batch: default_data_step(iter([batch]), rank=rank)} | calls
        times = interleaved({contender: until_ready(call) for contender, call in calls.items()}, fresh, rounds)
    for contender, seconds in times.items():
        yield (
            name,
            "pinned" if pinned else "pageable",
            contender,
            spread(seconds),
            f"{ratio(seconds, times['ours']):.2f}",
        )


def main():
    if not torch.cuda.is_available():
        print("\nOn a GPU: not measured, since there is no CUDA device.")
        return
    rows = (row for case in CASES for pinned in (False, True) for row in measure(*case, pinned))
    headings = ["Work", "Input", "Contender", "µs, median (quartiles)", "Times ours"]
    table(f"Until the batch is ready on {torch.cuda.get_device_name()}", headings, rows)
