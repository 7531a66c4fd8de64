"""Packed training against the same samples one by one."""

import itertools

import dialects
import lightning as L
import pytest
import torch
from models import Module, assert_same_shards, fit, shards, tiny_gpt, trainer
from processes import Launch, alone, on_ranks
from runs import QUIET
from torch.utils.data import DataLoader

from nemo_datastep import (
    BatchError,
    DataStage,
    MegatronParallel,
    PackedLoader,
    StagedLoader,
    Topology,
    current_rank,
    gather_sequence,
)
from nemo_datastep.megatron import gpt_forward_step, parallel_run

DOCUMENTS = dialects.documents(0, count=16, longest=20)
SAMPLES = [
    {"input_ids": ids, "labels": ids.masked_fill(weights == 0, -100), "id": number}
    for number, (ids, weights) in enumerate(DOCUMENTS)
]


def packed(samples=SAMPLES, **options):
    return PackedLoader(samples, **{"max_tokens": 24, "samples_per_step": 7, "shuffle": False, "overhead": 2} | options)


class Watched(Module):
    def __init__(self):
        super().__init__(optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.1))
        self.gradients = []

    def on_before_optimizer_step(self, _):
        self.gradients.append(shards(self.model, lambda parameter: parameter.grad))

    def predict_step(self, batch):
        output = gpt_forward_step(self.model, {**batch, "labels": None})
        return {"logits": gather_sequence(output), "id": batch["id"]} if current_rank().is_last else output


def trained(layout, is_packed=True):
    """The last of its three steps has two samples."""
    if is_packed:
        train, other = packed(), packed(shuffle=True, samples_per_step=5)
    else:
        train, other, layout = DataLoader(SAMPLES), DataLoader(SAMPLES), {"microbatches": 7}
    module = fit(train, layout, Watched(), val=other)
    metrics = {name: value.item() for name, value in module.trainer.callback_metrics.items()}
    return module.losses, module.gradients, metrics, trainer(layout).predict(module, other)


@pytest.fixture(scope="module")
def one_by_one():
    return alone(trained, {}, False)


@pytest.mark.parametrize("layout", [{}, {"pp": 2, "cp": 2}, {"dp": 3}, {"pp": 2, "vp": 2}], ids=str)
def test_losses_gradients_and_predictions_are_those_of_the_samples_one_by_one(layout, one_by_one):
    losses, gradients, metrics, predictions = one_by_one
    of_ranks = on_ranks(Topology(**layout).world_size, trained, layout)
    for own in of_ranks:
        assert [*own[0], own[2]["val_loss"]] == pytest.approx([*losses, metrics["val_loss"]], abs=1e-5)
        assert (own[2]["real_token_share"] < 1) == ("cp" in layout)
        assert own[2]["predicted_imbalance"] >= 1
    for step, expected in enumerate(gradients):
        assert_same_shards([own[1][step] for own in of_ranks], expected, atol=1e-5)
    expected = [{key: value[0] for key, value in one.items()} for one in predictions]
    torch.testing.assert_close(of_ranks[0][3], expected, atol=1e-4, rtol=0)


def ramped(layout, **options):
    data = packed(shuffle=True, samples_per_step=lambda step: 3 if step < 2 else 8)
    return fit(data, layout | {"skip_steps": [4]}, Module(num_layers=2), **{"max_epochs": 2} | options)


def stops(path):
    ramped({"dp": 2}, max_steps=3).trainer.save_checkpoint(path)
    whole = ramped({"dp": 2})
    assert whole.trainer.estimated_stepping_batches == whole.global_step == 6
    return whole.losses[3:], ramped({"cp": 2}, ckpt_path=path).losses


def test_a_ramp_resumes_at_another_layout(tmp_path):
    for expected, found in on_ranks(2, stops, tmp_path / "three.ckpt"):
        assert found == pytest.approx(expected, abs=1e-5)


class Stock(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.ones(())), {}

    def training_step(self, batch):
        self.steps.setdefault(self.global_step, []).extend(batch["id"].tolist())
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def under_stock_lightning():
    def run(data, path=None, **options):
        stock = L.Trainer(devices=2, max_epochs=1, **QUIET, **options)
        stock.fit(module := Stock(), data, ckpt_path=path)
        stock.save_checkpoint("stock.ckpt")
        return list(module.steps.values())

    with pytest.raises(ValueError, match="microbatches=3 and the Trainer accumulates 4"):
        run(packed(microbatches=3), accumulate_grad_batches=4)
    return run(packed(), accumulate_grad_batches=4), run(packed(max_tokens=96, microbatches=1))


def test_stock_lightning_gets_a_steps_samples_in_one_update():
    for first, second in zip(*on_ranks(2, under_stock_lightning), strict=True):
        steps = [sorted(a + b) for a, b in zip(first, second, strict=True)]
        assert steps == [list(range(7)), list(range(7, 14)), [14, 15]]


class Validating(Stock):
    def __init__(self, estimates):
        super().__init__()
        self.estimates, self.validated = estimates, []

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += batch["id"].tolist()

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def stock_epochs():
    def run(path=None, estimates=False, **limits):
        stock, data = L.Trainer(**QUIET, **limits), packed(max_tokens=200, microbatches=1, shuffle=True)
        stock.fit(module := Validating(estimates), data, packed(), ckpt_path=path)
        stock.save_checkpoint(f"{stock.global_step}.ckpt")
        return module

    whole, _ = run(max_epochs=2), run(max_epochs=1)
    assert sorted(whole.validated) == sorted([*range(16)] * 2)
    return list(whole.steps.values())[3:], [list(run("3.ckpt", e, max_epochs=2).steps.values()) for e in (False, True)]


def test_stock_lightning_validates_on_everything_and_resumes_at_an_epochs_end():
    expected, resumed = alone(stock_epochs)
    assert resumed == [expected] * 2


def plain_loop(dp):
    with parallel_run(cuda=False):
        model = MegatronParallel(tiny_gpt(num_layers=1))
        if dp == 1:
            batches = iter(DataLoader(SAMPLES))
            return [model(batches, 5).item() for _ in range(4)]
        return [model(iter(rows), len(rows)).item() for rows in packed(samples_per_step=5).steps()]


def test_a_plain_loop_takes_the_rows_of_each_step():
    assert on_ranks(2, plain_loop, 2) == [pytest.approx(alone(plain_loop, 1), abs=1e-5)] * 2


one_rank = Launch(1)


@one_rank.case
def numbers_of_microbatches():
    with pytest.raises(ValueError, match="plans each step's number itself"):
        fit(packed(), {"microbatches": 2})
    return sorted(itertools.chain(*fit(packed(microbatches=8), {"microbatches": 8}, Module(num_layers=1)).seen))


def test_the_strategy_takes_only_the_loaders_own_number_of_microbatches():
    assert one_rank[numbers_of_microbatches] == [list(range(16))]


@one_rank.case
def packed_stage():
    stages = StagedLoader([DataStage("a", 0, DataLoader(SAMPLES)), DataStage("b", 1, packed)])
    return [len(ids) for ids in fit(stages, {"microbatches": 2}, Module(num_layers=1)).seen]


def test_a_packed_stage_may_follow_a_plain_one():
    assert one_rank[packed_stage] == [[2, 7, 7, 2]]


@one_rank.case
def split_predictions():
    split = trainer().predict(Watched(), packed(max_tokens=6, too_long="split"))
    return [(int(one["id"]), len(one["logits"])) for one in split]


def test_predict_joins_the_parts_of_a_split_sample():
    assert one_rank[split_predictions] == [[(sample["id"], len(sample["labels"])) for sample in SAMPLES]]


@one_rank.case
def one_number_for_a_row():
    module = Watched()
    module.predict_step = lambda batch: torch.ones(())
    with pytest.raises(BatchError) as caught:
        trainer().predict(module, packed())
    return str(caught.value)


def test_a_prediction_that_cannot_be_divided_among_the_samples_is_refused():
    assert "a value for each token" in one_rank[one_number_for_a_row][0]
