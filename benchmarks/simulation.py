"""A step's time under 1F1B, for any assignment of samples, and the lengths and baselines to try it on."""

import math
import random
import statistics

DP, CP, SAMPLES, SEEDS = 8, 4, 512, range(20)
BUDGETS = {"chat": 8192, "tail": 65536}


def lengths_of(kind, seed, count=SAMPLES):
    u, z = random.Random(seed).random, statistics.NormalDist().inv_cdf
    if kind == "chat":
        return [max(1, min(8192, int(600 * math.exp(1.1 * z(u()))))) for _ in range(count)]
    return [32 + int(u() * 2016) if u() < 0.9 else int(2048 * 32 ** u()) for _ in range(count)]


def padded(length):
    return length + -length % (2 * CP)


def cost(length):
    return length + length**2 / (12 * 4096)


def pipeline_time(costs, pp):
    """Stage s warms up with PP - 1 - s forward passes, and then alternates. Communication is free."""
    count, ends, clocks, queues = len(costs), {}, [0.0] * pp, []
    for stage in range(pp):
        ahead = pp - 1 - stage
        passes = [(kind, at) for i in range(-ahead, count) for kind, at in (("forward", i + ahead), ("backward", i))]
        queues.append([(kind, at) for kind, at in passes if 0 <= at < count][::-1])
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                kind, at = queue[-1]
                sender = stage - 1 if kind == "forward" else stage + 1
                if (ready := ends.get((kind, at, sender)) if 0 <= sender < pp else 0) is None:
                    break
                clocks[stage] = max(clocks[stage], ready) + costs[at] / pp * (1 if kind == "forward" else 2) / 3
                ends[(*queue.pop(), stage)] = clocks[stage]
    return clocks[0]


def score(lengths, ranks, pp, overhead):
    """The slowest rank's time over a bound that knows no padding, overhead or bubble."""
    costs = [[overhead + sum(cost(padded(lengths[i])) for i in row) for row in own] for own in ranks]
    ideal = max(sum(map(cost, lengths)) / (DP * pp), cost(max(lengths)))
    return max(pipeline_time(own, pp) for own in costs) / ideal


def first_fit_decreasing(lengths, budget):
    """Full rows, which the ranks take in turn."""
    rows, rooms = [], []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        at = next((at for at, room in enumerate(rooms) if room >= padded(lengths[index])), len(rows))
        if at == len(rows):
            rows.append([])
            rooms.append(budget)
        rows[at].append(index)
        rooms[at] -= padded(lengths[index])
    return [rows[rank::DP] for rank in range(DP)]


def token_balancing(lengths, budget):
    """The fewest rows that hold the samples when each goes, longest first, to the row with the fewest tokens."""
    count = DP * math.ceil(sum(map(padded, lengths)) / (DP * budget))
    while True:
        rows, tokens = [[] for _ in range(count)], [0] * count
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            at = tokens.index(min(tokens))
            rows[at].append(index)
            tokens[at] += padded(lengths[index])
        if max(tokens) <= budget:
            return [rows[rank::DP] for rank in range(DP)]
        count += DP
