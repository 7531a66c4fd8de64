"""`check_step`, `as_rank`, `assert_resumes` and the pytest plugin."""

import megatron.core
import pytest
import torch
from batches import CP2, gpt_batch, ids, megatrons_cut
from hypothesis import given
from hypothesis import strategies as st
from megatron.core import parallel_state
from preset_batches import BATCHES
from processes import python
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from nemo_datastep import DataStep, Topology, current_rank, default_data_step, presets
from nemo_datastep.testing import as_rank, assert_resumes, check_step

PP2_CP2 = Topology(pp=2, cp=2)


def faults(step, batch, topology=CP2):
    with pytest.raises(AssertionError) as caught:
        check_step(step, batch, topology)
    return {(fault.kind, fault.key) for fault in caught.value.faults}


def hand_written(batches):
    """As people write it, with megatron-core's slicer."""
    batch = {key: value.cuda(non_blocking=True) for key, value in next(batches).items()}
    batch = megatrons_cut(batch, current_rank())
    if not parallel_state.is_pipeline_last_stage():
        batch["labels"] = batch["loss_mask"] = None
    return batch


def test_a_right_hand_written_step_passes():
    check_step(hand_written, gpt_batch(8, 2), PP2_CP2)


@pytest.mark.skipif(not megatron.core.__version__.startswith("0.16"), reason="later releases have another slicer")
def test_the_faults_of_megatron_cores_slicer_are_caught():
    def slicer(batches):
        return megatron.core.utils.get_batch_on_this_cp_rank(next(batches))

    packed = gpt_batch(12) | {"cu_seqlens": torch.tensor([[0, 8, 12, -1]])}
    assert {("cut metadata", "cu_seqlens"), ("layout", "tokens")} <= faults(slicer, packed)
    multimodal = gpt_batch(8, 4) | {"position_ids": ids(8, 12).view(3, 4, 8)}
    assert faults(slicer, multimodal) == {("misaligned", "position_ids"), ("changed input", "tokens")}
    assert faults(slicer, gpt_batch()) == {("changed input", "tokens")}


@pytest.mark.parametrize("topology", [Topology(), PP2_CP2, Topology(tp=2, pp=2, cp=2, vp=2, mtp_stage=2)], ids=str)
@pytest.mark.parametrize("name", BATCHES)
def test_every_preset_passes(name, topology):
    check_step(getattr(presets, name), BATCHES[name], topology)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from(["dense", "packed", "hugging face"]),
    st.sampled_from(["zigzag", "contiguous"]),
)
def test_a_right_step_raises_no_false_alarm(lengths, rows, cp, kind, split):
    batch = gpt_batch(sum(lengths), rows)
    if kind == "packed":
        batch["cu_seqlens"] = torch.tensor([0, *lengths]).cumsum(0).repeat(rows, 1)
    if kind == "hugging face":
        positions = torch.cat([torch.arange(length) for length in lengths]).repeat(rows, 1)
        batch = {"input_ids": batch["tokens"], "labels": batch["tokens"], "position_ids": positions}
    check_step(DataStep(split=split), batch, Topology(pp=2, cp=cp))


def spoiled(change):
    def step(batches):
        raw = next(batches)
        batch = default_data_step(iter([raw]))
        return batch | change(batch, raw) if current_rank().topology.cp > 1 else batch

    return step


def mapped(batch, function):
    return {key: function(value) for key, value in batch.items() if value is not None}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda batch, raw: mapped(batch, lambda value: value[:, 1:]), ("lost", "tokens")),
        (lambda batch, raw: raw, ("doubled", "tokens")),
        (lambda batch, raw: DataStep(split="contiguous")(iter([raw])), ("layout", "tokens")),
        (lambda batch, raw: {"labels": raw["labels"][:, :4]}, ("misaligned", "labels")),
        (lambda batch, raw: {"loss_mask": raw["loss_mask"][:, :4]}, ("misaligned", "loss_mask")),
        (lambda batch, raw: {"position_ids": ids(4)}, ("misaligned", "position_ids")),
        (lambda batch, raw: {"pixel_values": raw["pixel_values"][:, :4]}, ("cut metadata", "pixel_values")),
        (lambda batch, raw: {"labels": None}, ("missing", "labels")),
        (lambda batch, raw: {"weights": None}, ("missing", "weights")),
        (lambda batch, raw: {"spare": raw["weights"].zero_()}, ("changed input", "weights")),
        (lambda batch, raw: raw["absent"], ("raises", "")),
    ],
)
def test_each_kind_of_fault_is_caught_even_where_all_tokens_are_equal(change, fault):
    batch = gpt_batch() | {"weights": torch.ones(1, 8), "pixel_values": ids(12, 6)}
    batch["tokens"] = batch["labels"] = torch.ones(1, 8, dtype=torch.long)
    assert fault in faults(spoiled(change), batch, PP2_CP2)


def test_padding_that_is_trained_on_is_caught():
    step = spoiled(lambda batch, raw: {"loss_mask": batch["loss_mask"].clamp(min=1)})
    assert faults(step, gpt_batch(7)) == {("misaligned", "loss_mask")}


def test_labels_that_the_model_would_shift_after_the_cut_are_caught():
    step = spoiled(lambda batch, raw: {"shift_labels": None})
    assert faults(step, {"input_ids": ids(), "labels": ids()}) == {("missing", "shift_labels")}


def test_a_middle_stage_without_the_boundaries_is_caught():
    step = spoiled(lambda batch, raw: {"cu_seqlens": None} if current_rank().pp == 1 else {})
    batch = gpt_batch() | {"cu_seqlens": torch.tensor([0, 4, 8])}
    assert faults(step, batch, Topology(pp=3, cp=2)) == {("missing", "cu_seqlens")}


def test_as_rank_answers_for_parallel_state_only_inside_its_block():
    def ask():
        with as_rank(Topology(tp=2, pp=3, cp=4, dp=5).rank(tp=1, pp=2, cp=3, dp=4)):
            raise LookupError(
                parallel_state.get_tensor_model_parallel_rank(),
                parallel_state.get_pipeline_model_parallel_rank(),
                parallel_state.get_context_parallel_rank(),
                parallel_state.get_data_parallel_rank(),
                torch.distributed.get_rank(),
                torch.ones(1).cuda().device.type,
            )

    with pytest.raises(LookupError, match=r"1, 2, 3, 4, 119, 'cpu'"):
        ask()
    assert not parallel_state.model_parallel_is_initialized()
    assert not torch.distributed.is_initialized()
    assert current_rank().topology == Topology()


@pytest.mark.ranks(pp=2, cp=2)
def test_the_plugin_runs_a_test_as_each_rank(rank):
    assert parallel_state.get_context_parallel_rank() == rank.cp
    key = "labels" if rank.is_last else "tokens"
    assert (default_data_step(iter([gpt_batch()]))[key] % 100).tolist() == [[[0, 1, 6, 7]], [[2, 3, 4, 5]]][rank.cp]


def test_the_plugin_loads_no_torch(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys, pytest\n"
        "def test_light(): assert 'torch' not in sys.modules and 'nemo_datastep.testing.plugin' in sys.modules\n"
        "@pytest.mark.skip\n"
        "@pytest.mark.ranks(pp=2, cp=3)\n"
        "def test_each(rank): pass\n"
    )
    assert "1 passed, 6 skipped" in python("-m", "pytest", "-q", cwd=tmp_path).stdout


class Counting:
    def __init__(self, slip=0, at=3):
        self.position, self.slip, self.at = 0, slip, at

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield {"tokens": torch.tensor(self.position)}

    def state_dict(self):
        return {"position": self.position + self.slip * (self.position == self.at)}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_assert_resumes_finds_a_slip_at_a_single_position():
    assert_resumes(Counting)
    assert_resumes(lambda: StatefulDataLoader(range(5), batch_size=2))
    with pytest.raises(AssertionError, match="after 3 batches, batch 3 differs in 'tokens'"):
        assert_resumes(lambda: Counting(slip=1))
    with pytest.raises(AssertionError, match="after 5 batches, the loader gave 1 more, not 0"):
        assert_resumes(lambda: Counting(slip=-1, at=5))
    with pytest.raises(TypeError, match="StagedLoader"):
        assert_resumes(lambda: DataLoader(range(5)))


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (lambda batches: None, ("missing", "")),
        (lambda batches: {"tokens": default_data_step(batches)["tokens"]}, ("missing", "labels")),
        (lambda batches: default_data_step(batches) | {"labels": None}, ("missing", "labels")),
        (lambda batches: next(batches).values(), ("doubled", "0")),
        (lambda batches: {} if current_rank().tp else default_data_step(batches), ("missing", "tokens")),
        (spoiled(lambda batch, raw: {"loss_mask": raw["loss_mask"][:, :4]}), ("misaligned", "loss_mask")),
    ],
)
def test_a_step_cannot_pass_by_giving_little_to_check(step, fault):
    batch = gpt_batch() | {"loss_mask": torch.ones(1, 8, dtype=torch.bool)}
    assert fault in faults(step, batch, Topology(tp=2, pp=2, cp=2))
    check_step(lambda batches: default_data_step(batches).values(), batch, Topology(tp=2, pp=2, cp=2))


def test_a_reshape_in_place_of_a_transpose_is_caught():
    def step(batches):
        return {key: value.reshape(-1, 2) for key, value in default_data_step(batches).items()}

    with pytest.raises(AssertionError, match=r"'tokens' is reshaped to \[S, B\]"):
        check_step(step, {"tokens": torch.arange(16).view(2, 8)}, Topology(cp=2))


@pytest.mark.parametrize("shape", [(2, 8), (8, 8), (1, 8)], ids=str)
def test_a_step_may_return_the_sequence_first(shape):
    def step(batches, cut=default_data_step):
        return {key: None if value is None else value.T.contiguous() for key, value in cut(batches).items()}

    tokens = torch.arange(shape[0] * shape[1]).view(shape)
    batch = {"tokens": tokens, "labels": tokens + 1, "loss_mask": torch.ones(shape)}
    check_step(step, batch, Topology(pp=2, cp=2))
    with pytest.raises(AssertionError, match="'tokens' is not cut zigzag"):
        check_step(lambda batches: step(batches, DataStep(split="contiguous")), batch, Topology(cp=2))
