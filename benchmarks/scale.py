"""Growth: time and memory with the size of a batch, with calls, with stages, and with the place of a resume."""

import logging
import statistics
import time
import tracemalloc
from functools import partial

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks import peers
from benchmarks.timing import interleaved, table
from nemo_datastep import DataStage, StagedLoader, Topology, default_data_step

RANK = Topology(cp=4).rank(cp=1, device="cpu")


def step(batch):
    return default_data_step(iter([batch]), rank=RANK)


def resident_mb():
    return f"{psutil.Process().memory_info().rss / 1e6:,.1f}"


def with_size():
    for tokens in (125_000, 250_000, 500_000, 1_000_000):
        make = partial(peers.packed, tokens // 100, tokens, 1)  # any lengths, so most documents are padded
        seconds = statistics.median(interleaved({"ours": step}, make, 15)["ours"])
        batch = make()
        tracemalloc.start()  # it sees NumPy's arrays, which hold all of this path's memory
        output = step(batch)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        sizes = [sum(tensor.nbytes for tensor in part.values()) for part in (batch, output)]
        yield f"{tokens:,}", f"{tokens // 100:,}", f"{seconds * 1e3:.2f}", *(f"{n / 1e6:.1f}" for n in (*sizes, peak))


def with_calls():
    for call in range(1, 100_001):
        step(peers.dense(1, 64 + call * 7919 % 4096))
        if call in (1_000, 10_000, 50_000, 100_000):
            yield f"{call:,}", resident_mb()


def with_stages():
    def build():
        return DataLoader(torch.ones(12_500, 1_000, dtype=torch.int64), num_workers=1)  # 100 MB

    feed = StagedLoader([DataStage(f"stage {number}", 2 * number, build) for number in range(51)])
    for number, _ in zip(range(101), feed, strict=False):
        if number in (2, 20, 50, 100):
            yield number // 2, resident_mb(), len(psutil.Process().children())
    feed.close()


class Counted(Dataset):
    reads = 0

    def __len__(self):
        return 2_000_000

    def __getitem__(self, index):
        self.reads += 1
        return index


def with_position():
    def feed(dataset):
        return StagedLoader([DataStage("all", 0, DataLoader(dataset, batch_size=1_000, shuffle=True))])

    batches = iter(first := feed(Counted()))
    for _ in range(1_000):
        next(batches)
    (resumed := feed(dataset := Counted())).load_state_dict(first.state_dict())
    started = time.perf_counter()
    batch = next(iter(resumed))
    seconds = time.perf_counter() - started
    torch.testing.assert_close(batch, next(batches))
    yield "1,000,000", f"{dataset.reads - len(batch)}", f"{seconds:.2f}"


def main():
    logging.disable(logging.WARNING)
    headings = ["Tokens", "Documents", "ms", "Batch MB", "Output MB", "Peak MB of the call"]
    table("Packed rows at CP=4, padded by the step", headings, with_size())
    table("Calls with 4,096 different lengths", ["Calls", "Resident MB"], with_calls())
    table("Stages of 100 MB, each with a worker", ["Switches", "Resident MB", "Worker processes"], with_stages())
    table("Resuming a shuffled map-style loader", ["Samples in", "Further samples read", "Seconds"], with_position())
