"""Loaders that each rank reads for itself: their random numbers, their states, and reading forward."""

import functools
import itertools
import os
import random
import time
from datetime import timedelta
from unittest.mock import patch

import datasets
import litdata
import pytest
import torch
from feeds import Cursor, flat, on_each, resumed, staged
from litdata.streaming import Cache
from models import Module, fit, loader, microbatch, samples
from processes import Launch, alone, on_ranks
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torchdata.nodes import IterableWrapper, Loader, MultiNodeWeightedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from nemo_datastep import BatchError, ResumeError, current_rank
from nemo_datastep.testing import assert_resumes


class ShufflesThenShards(IterableDataset):
    """File by file, so that the ranks reach the later shuffles after different numbers of batches."""

    def __iter__(self):
        rank = current_rank()
        for rows in ([*range(5)], [*range(5, 12)], [*range(12, 16)]):
            random.shuffle(rows)
            yield from rows[rank.dp :: rank.topology.dp]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_draws_alike_on_all_ranks_and_its_collate_function_for_each(workers):
    def read():
        data = DataLoader(ShufflesThenShards(), num_workers=workers, collate_fn=lambda rows: (*rows, random.random()))
        return list(staged(("a", 0, data)))

    rows, draws = zip(*itertools.chain(*on_each(2, read)), strict=True)
    assert (sorted(rows), len(set(draws))) == (list(range(16)), 16)


def test_a_spawned_worker_knows_its_rank():
    def read():
        data = DataLoader(ShufflesThenShards(), num_workers=1, multiprocessing_context="forkserver")
        return flat(staged(("a", 0, data)))

    assert sorted(itertools.chain(*on_each(2, read))) == list(range(16))


class Draws(Cursor):
    def __iter__(self):
        worker = get_worker_info()
        return (n + 100 * (worker.id if worker else 0) + 1000 * random.randrange(999) for n in super().__iter__())


class ShufflesAtTheStart(Cursor):
    def __iter__(self):
        order = random.sample(range(99), 4)
        for number in super().__iter__():
            yield 100 * order[number % 10] + number


def drawing_collate(rows):
    return torch.tensor([*rows, random.randrange(999)])


def buffered(**options):
    rows = datasets.Dataset.from_dict({"n": list(range(6))}).to_iterable_dataset(num_shards=2)
    return DataLoader(rows.shuffle(seed=0, buffer_size=4), **options)


class Wraps(IterableDataset):
    def __init__(self):
        self.inner = buffered().dataset
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


class OwnIter(StatefulDataLoader):
    """As a generator, it starts its workers at the first batch."""

    def __iter__(self):
        yield from super().__iter__()


class HoldsALoader:
    def __init__(self, inner):
        self.inner, self.state_dict, self.load_state_dict = inner, inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


STREAMS = {
    "draws, workers of another loader": lambda: OwnIter(Draws(), num_workers=2),
    "draws, workers of a held loader": lambda: HoldsALoader(StatefulDataLoader(Draws(), num_workers=1)),
    "collate draws, workers of another loader": lambda: OwnIter(Cursor(), collate_fn=drawing_collate, num_workers=1),
    "draws": lambda: DataLoader(Draws()),
    "draws, workers": lambda: DataLoader(Draws(), num_workers=2),
    "draws, no DataLoader": Draws,
    "shuffles at the start": lambda: DataLoader(ShufflesAtTheStart()),
    "collate draws": lambda: DataLoader(Cursor(), collate_fn=drawing_collate),
    "collate draws, workers": lambda: DataLoader(Cursor(), collate_fn=drawing_collate, num_workers=2),
    "datasets": lambda: DataLoader(datasets.Dataset.from_dict({"n": list(range(3))}).to_iterable_dataset()),
    "datasets with a buffer": buffered,
    "datasets with a buffer, workers": lambda: buffered(num_workers=2),
    "datasets with a buffer, wrapped": lambda: DataLoader(Wraps()),
    "datasets with a buffer, no DataLoader": lambda: buffered().dataset,
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_resumes_with_the_batches_of_the_unbroken_run(kind):
    assert_resumes(lambda: staged(("a", 0, STREAMS[kind](), True)), batches=8)


@pytest.mark.parametrize("kind", [kind for kind in STREAMS if "workers" not in kind])
def test_a_stream_in_two_stages_goes_on_as_if_nothing_had_come_between(kind):
    def read(*between):
        shared = STREAMS[kind]()
        later = [("b", between[0], [None]), ("c", between[0] + 1, shared, True)] if between else []
        batches = (batch for batch in staged(("a", 0, shared, True), *later) if batch is not None)
        return repr(list(itertools.islice(batches, 9)))

    assert read(2) == read(4) == read()


def test_a_collate_function_that_draws_does_not_cost_the_stream_its_state():
    streams = []
    feed = resumed(
        lambda: staged(("a", 0, DataLoader(streams.append(Cursor()) or streams[-1], 1, collate_fn=drawing_collate))), 2
    )
    assert (len(list(feed)), streams[1].reads) == (1, 1)


def test_another_loader_whose_workers_draw_nothing_resumes_by_its_state_and_stays_as_it_was():
    loaders = [OwnIter(Cursor(), num_workers=1) for _ in range(2)]
    unused = iter(loaders)
    feed = resumed(lambda: staged(("a", 0, next(unused))), 2)
    with patch.object(loaders[1], "load_state_dict", wraps=loaders[1].load_state_dict) as load:
        assert flat(feed) == [3]
    load.assert_called_once()
    assert [(one.worker_init_fn, one.collate_fn) for one in loaders] == [(None, default_collate)] * 2


@pytest.mark.parametrize("kind", [DataLoader, litdata.StreamingDataLoader])
def test_litdata_resumes(tmp_path, kind):
    cache = Cache(str(tmp_path), chunk_size=2)
    for number in range(6):
        cache[number] = number
    cache.done()
    cache.merge()

    def make():
        return staged(("a", 0, kind(litdata.StreamingDataset(str(tmp_path), shuffle=True), batch_size=2), True))

    assert sorted(flat(itertools.islice(make(), 3))) == list(range(6))
    assert_resumes(make, batches=7)


@pytest.mark.parametrize("dataset", [Cursor, ShufflesThenShards])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (0, 2)])
def test_another_number_of_workers_is_refused(dataset, before, after):
    first, second = (staged(("a", 0, DataLoader(dataset(), num_workers=n))) for n in (before, after))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match=rf"had {before} workers \(num_workers\).*has {after} now"):
        next(iter(second))
    first.close()


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Augmented(list):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"flipped": torch.tensor(random.SystemRandom().random())}


def small():
    return Module(num_layers=2)


two_ranks = Launch(2)


def own_half(count, workers=0):
    return DataLoader(samples(count)[int(os.environ["RANK"]) :: 2], shuffle=True, num_workers=workers)


@two_ranks.case
def unknown_sharding():
    with pytest.raises(BatchError, match="DP ranks 0 and 1 hold the same"):
        fit(OwnIteration(samples(16), shuffle=True), {"dp": 2}, small())
    for workers, count in ((0, 16), (1, 16), (0, 15)):
        with pytest.raises(BatchError, match=r"another (dataset|order) on each DP rank.*use_distributed_sampler=False"):
            fit(own_half(count, workers), {"dp": 2}, small())
    return fit(own_half(15), {"dp": 2}, small(), use_distributed_sampler=False).seen


def test_data_that_shards_itself_is_read_once_that_is_declared():
    first, second = two_ranks[unknown_sharding]
    assert sorted(first + second) == [[number] for number in range(15)]


@two_ranks.case
def augmented():
    return fit(DataLoader(Augmented(samples(4))), {"dp": 2}, small()).seen


def test_a_dataset_that_augments_is_not_taken_for_another_on_each_rank():
    assert two_ranks[augmented] == [[[0], [2]], [[1], [3]]]


@two_ranks.case
def blended():
    def blend_of_batches():
        sources = {name: IterableWrapper(list(loader(9, start))) for name, start in (("web", 0), ("code", 50))}
        return Loader(MultiNodeWeightedSampler(sources, {"web": 0.5, "code": 0.5}, seed=0))

    return fit(staged(("a", 0, blend_of_batches)), {"pp": 2}, small(), max_steps=8).seen


def test_pipeline_stages_draw_one_blend():
    blend, other_blend = two_ranks[blended]
    assert blend == other_blend
    assert {number < 50 for (number,) in blend} == {True, False}


def slow_on_one_rank(seconds):
    for number in range(9):
        time.sleep(seconds * current_rank().dp)
        yield microbatch(2 * number + current_rank().dp)


def reading_forward(capture):
    fit(slow_on_one_rank(0), {"dp": 2}, small(), max_steps=8).trainer.save_checkpoint("eight.ckpt")
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    os.dup2(os.open(capture / os.environ["RANK"], os.O_WRONLY | os.O_CREAT), 2)
    return fit(slow_on_one_rank(0.7), {"dp": 2}, small(), ckpt_path="eight.ckpt").seen


def test_reading_forward_shows_its_progress_and_outlasts_the_collective_timeout(tmp_path):
    assert on_ranks(2, reading_forward, tmp_path) == [[[16]], [[17]]]
    assert "Reading 'train' up to its position" in (tmp_path / "0").read_text()


def generators_in_validation():
    def validated(data, **options):
        return fit(loader(2), module=small(), val=data, num_sanity_val_steps=2, **options).validated

    endless = map(microbatch, itertools.count())
    limited = validated(endless, limit_val_batches=4, val_check_interval=1)
    return validated(microbatch(n) for n in range(5)), validated(microbatch(n) for n in range(1)), limited


def test_the_sanity_check_takes_nothing_from_a_generator():
    assert alone(generators_in_validation) == ([0, 1, 2, 3, 4], [0], list(range(8)))


class DrawsAsItGoes(IterableDataset):
    """Its generator runs on from epoch to epoch, and is in no state."""

    def __init__(self, count=None):
        self.generator, self.count, self.reads = random.Random(0), count, 0

    def __iter__(self):
        for _ in itertools.islice(itertools.count(), self.count):
            self.reads += 1
            yield self.generator.randrange(99)


RUNNING_ON = {
    "dataset": lambda count: DataLoader(DrawsAsItGoes(count)),
    "iterable": DrawsAsItGoes,
    "sampler": lambda count: DataLoader(range(99), sampler=DrawsAsItGoes(count)),
    "own iteration, workers": lambda count: OwnIteration(range(99), sampler=DrawsAsItGoes(count), num_workers=1),
}


@pytest.mark.parametrize("kind", RUNNING_ON)
def test_a_generator_that_runs_on_through_the_epochs_resumes_exactly(kind):
    assert_resumes(lambda: staged(("a", 0, RUNNING_ON[kind](3), True)), batches=8)


def resumed_at_limits():
    found = []
    for data in (lambda d: DataLoader(d, collate_fn=as_batch), lambda d: DataLoader(samples(99), sampler=d)):
        run = functools.partial(fit, limit_train_batches=3)
        (first := run(data(DrawsAsItGoes()), module=small(), max_epochs=2)).trainer.save_checkpoint("two.ckpt")
        rest = run(data(DrawsAsItGoes()), module=small(), max_epochs=4, ckpt_path="two.ckpt")
        found.append((first.seen + rest.seen, run(data(DrawsAsItGoes()), module=small(), max_epochs=4).seen))
    return found


def as_batch(numbers):
    return microbatch(*numbers)


def test_an_endless_generator_goes_on_after_epochs_that_a_limit_ended():
    for seen, unbroken in alone(resumed_at_limits):
        assert (seen, len(seen)) == (unbroken, 12)


def resumed_after_beginning_anew():
    def run(epochs, path=None, **layout):
        data = DataLoader(samples(99), sampler=DrawsAsItGoes(2))
        (module := fit(data, layout, small(), max_epochs=epochs, ckpt_path=path)).trainer.save_checkpoint(f"{epochs}")
        return module.seen

    run(2)
    return run(3, "2", resume_data=False) + run(4, "3"), run(4, "2", resume_data=False)


def test_epochs_before_the_data_began_anew_are_not_read_again():
    seen, unbroken = alone(resumed_after_beginning_anew)
    assert (seen, len(seen)) == (unbroken, 4)


def test_set_epoch_spares_reading_the_past_epochs():
    class Declared(DrawsAsItGoes):
        def set_epoch(self, epoch):
            self.generator = random.Random(epoch)

    streams = []
    next(iter(resumed(lambda: staged(("a", 0, streams.append(Declared(10)) or streams[-1], True)), 31)))
    assert streams[1].reads == 3 + 2
