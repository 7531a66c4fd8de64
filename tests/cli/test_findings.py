"""What `inspect` finds in data: each mistake in each dialect, and nothing in data that is right."""

import itertools
import random

import dialects
import pytest
import torch
from reports import report_of

from nemo_datastep import DataStep
from nemo_datastep.cli.report import Bin

PAD, START, END, VOCAB = 0, 1, 2, 200
NAMES = {"hugging face": ("input_ids", 0), "megatron": ("tokens", 1)}  # and by how much its labels are shifted
every_dialect = pytest.mark.parametrize(("names", "packed"), list(itertools.product(NAMES, (False, True))))


def chats(seed=0, count=6):
    """Ids, and how many of them are the prompt."""
    draw = random.Random(seed)
    return [([START, *draw.sample(range(3, VOCAB), draw.randint(14, 22)), END], 5) for _ in range(count)]


def batches(names, packed, samples=None, shift=0, pad_label=-100, spare=4, edit=lambda targets: targets):
    """Two batches. `shift` is added to the right one."""
    key, right = NAMES[names]
    made, samples = [], samples or chats()
    for part in (samples[: len(samples) // 2], samples[len(samples) // 2 :]):
        rows = []
        for ids, prompt in part:
            targets = edit([-100] * prompt + ids[prompt:])
            rows.append((ids, (targets + [-100] * 3)[right + shift :][: len(ids)]))
        lengths = [len(ids) for ids, _ in rows]
        spare += 1
        rows = [tuple(list(itertools.chain(*column)) for column in zip(*rows, strict=True))] if packed else rows
        width = max(len(ids) for ids, _ in rows) + spare
        ids = torch.tensor([ids + [PAD] * (width - len(ids)) for ids, _ in rows])
        labels = torch.tensor([own + [pad_label] * (width - len(own)) for _, own in rows])
        if names == "megatron":
            batch = {key: ids, "labels": labels.clamp(min=0), "loss_mask": (labels != -100).float()}
            batch |= {"cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)])} if packed else {}
        else:
            batch = {key: ids, "labels": labels, "attention_mask": (ids != PAD).long()}
            positions = [*itertools.chain(*map(range, lengths)), *[0] * spare]
            batch |= {"position_ids": torch.tensor([positions])} if packed else {}
        made.append(batch)
    return made


def found(given, **options):
    report = report_of(given, vocab_size=VOCAB, **options)
    assert not report.batches[0].faults
    return {finding.kind: finding.fails for finding in report.findings}


@every_dialect
@pytest.mark.parametrize("seed", range(5))
def test_right_data_gets_no_finding(names, packed, seed):
    assert found(batches(names, packed, chats(seed))) == {}


@every_dialect
def test_lengths_and_the_share_trained_on_are_counted(names, packed):
    samples = [([START, *range(10, 8 + length), END], 5) for length in (10, 10, 11, 25)]
    lengths = report_of(batches(names, packed, samples)).lengths
    assert (lengths.samples, lengths.tokens, lengths.trained) == (4, 56, 36)
    assert [one for one in lengths.histogram if one.samples] == [Bin(10, 11, 3), Bin(24, 25, 1)]


@every_dialect
def test_labels_shifted_twice_fail(names, packed):
    (finding,) = report_of(batches(names, packed, shift=1)).findings
    assert (finding.fails, finding.batch, finding.row, finding.position) == (True, 0, 0, 3)
    assert "shifted twice" in finding.message


@every_dialect
def test_labels_that_are_not_shifted_fail(names, packed):
    given = batches(names, packed, shift=NAMES[names][1] * -1)
    if names == "hugging face":  # where a loss_mask says that they are shifted
        given = [batch | {"loss_mask": batch["labels"] != -100} for batch in given]
    finding = report_of(given).findings[0]
    assert (finding.fails, finding.position, "not shifted" in finding.message) == (True, 5, True)


def test_a_wrong_shift_in_one_source_of_several_fails():
    (finding,) = report_of(batches("megatron", False) + batches("megatron", False, chats(1), shift=1)).findings
    assert (finding.kind, finding.batch) == ("label shift", 2)


@pytest.mark.parametrize("names", NAMES)
def test_a_wrong_shift_fails_where_the_answers_have_few_ids(names):
    samples = [([*ids[:-1], 3 + n % 2, END], len(ids) - 1) for n, (ids, _) in enumerate(chats(count=20))]
    assert found(batches(names, False, samples, shift=1)) == {"label shift": True}


def test_one_sample_that_fits_a_shift_by_chance_is_no_failure():
    ids, labels = torch.randint(VOCAB, (2, 8, 16), generator=torch.Generator().manual_seed(0))
    labels[0] = ids[0].roll(-1)
    assert found([{"input_ids": ids, "labels": labels}]) == {}


def test_padding_whose_positions_are_0_is_known_without_a_mask():
    given = batches("hugging face", True, pad_label=PAD)
    assert found([{k: v for k, v in one.items() if k != "attention_mask"} for one in given]) == {
        "padding trained on": True
    }


def test_a_failure_that_is_allowed_becomes_a_note():
    assert found(batches("megatron", False, pad_label=PAD), allow=["padding trained on"]) == {
        "padding trained on": False
    }


def test_a_mask_beside_restarting_positions_is_noted_for_a_script_without_our_step():
    assert found(batches("hugging face", True), step=None) == {"attention across documents": False}


def test_one_batch_again_and_again_is_noted():
    assert found(batches("megatron", False)[:1] * 3) == {"identical samples": False}


def test_a_declared_reading_is_believed_and_noted():
    assert found(batches("megatron", False, shift=-1), step=DataStep(labels="shifted")) == {"label shift": False}
    assert found(batches("megatron", False, shift=-1), labels="unshifted") == {}


@every_dialect
def test_nothing_trained_on_fails(names, packed):
    nothing = batches(names, packed, edit=lambda targets: [-100] * len(targets))
    assert found(nothing) == {"nothing trained on": True}
    assert found(nothing + batches(names, packed)) == {}


@every_dialect
def test_padding_that_is_trained_on_fails(names, packed):
    given = batches(names, packed, pad_label=PAD)
    finding = report_of(given).findings[0]
    assert (finding.kind, finding.fails, finding.row) == ("padding trained on", True, 0)
    assert finding.position == (given[0][NAMES[names][0]][0] != PAD).sum()


@every_dialect
def test_identical_samples_fail(names, packed):
    assert found(batches(names, packed, chats(count=1) * 6))["identical samples"]


@every_dialect
def test_an_id_outside_the_vocabulary_fails_with_its_place_and_neighbours(names, packed):
    samples = chats()
    samples[3][0][:5] = [*b"Hi", VOCAB, *b"yo"]
    (finding,) = report_of(batches(names, packed, samples), vocab_size=VOCAB, tokenizer="bytes").findings
    assert (finding.kind, finding.batch, finding.row, finding.position) == ("ids outside the vocabulary", 1, 0, 2)
    assert finding.context.startswith("Hi »\ufffd« yo")


@every_dialect
def test_a_doubled_start_token_is_noted(names, packed):
    samples = [([START, *ids], prompt + 1) for ids, prompt in chats()]
    assert found(batches(names, packed, samples)) == {"doubled start token": False}


@every_dialect
def test_an_end_token_that_is_never_trained_on_is_noted(names, packed):
    assert found(batches(names, packed, edit=lambda targets: [*targets[:-1], -100])) == {
        "end token not trained on": False
    }


@every_dialect
def test_prompts_that_are_trained_on_are_noted(names, packed):
    samples = [([START, 50, 51, 52, *ids[1:]], 1) for ids, _ in chats()]
    assert found(batches(names, packed, samples)) == {"prompts trained on": False}


def test_a_users_turn_that_is_trained_on_is_noted_from_its_text():
    samples = [(list(f"{n}: hello\nUser: {n} + 1?\nAssistant: {n + 1}.".encode()), 3) for n in range(4)]
    assert found(batches("hugging face", False, samples), tokenizer="bytes") == {"prompts trained on": False}


def test_a_chats_turns_are_no_documents():
    texts = [f"User: {n} + 1?\2User: Well?\2Assistant: {n + 1}.\2" for n in range(4)]
    given = batches("hugging face", False, [(list(text.encode()), 1) for text in texts])
    assert found(given, tokenizer="bytes") == {"prompts trained on": False}


@every_dialect
def test_mostly_padding_is_noted(names, packed):
    assert found(batches(names, packed, spare=80)) == {"mostly padding": False}


@pytest.mark.parametrize("names", NAMES)
def test_documents_that_attend_to_each_other_are_noted(names):
    given = batches(names, True, [(ids, 1) for ids, _ in chats()])
    marks = ("cu_seqlens", "position_ids")
    unmarked = [{key: value for key, value in batch.items() if key not in marks} for batch in given]
    (finding,) = report_of(unmarked).findings
    assert (finding.kind, finding.fails, finding.position) == ("attention across documents", False, len(chats()[0][0]))


@pytest.mark.parametrize("names", NAMES)
def test_targets_that_cross_documents_are_noted(names):
    given = batches(names, True)
    at = len(chats()[0][0]) - NAMES[names][1]
    given[0]["labels"][0, at] = START
    given[0].get("loss_mask", torch.ones(1, 99))[0, at] = 1
    assert found(given) == {"targets across documents": False}


def test_a_later_batch_that_the_step_refuses_fails():
    given = batches("megatron", True)
    given[1]["cu_seqlens"][-1] = 999
    (finding,) = report_of(given).findings
    assert (finding.kind, finding.fails, finding.batch) == ("the cut", True, 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_random_documents_get_no_failure_in_any_dialect():
    for seed, (names, layout) in enumerate(dialects.DIALECTS):
        given = [dialects.written(dialects.documents(seed + n, longest=20), names, layout) for n in range(2)]
        assert not any(found(given, step=DataStep(labels=dialects.NAMES[names])).values()), (names, layout)


def test_what_could_not_be_checked_is_said():
    report = report_of([(torch.rand(2, 3), torch.tensor([0, 1]))])
    assert (report.checked, report.failures) == (["the cut"], 0)
    assert "no [B, S] token ids" in report.not_checked["label shift"]
