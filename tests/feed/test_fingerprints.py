"""A saved position fits only the data that it was saved in."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from feeds import on_each, staged
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from tuning import chats, packed

from nemo_datastep import ResumeError, RoundRobin, current_rank
from nemo_datastep.feed.feed import merged

OTHER_DATA = "holds other samples.*resume_data=False"


def resume(first, second, batches=1):
    list(itertools.islice(first, batches))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return next(iter(second))


def indexed(samples, **options):
    return staged(("a", 0, DataLoader(samples, batch_size=None, **options), True))


def lengths_of(samples):
    return [len(sample["input_ids"]) for sample in samples]


@settings(max_examples=25)
@given(st.integers(0, 299), st.integers(0, 2), st.sampled_from(["input_ids", "labels"]))
def test_a_packed_loader_that_reads_all_samples_notices_any_one_changed_token(index, place, key):
    changed = chats(300)
    changed[index][key] = [value + (at == place) for at, value in enumerate(changed[index][key])]
    with pytest.raises(ResumeError, match=OTHER_DATA):
        resume(packed(chats(300)), packed(changed))


LOADERS = {
    "packed with lengths": lambda samples: packed(samples, lengths=lengths_of(samples)),
    "packed with workers": lambda samples: packed(samples, num_workers=1),
    "indexed": indexed,
    "indexed with workers": lambda samples: indexed(samples, num_workers=1),
    "in a rotation": lambda samples: RoundRobin([DataLoader(range(9)), DataLoader(samples, batch_size=None)]),
    "texts": lambda samples: indexed([{"question": f"what is {sample['labels']}"} for sample in samples]),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_other_samples_of_the_same_lengths_are_refused_and_the_same_ones_are_not(kind):
    make = LOADERS[kind]
    assert resume(make(chats(200)), make(chats(200))) is not None
    with pytest.raises(ResumeError, match=OTHER_DATA):
        resume(make(chats(200)), make(chats(100) + chats(200, start=1)[100:]))


def test_a_state_fits_whether_the_lengths_were_found_or_given():
    found, with_lengths = packed(chats(200)), LOADERS["packed with lengths"]
    assert resume(found, with_lengths(chats(200))) is not None
    with pytest.raises(ResumeError, match=OTHER_DATA):
        resume(found, with_lengths(chats(200, start=1)))


def test_data_that_has_moved_or_has_another_type_is_the_same_data():
    def from_folder(folder, kind):
        return [{key: kind(ids) for key, ids in one.items()} | {"file": f"{folder}/a.txt"} for one in chats()]

    as_int32 = lambda ids: np.array(ids, dtype=np.int32)  # noqa: E731
    for make in (packed, indexed):
        assert resume(make(from_folder("/old", list)), make(from_folder("/new", as_int32))) is not None
    images = [indexed([{"path": f"{folder}/{n}.png", "class": n} for n in range(5)]) for folder in ("/old", "/new")]
    assert resume(*images)["path"] == "/new/1.png"


class Augmented(Dataset):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return {"input_ids": torch.tensor([index, self.generator.randrange(10**6)])}


@pytest.mark.parametrize("make", [packed, indexed])
def test_samples_that_are_drawn_anew_at_every_read_are_no_other_data(make):
    for generator in (lambda: random, random.SystemRandom):
        assert resume(make(Augmented(generator())), make(Augmented(generator()))) is not None


def test_a_later_stage_may_change_and_a_state_that_is_saved_again_unread_still_knows_its_data():
    def stages(first, second):
        return staged(("a", 0, DataLoader(range(first, first + 3))), ("b", 2, DataLoader(range(second, second + 3))))

    assert resume(stages(0, 10), stages(0, 20), batches=2) == 20
    next(iter(first := stages(0, 10)))
    (unread := stages(0, 10)).load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match=OTHER_DATA):
        resume(unread, stages(5, 10), batches=0)


def test_each_rank_knows_its_own_sharded_data():
    def own(changed_rank=None):
        dp = current_rank().dp
        data = range(100 * dp + (dp == changed_rank), 100 * dp + 8 + (dp == changed_rank))
        return staged(("a", 0, DataLoader(data, sampler=DistributedSampler(data, 2, dp, shuffle=False))))

    def state():
        next(iter(loader := own()))
        return loader.state_dict()

    def go_on(changed_rank):
        (loader := own(changed_rank)).load_state_dict(saved)
        return int(next(iter(loader)))

    saved = merged(on_each(2, state))
    assert on_each(2, lambda: go_on(None)) == [2, 103]
    with pytest.raises(ResumeError, match=f"of DP rank 1' {OTHER_DATA}"):
        on_each(2, lambda: go_on(1))
