"""`plan_step`: what holds for every plan, and how short its steps are."""

import random
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import python

from benchmarks import packing, simulation
from nemo_datastep import BatchError, LayoutError, Topology, plan_step
from nemo_datastep.packing import timing

LAYOUTS = st.builds(
    lambda dp, cp, stages, tp: Topology(dp=dp, cp=cp, pp=stages[0], vp=stages[1], tp=tp, sequence_parallel=tp > 1),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from([(1, 1), (2, 1), (4, 1), (2, 2), (3, 2)]),
    st.sampled_from([1, 4]),
)
LENGTHS = st.lists(st.integers(1, 9) | st.integers(1, 96), min_size=1, max_size=90)


def padded(length, size):
    return length + -length % int(np.lcm(2 * size.cp if size.cp > 1 else 1, size.cp * size.tp))


def fewest_by_first_fit(lengths, size):
    rooms = []
    for length in sorted((padded(length, size) for length in lengths), reverse=True):
        at = next((at for at, room in enumerate(rooms) if room >= length), len(rooms))
        rooms[at : at + 1] = [(rooms[at] if at < len(rooms) else 96) - length]
    group = size.pp if size.vp > 1 else 1
    return -(-len(rooms) // (size.dp * group)) * group


@given(LENGTHS, LAYOUTS, st.sampled_from(["auto", "fewest", 0, 6]), st.sampled_from([0, 8, 512]))
def test_each_sample_is_placed_once_and_no_row_is_over_the_budget(lengths, size, microbatches, overhead):
    least = fewest_by_first_fit(lengths, size)
    asked = microbatches if isinstance(microbatches, str) else least + microbatches
    plan = plan_step(lengths, size, max_tokens=96, microbatches=asked, overhead=overhead)
    rows = [row for dp in range(size.dp) for row in plan.microbatches(dp=dp)]
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    tokens = [sum(padded(lengths[index], size) for index in row) for row in rows]
    assert (max(tokens) <= 96, plan.real_token_share) == (True, pytest.approx(sum(lengths) / sum(tokens)))
    (count,) = {len(own) for own in plan.ranks}
    assert size.vp == 1 or count % size.pp == 0
    assert count <= least if asked == "fewest" else asked in ("auto", count)
    assert sum(map(bool, rows)) == min(len(rows), len(lengths))
    assert all(list(own) == sorted(own, key=lambda row: not row) for own in plan.ranks)


def test_another_process_makes_the_same_plan():
    lengths = simulation.lengths_of("tail", 0)
    call = f"plan_step({lengths}, Topology(dp=8, pp=4, cp=4), max_tokens=65536)"
    run = python("-c", f"from nemo_datastep import Topology, plan_step; print({call})")
    assert run.stdout.strip() == str(plan_step(np.array(lengths), Topology(dp=8, pp=4, cp=4), max_tokens=65536))


@pytest.mark.parametrize(
    ("setting", "most"), zip(packing.SETTINGS.values(), [(1.005, 1.005), (1.35, 1.11), (1.33, 1.06)], strict=True)
)
def test_simulated_steps_are_short(setting, most):
    assert packing.scores(None, "chat", *setting) <= most[0]
    assert packing.scores(None, "tail", *setting) <= most[1]


@pytest.mark.parametrize("pp", [1, 4])
@pytest.mark.parametrize(
    "draw", [lambda r: 1000, lambda r: r.randint(1, 8192), lambda r: r.choice([50, 8000]), lambda r: r.randint(5, 60)]
)
def test_on_other_lengths_no_common_packer_does_better(draw, pp):
    ratios = []
    for generator in map(random.Random, range(3)):
        lengths = [draw(generator) for _ in range(512)]
        ours = plan_step(lengths, Topology(dp=8, cp=4, pp=pp), max_tokens=8192).ranks
        plans = ours, simulation.first_fit_decreasing(lengths, 8192), simulation.token_balancing(lengths, 8192)
        own, *others = (simulation.score(lengths, plan, pp, 512) for plan in plans)
        ratios.append(own / min(others))
    assert statistics.mean(ratios) < 1.005


@given(st.lists(st.integers(1, 50), min_size=1, max_size=12), st.integers(1, 5))
def test_the_predicted_time_is_a_chain_of_the_schedule_and_exact_for_equal_sizes(costs, pp):
    def predicted(sizes):
        return (timing.bounds(len(sizes), pp, 1) @ sizes).max()

    assert predicted(costs) <= simulation.pipeline_time(costs, pp) + 1e-9
    assert predicted([1] * len(costs)) == pytest.approx(simulation.pipeline_time([1] * len(costs), pp))


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([], {}, BatchError, "one or more lengths"),
        ([3, 0], {}, BatchError, "from 1"),
        ([3, 9], {}, BatchError, "Sample 1 has 9 tokens, 12 with this layout's padding"),
        ([8] * 5, {"microbatches": 2}, BatchError, "6 would do"),
        ([8], {"microbatches": 3}, LayoutError, "a multiple of pp"),
        ([8], {"microbatches": "many"}, ValueError, '"auto", "fewest"'),
    ],
)
def test_what_cannot_be_planned_is_refused(lengths, options, error, message):
    with pytest.raises(error, match=message):
        plan_step(lengths, Topology(cp=2, pp=2, vp=2), max_tokens=10, **options)
