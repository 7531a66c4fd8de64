"""Whether labels are shifted: by the names, by declaration, and what happens when the values say otherwise."""

import pytest
import torch
from batches import CP2, cut, ids, row
from hypothesis import given
from hypothesis import strategies as st
from models import Module, assert_same_shards, fit, shards, tiny_gpt
from processes import alone, on_ranks
from torch.utils.data import DataLoader

from nemo_datastep import BatchError, DataStep, MegatronParallel, Topology, current_rank, split_sequence
from nemo_datastep.megatron import gpt_forward_step, masked_sum, parallel_run, token_loss

T = ids(8, start=10)
ONES = torch.ones(1, 8)
SHIFTED, UNSHIFTED = DataStep(labels="shifted"), DataStep(labels="unshifted")
SAYS_SHIFTED = r'second time.*DataStep\(labels="shifted"\)'
SAYS_UNSHIFTED = r'copy its input.*DataStep\(labels="unshifted"\)'
CONTRADICTED = [
    ({"input_ids": T, "labels": T + 1}, SAYS_SHIFTED),
    ({"input_ids": T, "labels": T + 1, "loss_mask": None}, SAYS_SHIFTED),
    ({"input_ids": T, "labels": T, "loss_mask": ONES}, SAYS_UNSHIFTED),
    ({"tokens": T, "labels": T, "loss_mask": ONES}, SAYS_UNSHIFTED),
    ({"tokens": ids(8, 3), "labels": ids(8, 3)}, SAYS_UNSHIFTED),
    ({"input_ids": T, "labels": T, "shift_labels": T}, "'shift_labels' equals the tokens"),
    ({"input_ids": T, "labels": T, "shift_labels": T + 1, "loss_mask": ONES}, "unclear which"),
]


@pytest.mark.parametrize(("raw", "message"), CONTRADICTED[:3])
def test_a_cut_refuses_contradicted_labels_on_every_rank_and_a_plain_move_does_not(raw, message):
    for rank in Topology(pp=3, cp=3).ranks():
        with pytest.raises(BatchError, match=message):
            DataStep()(iter([raw]), rank=rank)
    assert cut(raw, topology=Topology())["labels"] is raw["labels"]


def is_refused(raw):
    try:
        cut(raw)
    except BatchError as error:
        assert "DataStep(labels=" in str(error)  # noqa: PT017
        return True
    return False


def row_of(*values):
    return torch.tensor([values])


@pytest.mark.parametrize(
    ("tokens", "labels", "refused"),
    [
        (T, (T + 1).masked_fill(T > 15, -100), True),  # six distinct ids
        (T, (T + 1).masked_fill(T > 14, -100), False),
        (T % 2, (T + 1) % 2, False),
        (T * 0, T * 0, False),  # fits both
        (T, T.flip(1), False),  # fits neither
        (T, (T + 1).masked_fill(T == 12, 40), False),  # all but one fit
        (T.masked_fill(T % 2 == 0, 3), T.masked_fill(T % 2 == 1, -100), False),  # masked LM
        (row_of(1, 2, 3, 4, 5, 6, 7, 0, 0), row_of(2, 3, 4, 5, 6, 7, 63, -100, -100), True),  # padded, with no mask
        (ids(4000, 2), ids(4000, 2, 1), True),
    ],
)
def test_only_values_that_plainly_fit_the_other_reading_are_refused(tokens, labels, refused):
    assert is_refused({"input_ids": tokens, "labels": labels}) is refused


def test_the_ends_of_documents_and_labels_of_weight_0_are_not_judged():
    positions = torch.arange(12)[None] % 4
    ends_differ = ids(12, start=1).masked_fill(positions == 3, 63)
    assert is_refused({"input_ids": ids(12), "labels": ends_differ, "position_ids": positions})
    weights = (ids(12) > 2).float()
    assert is_refused({"input_ids": ids(12), "labels": ids(12) * weights.long(), "loss_mask": weights})


@given(st.lists(st.integers(0, 9), min_size=2, max_size=40), st.randoms())
def test_labels_that_are_as_their_names_say_are_never_refused(values, draw):
    tokens = torch.tensor([values])
    weights = torch.tensor([[draw.random() < 0.7 for _ in values]])
    assert not is_refused({"input_ids": tokens, "labels": tokens.masked_fill(~weights, -100)})
    assert not is_refused({"input_ids": tokens[:, :-1], "labels": tokens[:, 1:], "loss_mask": weights[:, 1:]})


@pytest.mark.parametrize("name", ["input_ids", "tokens"])
def test_declared_unshifted_labels_are_shifted_with_their_weights_and_other_keys_stay(name):
    weights = torch.tensor([[1, 0, 1, 0.5, 1, 1, 0, 1]])
    raw = {name: T, "labels": T, "loss_mask": weights, "advantages": T, "cu_seqlens": torch.tensor([0, 4, 8])}
    whole = cut(raw, step=UNSHIFTED, topology=Topology())
    assert row(whole["shift_labels"]) == [-100, 12, 13, -100, 15, -100, 17, -100]
    assert all(torch.equal(whole[key], raw[key]) for key in raw)
    assert token_loss(T.float(), whole) == (11 + 0.5 * 12 + 14 + 16, 3.5)
    pieces = [cut(raw, rank, UNSHIFTED) for rank in range(2)]
    assert [row(piece["shift_labels"]) for piece in pieces] == [[-100, -100, 15, -100], [12, 13, -100, 17]]
    assert [token_loss(piece[name].float(), piece) for piece in pieces] == [(14, 1), (11 + 0.5 * 12 + 16, 2.5)]


def test_a_hugging_face_model_is_kept_from_shifting_declared_shifted_labels():
    result = cut({"input_ids": T, "labels": T + 1}, 1, SHIFTED)
    assert (row(result["shift_labels"]), row(result["position_ids"])) == ([13, 14, 15, 16], [2, 3, 4, 5])
    assert "shift_labels" not in cut({"tokens": T, "labels": T, "loss_mask": ONES}, 1, SHIFTED)


def test_a_declaration_reaches_labels_in_a_container_of_their_own():
    _, targets = cut(({"input_ids": T}, {"labels": T}), 1, UNSHIFTED)
    assert row(targets["shift_labels"]) == [13, 14, 15, 16]


@pytest.mark.parametrize("name", ["input_ids", "tokens"])
def test_masked_padding_is_no_target_under_either_name(name):
    batch = cut({name: T, "labels": T, "attention_mask": ((T > 10) & (T < 15)).long()}, 0, UNSHIFTED, Topology())
    assert token_loss(T.float(), batch) == (11 + 12 + 13, 3)


def test_what_cannot_be_declared_is_named():
    with pytest.raises(ValueError, match="labels='next'"):
        DataStep(labels="next")
    with pytest.raises(BatchError, match=r"one for each token, and got 'labels' \[1\]"):
        cut({"input_ids": T, "labels": T[:, 0]}, step=UNSHIFTED)
    assert len({DataStep(), SHIFTED, UNSHIFTED, DataStep().extend(labels="shifted")}) == 3


def by_hand(batches):
    """A step that shares no code with ours, and leaves each stage only what it needs."""
    rank = current_rank()
    batch = {key: None if value is None else split_sequence(value) for key, value in next(batches).items()}
    tokens = "tokens" if "tokens" in batch else "input_ids"
    return batch | ({} if rank.is_first else {tokens: None}) | ({} if rank.is_last else {"labels": None})


def direct(chunk, batch):
    return chunk(batch.get("tokens", batch.get("input_ids")), None, None, labels=batch["labels"])


def edited(chunk, batch):
    labels = batch["labels"]
    return gpt_forward_step(
        chunk, batch | {"labels": None if labels is None else labels.masked_fill(labels < 14, -100)}
    )


def refusals(layout):
    with parallel_run(**layout, cuda=False) as rank:
        chunks, good = tiny_gpt(num_layers=2), {"tokens": T + rank.dp, "labels": T + rank.dp + 1, "loss_mask": ONES}
        model, own = MegatronParallel(chunks), MegatronParallel(chunks, data_step=by_hand)
        for _ in range(4):
            model(iter([good]))
            own(iter([good]))
        for raw, message in CONTRADICTED:
            with pytest.raises(BatchError, match=message):
                model(iter([good, raw if rank.dp == rank.topology.dp - 1 else good]), 2)
        with pytest.raises(BatchError, match=SAYS_UNSHIFTED):
            own(iter([CONTRADICTED[3][0]]))
        with pytest.raises(BatchError, match=SAYS_SHIFTED):
            own(iter([CONTRADICTED[0][0]]))
        model.forward_step = direct
        with pytest.raises(BatchError, match=SAYS_UNSHIFTED):
            model(iter([CONTRADICTED[3][0]]))
        with pytest.raises(BatchError, match="Pass it 'shift_labels'"):
            MegatronParallel(chunks, data_step=UNSHIFTED, forward_step=direct)(iter([good]))
        with pytest.raises(BatchError, match="Pass it 'shift_labels'"):
            MegatronParallel(chunks, forward_step=direct)(iter([{"input_ids": T + rank.dp, "labels": T + rank.dp}]))
        with pytest.raises(BatchError, match="the change would be lost"):
            MegatronParallel(chunks, data_step=UNSHIFTED, forward_step=edited)(
                iter([{"input_ids": T + rank.dp, "labels": T + rank.dp}])
            )
        with pytest.raises(BatchError, match="holds negative numbers"):
            MegatronParallel(chunks)(iter([good | {"attention_mask": -1e4 * (T > 15)}]))
        if rank.topology.cp > 1:
            with pytest.raises(BatchError, match="cut unshifted labels"):
                own(iter([{"input_ids": T + rank.dp, "labels": T + rank.dp}]))
            with pytest.raises(BatchError, match="without boundaries"):
                own(
                    iter(
                        [
                            {
                                "input_ids": T,
                                "position_ids": row_of(0, 1, 0, 1, 2, 3, 4, 5),
                                "loss_mask": ONES,
                                "labels": T + 1,
                            }
                        ]
                    )
                )
        return model(iter([good])).item()


@pytest.mark.parametrize("layout", [{}, {"pp": 2, "dp": 2}, {"pp": 2, "cp": 2}], ids=str)
def test_training_refuses_contradicted_labels_on_every_rank_and_can_go_on(layout):
    assert len(set(on_ranks(Topology(**layout).world_size, refusals, layout))) == 1


def readings(cp):
    weights = torch.tensor([[1, 0, 1, 0.5, 1, 1, 0, 0.25]])
    following = {"tokens": T, "labels": T + 1, "loss_mask": ONES}
    weighted = following | {"loss_mask": weights.roll(-1) * (T < 17)}

    def shifts_itself(batches):
        raw = next(batches)
        return DataStep()(iter([{"tokens": raw["tokens"], "labels": raw["labels"] + 1, "loss_mask": ONES}]))

    def with_new_positions(chunk, batch):
        return gpt_forward_step(chunk, batch | {"position_ids": torch.zeros_like(batch["labels"])})

    def halved(chunk, batch):
        return masked_sum(gpt_forward_step(chunk, batch), batch["loss_mask"] / 2)

    cases = {
        "reference": (following, {}),
        "declared shifted": ({"input_ids": T, "labels": T + 1}, {"data_step": SHIFTED}),
        "a step that shifts": ({"tokens": T, "labels": T}, {"data_step": shifts_itself}),
        "own weights": (following, {"forward_step": halved}),
        "weighted reference": (weighted, {}),
        "declared unshifted": ({"input_ids": T, "labels": T, "loss_mask": weights}, {"data_step": UNSHIFTED}),
        "changed since": (
            {"tokens": T, "labels": T, "loss_mask": weights},
            {"data_step": UNSHIFTED, "forward_step": with_new_positions},
        ),
        "believed": ({"tokens": T, "labels": T, "loss_mask": ONES}, {"data_step": SHIFTED}),
    }
    with parallel_run(cp=cp, cuda=False):
        chunks, results = tiny_gpt(num_layers=1), {}
        for name, (raw, options) in cases.items():
            loss = MegatronParallel(chunks, **options)(iter([raw])).item()
            results[name] = loss, shards(chunks, lambda parameter: parameter.grad)
        if cp == 1:  # with no schedule and no scope, as in stock Lightning
            batch = UNSHIFTED(iter([cases["declared unshifted"][0]]))
            total, count = gpt_forward_step(chunks, batch)
            assert (total / count).item() == pytest.approx(results["weighted reference"][0], abs=1e-5)
            with pytest.raises(BatchError, match=SAYS_SHIFTED):
                gpt_forward_step(chunks, CONTRADICTED[0][0])
        return results


def test_a_declared_reading_gives_the_loss_and_gradients_of_megatrons_batch():
    whole = alone(readings, 1)
    same = dict.fromkeys(["declared shifted", "a step that shifts", "own weights"], "reference")
    same |= dict.fromkeys(["declared unshifted", "changed since"], "weighted reference") | {"believed": "believed"}
    for results in (whole, *on_ranks(CP2.cp, readings, 2)):
        for name, reference in same.items():
            assert results[name][0] == pytest.approx(whole[reference][0], abs=1e-5), name
            assert_same_shards([results[name][1]], whole[reference][1])


def under_lightning():
    good = {"input_ids": T[0], "labels": T[0], "id": 0}
    module = Module(num_layers=2)
    with pytest.raises(BatchError, match=SAYS_SHIFTED):
        fit(DataLoader([good] * 6 + [good | {"labels": T[0] + 1}]), {"pp": 2}, module)
    return len(module.losses)


def test_a_late_batch_is_refused_under_lightning_before_it_is_trained_on():
    assert on_ranks(2, under_lightning) == [6, 6]
