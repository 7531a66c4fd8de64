"""Items of several samples: a group stays in one row, and the samples of a chat in one step."""

import itertools
import random

import pytest
import torch
from processes import Together
from tuning import DP2, KINDS, Tuning, chats, llama, loss_alone, trainer_for, tune

from nemo_datastep import BatchError, PackedLoader, ResumeError, Topology, default_data_step
from nemo_datastep.packing.items import ChatSamples
from nemo_datastep.testing import as_rank, assert_resumes

two_ranks = Together(2)


def sample(item, member, length):
    return {"input_ids": [1] * length, "item": item, "member": member}


def mixed(seed, count=30):
    draws, items = random.Random(seed), []
    for item in range(count):
        kind = draws.choice([dict, list, ChatSamples])
        longest = 32 if kind is not list else 8
        members = [
            sample(item, at, draws.randint(1, longest)) for at in range(1 if kind is dict else draws.randint(1, 4))
        ]
        items.append(members[0] if kind is dict else kind(members))
    return items


def members(item):
    return [item] if isinstance(item, dict) else item


def steps_at(topology, items, **options):
    """For each step, the rows of all DP ranks, each as its (item, member) pairs."""
    by_rank = []
    for dp in range(topology.dp):
        with as_rank(topology.rank(dp=dp)):
            steps = list(PackedLoader(items, max_tokens=32, **options).steps())
            for row in itertools.chain(*steps):
                assert default_data_step(iter([row]))["input_ids"].shape[1] * topology.cp <= 32
        by_rank.append(
            [[list(zip(row["item"].tolist(), row["member"].tolist(), strict=True)) for row in rows] for rows in steps]
        )
    return [list(itertools.chain(*rows)) for rows in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("size", [{"samples_per_step": 7}, {"tokens_per_step": 150}], ids=str)
def test_groups_stay_in_a_row_chats_in_a_step_and_steps_are_the_same_at_every_layout(seed, size):
    items = mixed(seed)
    by_layout = [steps_at(layout, items, **size) for layout in (Topology(), Topology(dp=3, cp=2), Topology(cp=4))]
    for steps in by_layout:
        assert [sorted(itertools.chain(*rows)) for rows in steps] == [sorted(itertools.chain(*r)) for r in by_layout[0]]
        numbers = [{item for row in rows for item, _ in row} for rows in steps]
        assert sorted(itertools.chain(*numbers)) == list(range(30))
        if "samples_per_step" in size:
            assert list(map(len, numbers)) == [7, 7, 7, 7, 2]
        for rows, own in zip(steps, numbers, strict=True):
            assert sorted(itertools.chain(*rows)) == [
                (n, at) for n in sorted(own) for at in range(len(members(items[n])))
            ]
        for row in itertools.chain(*steps):
            for at, (item, member) in enumerate(row):
                if isinstance(items[item], list) and member:
                    assert row[at - 1] == (item, member - 1)


@pytest.mark.parametrize("too_long", ["error", "split", "truncate"])
def test_a_group_that_fits_no_row_is_refused(too_long):
    items = [sample(0, 0, 3), [sample(1, 0, 17), sample(1, 1, 16)]]
    with pytest.raises(BatchError, match="first is item 1, with 33"):
        PackedLoader(items, max_tokens=32, samples_per_step=2, too_long=too_long)


def test_a_group_that_only_the_padding_makes_too_long_is_refused_before_its_step():
    loader = PackedLoader([sample(0, 0, 3), [sample(1, 0, 17), sample(1, 1, 15)]], max_tokens=32, samples_per_step=1)
    with as_rank(Topology(cp=2).rank()), pytest.raises(BatchError, match=r"padding.*item 1, with 36"):
        next(iter(loader))


@pytest.mark.parametrize(("too_long", "expected"), [("split", [4, 8, 32]), ("truncate", [4, 32])])
def test_each_sample_of_a_chat_is_cut_by_itself(too_long, expected):
    chat = ChatSamples([sample(0, 0, 4), sample(0, 1, 40)])
    (rows,) = PackedLoader([chat], max_tokens=32, samples_per_step=1, too_long=too_long).steps()
    assert sorted(torch.cat([row["cu_seq_lens_q"].diff() for row in rows]).tolist()) == expected


def test_kept_lengths_give_the_same_rows_and_a_total_for_a_group_is_refused():
    items = mixed(0)
    lengths = PackedLoader(items, max_tokens=32, samples_per_step=7).lengths
    assert steps_at(Topology(), items, samples_per_step=7, lengths=lengths) == steps_at(
        Topology(), items, samples_per_step=7
    )
    with pytest.raises(BatchError, match="is a group, and was not planned as one"):
        list(PackedLoader([[sample(0, 0, 2), sample(0, 1, 2)]], max_tokens=32, samples_per_step=1, lengths=[4]))


def test_a_state_resumes_and_refuses_the_same_samples_in_other_groups():
    assert_resumes(lambda: PackedLoader(mixed(1, 8), max_tokens=32, samples_per_step=3), batches=4)
    a, b, c = (sample(0, at, 2) for at in range(3))
    first, second = (PackedLoader(items, max_tokens=32, samples_per_step=1) for items in ([[a, b], [c]], [[a], [b, c]]))
    next(iter(first))
    with pytest.raises(ResumeError):
        second.load_state_dict(first.state_dict()) or next(iter(second))


def test_chats_of_one_sample_make_a_group():
    pair = [ChatSamples([sample(0, member, 2)]) for member in range(2)]
    assert steps_at(Topology(), [pair], samples_per_step=1) == [[[(0, 0), (0, 1)]]]


class PredictsIds(Tuning):
    def predict_step(self, batch):
        return batch["input_ids"]


@two_ranks.test(*KINDS)
def test_the_loss_is_that_of_each_sample_alone_and_predictions_keep_the_items_shapes(kind):
    one = chats(8)
    items = [one[0], one[1:3], ChatSamples(one[3:7]), one[7:]]
    for layout in (DP2, {"cp": 2}):
        module = tune(kind, PackedLoader(items, max_tokens=16, samples_per_step=4), layout, max_steps=1)
        assert module.losses == pytest.approx([loss_alone(llama(), one).item()], abs=1e-5)
    found = trainer_for(kind, DP2).predict(PredictsIds(kind), PackedLoader(items, max_tokens=16, samples_per_step=3))
    if torch.distributed.get_rank() == 0:
        assert found[0].tolist() == one[0]["input_ids"]
        assert [[ids.tolist() for ids in item] for item in found[1:]] == [
            [s["input_ids"] for s in i] for i in items[1:]
        ]
