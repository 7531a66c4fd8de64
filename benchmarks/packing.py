"""The planner: simulated step times beside two common packers, its own time, and the start of a large dataset."""

import statistics
import time
import tracemalloc

import numpy as np

from benchmarks import simulation
from benchmarks.simulation import BUDGETS, CP, DP, SEEDS, lengths_of, score
from benchmarks.timing import spread, table
from nemo_datastep import PackedLoader, Topology, plan_step

SETTINGS = {  # PP, microbatches, times the budget, overhead
    'PP=1, `"fewest"`': (1, "fewest", 1, 0),
    'PP=4, `"fewest"`': (4, "fewest", 1, 0),
    'PP=4, `"auto"`, 4x the budget, overhead 512': (4, "auto", 4, 512),
}


def scores(packer, kind, pp, microbatches, factor, overhead):
    def ours(lengths, budget):
        layout = Topology(dp=DP, cp=CP, pp=pp)
        return plan_step(lengths, layout, max_tokens=budget, microbatches=microbatches, overhead=overhead).ranks

    steps = [lengths_of(kind, seed) for seed in SEEDS]
    return statistics.mean(score(one, (packer or ours)(one, factor * BUDGETS[kind]), pp, overhead) for one in steps)


def step_times():
    packers = (None, simulation.first_fit_decreasing, simulation.token_balancing)
    for name, setting in SETTINGS.items():
        for kind in BUDGETS:
            yield name, kind, *(f"{scores(packer, kind, *setting):.3f}" for packer in packers)


def planning_times():
    for count, rounds in ((512, 20), (4096, 5), (65536, 3)):
        cells = []
        for kind, budget in BUDGETS.items():
            seconds = []
            for seed in range(rounds):
                lengths, started = lengths_of(kind, seed, count), time.perf_counter()
                plan_step(lengths, Topology(dp=DP, cp=CP, pp=4), max_tokens=budget)
                seconds.append(time.perf_counter() - started)
            cells.append(spread(seconds, 1e3))
        yield f"{count:,}", *cells


class Generated:
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return {"input_ids": np.ones(self.lengths[index], dtype=np.int64)}


def starts():
    lengths = np.random.default_rng(0).integers(1, 2000, 10_000_000)
    for size in ({"samples_per_step": 512}, {"tokens_per_step": 500_000}):
        tracemalloc.start()  # it sees NumPy's arrays
        started = time.perf_counter()
        next(iter(PackedLoader(Generated(lengths), max_tokens=8192, lengths=lengths, **size)))
        seconds, peak = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield f"`{next(iter(size))}`", f"{seconds:.1f}", f"{peak / 1e6:.0f}"


def main():
    headings = ["Setting", "Lengths", "`plan_step`", "First-fit decreasing", "Token balancing"]
    table("A step's simulated time, over the ideal", headings, step_times())
    table("Planning a step", ["Samples", "chat, ms", "tail, ms"], planning_times())
    table("Ten million lengths, until the first row", ["Step size", "Seconds", "Peak MB"], starts())
