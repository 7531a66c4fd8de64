"""One order and one cursor: the same steps at every DP size, and a resume at any."""

import gc
import itertools
import json
import random

import pytest
import torch
from feeds import CountsItsReads, InPlace, Noisy, flat, numbers, on_each, staged
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

from nemo_datastep import ResumeError, RoundRobin, Topology, current_rank
from nemo_datastep.feed.feed import merged
from nemo_datastep.feed.source import Shard
from nemo_datastep.feed.steps import Ramp, StepReader
from nemo_datastep.testing import as_rank

KINDS = {
    "plain": lambda start, count: numbers(start, count),
    "shuffled": lambda start, count: numbers(start, count, batch_size=2, shuffle=True),
    "weighted": lambda start, count: numbers(start, 9, sampler=WeightedRandomSampler([1.0] * 9, count)),
    "in place": lambda start, count: numbers(start, 6, sampler=InPlace(random.shuffle)),
    "random rows": lambda start, count: DataLoader(Noisy(), shuffle=True),
    "torchdata": lambda start, count: StatefulDataLoader(range(start, start + count), shuffle=True),
    "function": lambda start, count: lambda: numbers(start, count, shuffle=True),
}
MEMBERS = st.lists(st.tuples(st.sampled_from(list(KINDS)), st.integers(1, 9)), min_size=1, max_size=3)


def plan_of(stages, repeats_last):
    made, starts = [], itertools.accumulate((steps for steps, _ in stages), initial=0)
    for number, ((_, members), start) in enumerate(zip(stages, starts, strict=False)):
        loaders = [KINDS[kind](100 * number + 10 * at, count) for at, (kind, count) in enumerate(members)]
        loader = loaders[0] if len(loaders) == 1 else RoundRobin([loaders[0], RoundRobin(loaders[1:])])
        made.append((f"s{number}", start, loader, repeats_last or number + 1 < len(stages)))
    return staged(*made)


def run(make, dp, global_batch, until, state=None, skipped=()):
    """Each step's batches in the order of their turns, and the state of all ranks after the last."""
    of_ranks, states = [], []
    for rank in range(dp):
        feed = make().new_feed(Shard(rank, Topology(dp=dp)))
        if state is not None:
            feed.load_state_dict(json.loads(json.dumps(state, default=torch.Tensor.tolist)))
        reader = StepReader(feed, Ramp(lambda step: global_batch(step) // dp), skipped, False, False)
        steps = [reader.peek(index) for index in range(until - feed.step)]
        assert not [step.error for step in steps if step.error]
        of_ranks.append([[] if step.is_skipped else [flat([batch]) for batch in step.batches] for step in steps])
        states.append(feed.state_dict())
    steps = [[b for turn in itertools.zip_longest(*step) for b in turn if b] for step in zip(*of_ranks, strict=True)]
    return steps, merged(states)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 3), MEMBERS), min_size=1, max_size=3),
    st.booleans(),
    st.tuples(*[st.sampled_from([1, 2, 3, 6])] * 2),
    st.lists(st.sampled_from([6, 12]), min_size=1, max_size=3),
    st.integers(0, 8),
    st.sets(st.integers(0, 8), max_size=2),
)
def test_a_run_that_stops_and_goes_on_at_another_dp_size_has_the_steps_of_an_unbroken_one(
    stages, repeats_last, sizes, ramp, stop, skipped
):
    def make():
        return plan_of(stages, repeats_last)

    def global_batch(step):
        return ramp[min(step, len(ramp) - 1)]

    unbroken = [[] if n in skipped else step for n, step in enumerate(run(make, 1, global_batch, 9)[0])]
    before, state = run(make, sizes[0], global_batch, stop, skipped=skipped)
    assert before + run(make, sizes[1], global_batch, 9, state, skipped)[0] == unbroken


def test_workers_follow_a_rotation_whose_members_leave():
    def make(workers):
        sizes = {0: 2, 100: 9, 200: 5}
        return staged(("a", 0, RoundRobin([numbers(*size, num_workers=workers) for size in sizes.items()])))

    expected = run(lambda: make(0), 1, lambda _: 2, 9)[0]
    assert sorted(n for step in expected for (n,) in step) == [0, 1, *range(100, 109), *range(200, 205)]
    assert run(lambda: make(1), 2, lambda _: 2, 9)[0] == expected


def test_a_rotation_has_the_same_steps_at_dp_1_and_2():
    def rotation():
        return flat(RoundRobin([numbers(0, 2), numbers(10, 4), numbers(20, 1)]))

    assert on_each(1, rotation) == [[0, 10, 20, 1, 11, 12, 13]]
    assert on_each(2, rotation) == [[0, 20, 11, 13], [10, 1, 12]]


def stopped(make, count):
    list(itertools.islice(feed := make(), count))
    return feed.state_dict()


def rest_of(make, state):
    (feed := make()).load_state_dict(state)
    return flat(feed)


def test_any_ranks_state_of_indexed_data_serves_every_rank_at_any_dp_size():
    def make():
        return staged(("a", 0, numbers(0, 9)))

    for state in on_each(2, lambda: stopped(make, 2)):
        assert on_each(3, lambda: rest_of(make, state)) == [[4, 7], [5, 8], [6]]  # noqa: B023


def test_a_stream_binds_the_dp_size_only_while_it_is_still_to_be_read():
    def make(*later):
        stream = [50 + current_rank().dp] * 9
        return lambda: staged(("a", 0, stream), ("b", 1, numbers(0, 7)), *[(name, 9, stream) for name in later])

    first, second = on_each(2, lambda: stopped(make(), 2))
    assert rest_of(make(), first) == [2, 3, 4, 5, 6]
    with pytest.raises(ResumeError, match="'a' was saved at dp=2 and this run has dp=1"):
        make("c")().load_state_dict(first)
    with as_rank(Topology(dp=2).rank()), pytest.raises(ResumeError, match="the state is rank 1's"):
        make("c")().load_state_dict(second)


def test_a_loader_that_took_turns_with_a_stream_goes_on_without_a_gap():
    def make():
        shared, stream = numbers(0, 12, shuffle=True), [50] * (1 + 2 * current_rank().dp)
        return staged(("a", 0, RoundRobin([stream, shared])), ("b", 5, RoundRobin([shared, numbers(20, 3)])))

    whole = on_each(2, lambda: flat(make()))
    assert sorted(whole[0] + whole[1]) == [*range(12), 20, 21, 22, *[50] * 4]
    for count in range(8):
        assert on_each(2, lambda: rest_of(make, stopped(make, count))) == [own[count:] for own in whole]  # noqa: B023


def test_the_state_of_indexed_data_does_not_grow_with_dp():
    def size(dp):
        return len(json.dumps(run(lambda: staged(("a", 0, numbers(0, 99, shuffle=True))), dp, lambda _: 16, 2)[1]))

    assert size(1) == size(16)


def test_each_rank_loads_only_its_own_batches_and_none_of_a_skipped_step():
    dataset = CountsItsReads(24)
    run(lambda: staged(("a", 0, DataLoader(dataset))), 3, lambda _: 6, 4, skipped={1})
    assert dataset.reads == 18 + 3 * 2 * 24  # and, for its fingerprint, every sample twice


class Thrice(DistributedSampler):
    def __iter__(self):
        return (index for index in super().__iter__() for _ in range(3))


@pytest.mark.parametrize(
    "sampler",
    [
        lambda rank: Thrice(range(15), 2, rank),
        lambda rank: DistributedLengthGroupedSampler(2, None, 2, rank, lengths=list(range(1, 17))),
    ],
)
def test_a_subclass_of_the_distributed_sampler_gives_what_it_yields(sampler):
    read = on_each(2, lambda: flat(staged(("a", 0, numbers(0, 16, sampler=sampler(current_rank().dp))))))
    assert read == [list(sampler(rank)) for rank in range(2)]


def test_a_stage_switch_collects_no_garbage(monkeypatch):
    kept, collections = CountsItsReads(3), []
    monkeypatch.setattr(gc, "collect", lambda *_: collections.append("full"))
    feed = staged(("a", 0, lambda: DataLoader(kept)), ("b", 1, lambda: numbers(5, 2)), ("c", 2, numbers(9, 1)))
    assert (flat(feed), collections) == ([0, 5, 9], [])


@pytest.mark.parametrize(
    ("batch", "counts"),
    [
        ({"input_ids": torch.arange(8)}, "1 samples, 8 tokens"),
        ({f"{side}_input_ids": torch.ones(1, 8).long() for side in ("chosen", "rejected")}, "1 samples, 16 tokens"),
        ({"pixel_values": torch.ones(2, 3, 4, 4)}, "2 samples, 0 tokens"),
    ],
)
def test_the_stage_log_counts_samples_and_tokens(batch, counts, caplog):
    with caplog.at_level("INFO", "nemo_datastep"):
        list(staged(("a", 0, [batch]), ("b", 1, [batch])))
    assert caplog.messages[1].endswith(f"Consumed: a: {counts}.")
