"""`PackedLoader` alone: its rows, its steps, bad input and resuming."""

import itertools
import random

import datasets
import numpy as np
import pytest
import torch
from feeds import on_each, resumed, staged
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_datastep import BatchError, LayoutError, PackedLoader, ResumeError, RoundRobin, Topology
from nemo_datastep.testing import as_rank, assert_resumes


def ragged(lengths, start=0):
    return [{"input_ids": [100 * n + i for i in range(length)], "id": n} for n, length in enumerate(lengths, start)]


def packed(data=(3, 5, 2, 7, 4, 6, 1), **options):
    size = {} if "tokens_per_step" in options else {"samples_per_step": 3}
    return PackedLoader(ragged(data) if isinstance(data, tuple) else data, **{"max_tokens": 12} | size | options)


def ids_by_step(loader, count=None):
    return [sorted(n for row in step for n in row["id"].tolist()) for step in itertools.islice(loader.steps(), count)]


def only_row(samples, **options):
    (row,) = packed(samples, shuffle=False, **options)
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in row.items()}


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda ids: np.array(ids, dtype=np.uint16)])
def test_hugging_face_samples_become_one_row_of_documents(kind):
    samples = [
        {"input_ids": kind([1, 2, 3]), "attention_mask": [1] * 3, "gain": [0.5, 1, 2], "reward": 1.5, "text": "a"},
        {"input_ids": kind([4, 5]), "labels": kind([4, 9]), "gain": [3.0, 4], "reward": 2, "text": "b"},
    ]
    assert only_row(samples) == {
        "input_ids": [[1, 2, 3, 4, 5]],
        "labels": [[-100, 2, 3, -100, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "gain": [[0.5, 1, 2, 3, 4]],
        "reward": [1.5, 2],
        "text": ["a", "b"],
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), [0, 3, 5]),  # noqa: RUF024
        **dict.fromkeys(("max_length_q", "max_length_k"), 3),
    }


def test_absent_labels_are_made_in_the_reading_of_the_names():
    megatron = only_row([{"tokens": [1, 2, 3]}, {"tokens": [4, 5], "labels": [5, 6]}])
    assert (megatron["labels"], megatron["cu_seqlens"]) == ([[2, 3, -100, 5, 6]], [[0, 3, 5]])
    assert only_row([{"input_ids": [1, 2, 3], "loss_mask": [1, 0, 1]}])["labels"] == [[-100, -100, 3]]


def test_shifted_labels_are_kept():
    assert only_row([{"input_ids": [1, 2], "labels": [2, 3]}])["labels"] == [[2, 3]]
    assert only_row([{"input_ids": [5, 5, 3], "labels": [5, 3, 9]}])["labels"] == [[5, 3, 9]]


def test_values_of_the_whole_sample_are_kept_as_they_are():
    assert only_row([{"input_ids": [1], "tokens": ["a"], "at": 1700000001.5}])["at"] == [1700000001.5]
    assert only_row([{"input_ids": [1, 2], "labels": 7, "v": [1]}], per_sample=["v"])["v"] == [[1]]


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_of_the_datasets_library_gives_the_rows_of_a_list(form, workers):
    table = datasets.Dataset.from_list(ragged((3, 5, 2, 7, 4, 6, 1))).with_format(form)
    assert repr(list(packed(table, num_workers=workers))) == repr(list(packed()))


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=25),
    st.sampled_from([Topology(dp=3), Topology(dp=2, cp=3, pp=2), Topology(cp=2, pp=2, vp=2)]),
    st.sampled_from([{"samples_per_step": 4}, {"samples_per_step": lambda n: 1 + n}, {"tokens_per_step": 25}]),
    st.sampled_from(["split", "truncate"]),
)
def test_a_steps_tokens_are_the_same_at_every_layout_and_each_comes_once(lengths, size, step_size, too_long):
    def steps(topology):
        by_rank = []
        for dp in range(topology.dp):
            with as_rank(topology.rank(dp=dp)):
                by_rank.append(list(packed(tuple(lengths), too_long=too_long, **step_size).steps()))
        assert len({tuple(map(len, own)) for own in by_rank}) == 1
        rows = [[row for own in step for row in own if len(row["id"])] for step in zip(*by_rank, strict=True)]
        assert max(row["input_ids"].shape[1] for step in rows for row in step) <= 12
        return [sorted(token for row in step for token in row["input_ids"][0].tolist()) for step in rows]

    kept = [token for sample in ragged(lengths) for token in sample["input_ids"][: 12 if too_long != "split" else 99]]
    assert steps(size) == steps(Topology())
    assert sorted(itertools.chain(*steps(size))) == kept


def test_a_step_by_tokens_takes_what_fits_and_at_least_one_sample():
    assert ids_by_step(packed(tokens_per_step=lambda step: 8 - step, shuffle=False)) == [
        [0, 1],
        [2],
        [3],
        [4],
        [5],
        [6],
    ]


def test_epochs_are_shuffled_anew_and_by_the_seed():
    loader = packed()
    first, second = ids_by_step(loader), ids_by_step(loader)
    assert ids_by_step(packed()) == first != second != ids_by_step(packed(seed=3))


class Counting(list):
    def __getitem__(self, index):
        vars(self).setdefault("read", []).append(index)
        return super().__getitem__(index) | {"draw": random.random()}


def test_with_lengths_a_rank_reads_its_own_samples_alone_and_their_draws_know_no_layout():
    def read():
        loader = packed(data := Counting(ragged([3] * 12)), lengths=[3] * 12, samples_per_step=6)
        data.read.clear()  # those of the fingerprint
        rows = list(loader)
        assert data.read == [n for row in rows for n in row["id"].tolist()]
        return [pair for row in rows for pair in zip(row["id"].tolist(), row["draw"].tolist(), strict=True)]

    assert sorted(itertools.chain(*on_each(3, read))) == sorted(read())


def test_a_rank_without_a_sample_gets_a_row_without_a_target():
    first, second = on_each(2, lambda: only_row(ragged([3])))
    assert (first.keys(), second["id"], set(*second["labels"])) == (second.keys(), [], {-100})


def test_datasets_take_turns_by_whole_steps_and_follow_each_other_as_stages():
    def make(workers=0):
        members = [packed(ragged([7] * n, start), shuffle=False, num_workers=workers) for n, start in ((4, 0), (9, 10))]
        return staged(("a", 0, packed(ragged([7] * 2, 50)), True), ("b", 2, RoundRobin(members)))

    expected = [[50, 51], [50, 51], [0, 1, 2], [10, 11, 12], [3], [13, 14, 15], [16, 17, 18]]
    assert ids_by_step(make()) == ids_by_step(make(workers=1)) == expected
    assert_resumes(make)
    with pytest.raises(ValueError, match="mixes PackedLoaders"):
        list(RoundRobin([packed(), [1]]))


def nine():
    return packed((7,) * 9)


def rest_after(rows, loader):
    loader.load_state_dict(resumed(nine, rows).state_dict())
    return ids_by_step(loader)


def test_a_state_from_between_steps_resumes_at_any_layout():
    state = resumed(nine, 3).state_dict()

    def rest():
        (loader := nine()).load_state_dict(state)
        return ids_by_step(loader)

    assert [sorted(a + b) for a, b in zip(*on_each(2, rest), strict=True)] == ids_by_step(nine())[1:]


def test_a_state_from_inside_a_step_resumes_only_where_its_rows_are_the_same():
    assert_resumes(nine)
    state = resumed(nine, 4).state_dict()
    with pytest.raises(ResumeError, match="inside a packed step"):
        on_each(2, lambda: ((loader := nine()).load_state_dict(state), ids_by_step(loader)))
    with pytest.raises(ResumeError, match="inside a packed step"):
        rest_after(4, packed((7,) * 9, max_tokens=14))


def test_a_state_of_other_samples_is_refused():
    for changed in (packed((7,) * 8), packed((7,) * 9, seed=2)):
        with pytest.raises(ResumeError, match="other samples than it did before"):
            rest_after(3, changed)


GOOD = {"input_ids": [1, 2]}


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ((3, 13, 2, 20), {}, r'2 of 4 samples .*max_tokens=12.*sample 1, with 13.*"split" or too_long="truncate"'),
        ([], {}, "is empty"),
        ([GOOD, GOOD | {"labels": [1]}], {}, "Sample 1 has 2 'input_ids' and 1 'labels'"),
        ([GOOD, {"input_ids": []}], {}, "'input_ids' of sample 1 is \\[\\]"),
        ([{"input_ids": [[1, 2]]}], {}, "flat list"),
        ([{"input_ids": [1, None]}], {}, "'input_ids' of sample 0 is no list of numbers"),
        ([{"text": "a"}], {}, r"Sample 0 has the keys \['text'\]"),
        ([*[GOOD] * 300, GOOD | {"extra": 1}], {}, "Sample 300 has the keys"),
        ([GOOD | {"attention_mask": [1, 0]}], {}, "Sample 0 is padded"),
        ([GOOD | {"cu_seqlens": [0, 2]}], {}, "packed already"),
        ([GOOD | {"loss_mask": [1, 0.5]}], {}, "no 'labels' for it to weigh"),
        ([GOOD | {"loss_mask": []}], {}, "2 'input_ids' and 0 'loss_mask'"),
        ([GOOD | {"labels": [None, 2]}], {}, "'labels' of sample 0 is no list of numbers"),
        ([GOOD | {"tokens": 2}], {}, "both 'input_ids' and 'tokens'"),
        ([GOOD | {"v": [[1], [2]]}, GOOD | {"v": [1, 2]}], {}, "Sample 1 has the keys"),
        ([GOOD], {"lengths": [2, 2]}, "1 whole numbers, one for each sample"),
        ([GOOD], {"lengths": [0]}, "Sample 0 has the length 0"),
        ([GOOD], {"tokens_per_step": 4, "samples_per_step": 2}, "either samples_per_step or tokens_per_step"),
        ([GOOD], {"samples_per_step": 0}, "samples_per_step must be"),
        ([GOOD], {"too_long": "drop"}, "too_long must be"),
    ],
)
def test_bad_input_is_refused_as_the_loader_is_built(samples, options, message):
    with pytest.raises(ValueError, match=message):
        packed(samples, **options)


def test_a_wrong_declared_length_and_a_budget_that_the_layout_does_not_divide_are_refused():
    with pytest.raises(BatchError, match="Sample 1 has 2 tokens, and its length was given or found as 3"):
        list(packed([GOOD, GOOD], lengths=[2, 3]))
    with as_rank(Topology(cp=4).rank()), pytest.raises(LayoutError, match=r"multiple of 8.*Use max_tokens=8"):
        list(packed())


def test_truncating_says_what_it_cut(caplog):
    packed((3, 13, 20), too_long="truncate")
    assert "2 of 3 samples" in caplog.text
    assert "cuts 9 tokens" in caplog.text


def answered_from(start, length=8):
    return {"input_ids": [7] * length, "labels": [-100] * start + [7] * (length - start)}


@pytest.mark.parametrize("gives_lengths", [False, True])
def test_truncation_names_the_samples_that_it_leaves_without_a_label_and_refuses_to_leave_none(gives_lengths, caplog):
    def truncated(samples):
        lengths = [len(next(iter(sample.values()))) for sample in samples] if gives_lengths else None
        return PackedLoader(samples, max_tokens=4, samples_per_step=2, too_long="truncate", lengths=lengths)

    only_its_first = {"input_ids": [7] * 8, "labels": [7, -100, -100, -100, 7, 7, 7, 7]}
    truncated([answered_from(3), answered_from(4), answered_from(8), answered_from(1, 3), only_its_first])
    assert "cuts off all labels of 2 samples (1, 4)" in caplog.text
    weighted = {"tokens": [7] * 8, "labels": [7] * 8, "loss_mask": [0] * 4 + [1] * 4}
    for samples in ([answered_from(4), answered_from(6)], [weighted]):
        with pytest.raises(BatchError, match="no label is left to train on"):
            truncated(samples)
