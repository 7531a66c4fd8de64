"""Stages, rotation and exact resume, without Lightning."""

import gc
import io
import itertools
import logging
import multiprocessing
import random
import weakref

import pytest
import torch
from feeds import CountsItsReads, Cursor, Grows, InPlace, Noisy, flat, numbers, resumed, staged
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from nemo_datastep import DataExhausted, DataStage, ResumeError, RoundRobin, StagedLoader
from nemo_datastep.testing import assert_resumes


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (
            1000 * random.randrange(9) + n
            for n in range(worker.id if worker else 0, 5, worker.num_workers if worker else 1)
        )


class StatefulRows(CountsItsReads):
    def __getitem__(self, index):
        return super().__getitem__(index) + 100 * self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class LazyShuffle:
    def __iter__(self):
        return (random.randrange(50) for _ in range(5))


LOADERS = {
    "list": lambda: [1, 2, 3],
    "generator": lambda: lambda: (n for n in range(3)),
    "shuffled": lambda: numbers(0, 7, batch_size=2, shuffle=True),
    "whole batches": lambda: numbers(0, 3, batch_size=None, shuffle=True),
    "weighted": lambda: numbers(0, 9, sampler=WeightedRandomSampler([1.0] * 9, 4)),
    "lazy sampler": lambda: numbers(0, 50, sampler=LazyShuffle()),
    "stateful sampler": lambda: numbers(0, 99, sampler=Cursor()),
    "random rows": lambda: DataLoader(Noisy(), shuffle=True),
    "random rows, workers": lambda: DataLoader(Noisy(), shuffle=True, num_workers=2, persistent_workers=True),
    "stateful rows": lambda: DataLoader(StatefulRows(3)),
    "stream": lambda: DataLoader(Stream()),
    "stream, workers": lambda: DataLoader(Stream(), num_workers=2),
    "stateful stream": lambda: DataLoader(Cursor()),
    "stateful loader": Cursor,
    "torchdata": lambda: StatefulDataLoader(range(4), shuffle=True),
    "rotation": lambda: RoundRobin([numbers(0, 2, shuffle=True), Cursor(), lambda: numbers(50, 1)]),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_is_exact_across_stage_epoch_and_rotation_boundaries(kind):
    def make():
        shared = LOADERS[kind]()
        return staged(("a", 0, shared, True), ("b", 7, numbers(500, 1)), ("c", 8, shared, True))

    assert_resumes(make, batches=10 if "workers" in kind else 15)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.lists(st.integers(1, 4), min_size=1, max_size=3)), min_size=1, max_size=3),
    st.integers(1, 3),
    st.data(),
)
def test_any_plan_reads_what_a_plain_model_of_it_reads(plan, microbatches, data):
    sources = [
        [list(range(100 * s + 10 * i, 100 * s + 10 * i + n)) for i, n in enumerate(sizes)]
        for s, (_, sizes) in enumerate(plan)
    ]
    starts = [0, *itertools.accumulate(steps for steps, _ in plan)]
    expected = []
    for (steps, _), lists in zip(plan, sources, strict=True):
        epoch = [n for turn in itertools.zip_longest(*lists) for n in turn if n is not None]
        expected += itertools.islice(itertools.cycle(epoch), steps * microbatches)

    def make():
        return staged(
            *[(f"s{i}", starts[i], RoundRobin(lists), True) for i, lists in enumerate(sources)],
            microbatches=microbatches,
        )

    position = data.draw(st.integers(0, len(expected)))
    assert list(itertools.islice(resumed(make, position), len(expected) - position)) == expected[position:]


def test_a_resume_before_a_switch_keeps_the_switchs_step():
    rest = flat(resumed(lambda: staged(("a", 0, numbers(0, 99)), ("b", 10, numbers(100, 2))), 5))
    assert rest == [5, 6, 7, 8, 9, 100, 101]


def test_a_loader_in_two_stages_goes_on_where_it_stopped():
    for shared in (numbers(0, 5), iter(range(5)), lambda: numbers(0, 5)):
        assert flat(staged(("a", 0, shared), ("b", 2, [77]), ("c", 3, RoundRobin([shared, [88]])))) == [
            0,
            1,
            77,
            2,
            88,
            3,
            4,
        ]


def test_epochs_are_shuffled_anew_and_the_seed_counts(monkeypatch):
    def order(**options):
        return flat(itertools.islice(staged(("a", 0, numbers(0, 20, shuffle=True, **options), True)), 40))

    first = order()
    assert sorted(first[:20]) == sorted(first[20:]) == list(range(20))
    assert first[:20] != first[20:]
    assert order() == first != order(generator=torch.Generator().manual_seed(5))
    saved = resumed(lambda: staged(("a", 0, numbers(0, 20, shuffle=True))), 5).state_dict()
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert order() != first
    (feed := staged(("a", 0, numbers(0, 20, shuffle=True)))).load_state_dict(saved)
    assert flat(feed) == first[5:20]


def test_reading_leaves_the_global_generators_alone():
    before = random.getstate(), torch.get_rng_state()
    list(staged(("a", 0, DataLoader(Noisy(), shuffle=True))))
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def test_rotation_gives_every_batch_and_logs_who_leaves(caplog):
    rotation = RoundRobin({"short": [0, 1], "long": [10, 11, 12, 13, 14]})
    with caplog.at_level(logging.INFO, "nemo_datastep"):
        assert list(rotation) == [0, 10, 1, 11, 12, 13, 14]
    assert caplog.messages[0] == "Source 'rotation/short' has ended and leaves the rotation."
    assert list(rotation) == [0, 10, 1, 11, 12, 13, 14]
    assert_resumes(lambda: RoundRobin([numbers(0, 2, shuffle=True), numbers(10, 5, shuffle=True)]))


def test_a_stage_that_runs_dry_says_where():
    with pytest.raises(DataExhausted, match=r"'a' ran out of data at step 2.*'b' starts at step 5.*repeat=True"):
        list(staged(("a", 0, [0, 1]), ("b", 5, [2])))
    with pytest.raises(DataExhausted, match="'a' is to repeat, but gave no batch"):
        list(staged(("a", 0, [], True)))


def test_a_loaders_own_exception_is_never_the_end():
    def broken():
        yield 0
        raise ValueError("disk")

    feed = staged(("a", 0, RoundRobin([broken, [1, 2, 3]])))
    for _ in range(2):
        with pytest.raises(ValueError, match="disk"):
            list(feed)
    with pytest.raises(RuntimeError, match="raised StopIteration while making batch 0"):
        list(staged(("a", 0, numbers(0, 3, collate_fn=lambda _: next(iter([]))))))


def test_a_stage_is_built_when_it_starts_and_released_when_it_ends():
    built, workers_before = {}, set(multiprocessing.active_children())

    def maker(name):
        def make():
            dataset = CountsItsReads(9)
            dataset.cycle, built[name] = dataset, weakref.ref(dataset)
            return DataLoader(dataset, num_workers=1, persistent_workers=True)

        return make

    held = numbers(0, 9, num_workers=1, persistent_workers=True)
    settings_before = dict(vars(held))

    def make_feed():
        return staged(("a", 0, maker("a")), ("held", 2, held), ("b", 3, maker("b")))

    gc.disable()
    try:
        batches = iter(feed := make_feed())
        assert (flat(itertools.islice(batches, 2)), list(built)) == ([0, 1], ["a"])
        assert (flat(itertools.islice(batches, 2)), built["a"]()) == ([0, 0], None)
    finally:
        gc.enable()
    assert len(set(multiprocessing.active_children()) - workers_before) == 1
    assert vars(held) == settings_before
    built.clear()
    (later := make_feed()).load_state_dict(feed.state_dict())
    assert (flat(later), list(built)) == (list(range(1, 9)), ["b"])
    feed.close()


def test_a_switch_and_a_resume_are_each_logged_once(caplog):
    def make():
        return staged(("a", 0, [torch.ones(2, 8)] * 9), ("b", 3, [torch.ones(1, 16)] * 2))

    feed = resumed(make, 1)
    with caplog.at_level(logging.INFO, "nemo_datastep"):
        list(feed)
    assert caplog.messages == [
        "Data stage 'a' at step 1, 2 steps left. Consumed: a: 2 samples, 16 tokens.",
        "Data stage 'b' at step 3, until its data ends. Consumed: a: 6 samples, 48 tokens.",
    ]


def test_resuming_a_million_samples_in_reads_only_the_fingerprints_samples():
    dataset = CountsItsReads(1_100_000)

    def make():
        return staged(("a", 0, DataLoader(dataset, batch_size=50_000, shuffle=True)))

    first, second = make(), make()
    list(itertools.islice(first, 20))
    second.load_state_dict(first.state_dict())
    expected, dataset.reads = next(iter(first)), 0
    assert (torch.equal(next(iter(second)), expected), dataset.reads) == (True, 50_000 + 2 * 32)


def test_a_stateful_stream_is_not_read_again():
    streams = []
    feed = resumed(lambda: staged(("a", 0, DataLoader(streams.append(Cursor()) or streams[-1]))), 2)
    assert (flat(feed), streams[1].reads) == ([3], 1)


def test_only_later_stages_may_change():
    a, b = ("a", 0, numbers(0, 9)), ("b", 2, numbers(10, 9))
    state = resumed(lambda: staged(a, b), 3).state_dict()
    (longer := staged(a, b, ("c", 4, [99]))).load_state_dict(state)
    assert flat(longer) == [11, 99]
    for changed, message in [
        (staged(a), "the stages"),
        (staged(a, ("b", 1, [0])), "the stages"),
        (staged(a, ("b", 2, numbers(10, 8))), "had 9 batches"),
        (staged(a, ("b", 2, RoundRobin([[1], [2]]))), "saved with the sources"),
    ]:
        with pytest.raises(ResumeError, match=message):  # noqa: PT012
            changed.load_state_dict(state)
            list(changed)


def test_a_state_of_an_unknown_version_is_refused():
    feed = staged(("a", 0, [1, 2]))
    with pytest.raises(ResumeError, match="version 99"):
        feed.load_state_dict(feed.state_dict() | {"version": 99})


def test_a_state_of_another_kind_of_source_is_refused():
    rotating = resumed(lambda: staged(("a", 0, RoundRobin([[1], [2]]))), 1).state_dict()
    (plain := staged(("a", 0, [1, 2]))).load_state_dict(rotating)
    with pytest.raises(ResumeError, match="saved as a RoundRobin"):
        list(plain)


def test_a_state_loaded_behind_our_back_is_not_dropped_silently():
    loader = resumed(lambda: StatefulDataLoader(range(4)), 2)
    with pytest.raises(ResumeError, match="has a state loaded"):
        list(staged(("a", 0, loader)))


def make_web():
    return [1, 2]


def test_a_stage_with_a_function_opens_under_torchs_safe_default():
    file = io.BytesIO()
    torch.save([DataStage("web", 0, make_web)], file)
    file.seek(0)
    assert list(StagedLoader(torch.load(file, weights_only=True))) == [1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: staged(), "at least one stage"),
        (lambda: staged(("a", 0, []), ("a", 1, [])), "name='a'"),
        (lambda: staged(("a", 0, []), ("b", 0, [])), "start_step=0"),
        (lambda: staged(("a", 1, [])), "No stage starts at step 0"),
        (lambda: staged(("a", -1, [])), "whole number"),
        (lambda: staged(("a", 0, 5)), "iterable of batches"),
        (lambda: StagedLoader([[1]]), "takes DataStage"),
        (lambda: RoundRobin([]), "at least one loader"),
    ],
)
def test_bad_plans_fail_at_construction(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("as_sampler", [False, True])
@pytest.mark.parametrize("shuffle", [lambda: random.shuffle, lambda: random.Random(0).shuffle])
def test_a_shuffle_that_builds_on_earlier_epochs_resumes_exactly(shuffle, as_sampler):
    def make():
        order = InPlace(shuffle())
        return staged(("a", 0, numbers(0, 6, sampler=order) if as_sampler else order, True))

    assert_resumes(make, batches=20)


@pytest.mark.parametrize(
    "changed",
    [
        lambda seed: numbers(0, 6, sampler=InPlace(random.Random(seed).shuffle), batch_size=2),
        lambda seed: InPlace(random.Random(seed).shuffle),
        lambda size: (batch for batch in numbers(0, 6, batch_size=size)),
    ],
)
def test_a_position_in_other_data_is_refused(changed):
    first, second = staged(("a", 0, changed(1))), staged(("a", 0, changed(3)))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match="begins epoch 0 with other samples"):
        next(iter(second))


def test_a_sampler_whose_length_depends_on_the_epoch_resumes():
    class Buckets(Grows):
        def __iter__(self):
            return ([number] for number in range(len(self)))

    assert_resumes(lambda: staged(("a", 0, numbers(0, 9, batch_sampler=Buckets()), True)), batches=9)


def test_sources_draw_different_random_numbers():
    def drawing():
        return numbers(0, 9, shuffle=True, collate_fn=lambda rows: [rows[0], random.randrange(10**6)])

    batches = list(RoundRobin([drawing(), drawing()]))
    assert [row for row, _ in batches[::2]] != [row for row, _ in batches[1::2]]
    assert len({draw for _, draw in batches}) == 18


@pytest.mark.parametrize("wrap", [lambda data: staged(("a", 0, data)), lambda data: RoundRobin([data])])
def test_a_feed_that_is_dropped_takes_its_workers_with_it(wrap):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        assert flat(itertools.islice(wrap(numbers(0, 9, num_workers=1)), 2)) == [0, 1]
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()
