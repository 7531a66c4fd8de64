"""`MegatronStrategy` under a real Trainer: numbers, counters, hooks, options and checkpoints."""

import csv
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from models import Module, assert_same_shards, fit, loader, samples, shards, trainer
from processes import alone, on_ranks
from torch.utils.data import DistributedSampler, default_collate
from variants import two_groups

from nemo_datastep import (
    BatchError,
    DataExhausted,
    DataStep,
    LayoutError,
    current_rank,
    default_data_step,
    gather_sequence,
    next_batch,
)
from nemo_datastep.lightning.options import data_step_of
from nemo_datastep.megatron import gpt_forward_step, masked_sum


def sgd_with_schedule(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Watched(Module):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 0:
            self.gradients = shards(self.model, lambda parameter: parameter.grad)

    def validation_step(self, batch, batch_idx):
        output = super().validation_step(batch, batch_idx)
        if current_rank().is_last:
            total, count = masked_sum(output, batch["loss_mask"])
            self.log("own_loss", total / count, batch_size=int(count), sync_dist=True)
            self.log("tokens", count, reduce_fx="sum")
        return output


def train_and_evaluate(layout):
    module = Watched(optimizer=sgd_with_schedule)
    logger = CSVLogger("logs")
    run = trainer(
        layout | {"microbatches": 4 // layout.get("dp", 1)}, gradient_clip_val=0.1, logger=logger, log_every_n_steps=1
    )
    run.fit(module, loader(9, shuffle=True), loader(5, 20, batch_size=2))
    assert module.validations == [3]
    metrics = {name: run.callback_metrics[name].item() for name in ("val_loss", "own_loss", "tokens")}
    metrics["bar"] = run.progress_bar_metrics["train_loss"]
    metrics |= run.test(module, loader(5, 20), verbose=False)[0]
    rows = (
        list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
        if run.is_global_zero
        else None
    )
    weights = shards(module.model, lambda parameter: parameter)
    return module.losses, metrics, module.gradients, weights, rows, run.optimizers[0].param_groups[0]["lr"]


@pytest.fixture(scope="module")
def one_process():
    return alone(train_and_evaluate, {})


@pytest.mark.parametrize(
    ("world", "layout"), [(4, {"pp": 2, "cp": 2}), (4, {"tp": 2, "dp": 2}), (2, {"pp": 2, "vp": 2})], ids=str
)
def test_every_layout_trains_like_one_process(world, layout, one_process):
    losses, metrics, gradients, weights, _, _ = one_process
    of_ranks = on_ranks(world, train_and_evaluate, layout)
    for own in of_ranks:
        assert (own[0], own[1]) == (pytest.approx(losses, abs=1e-5), pytest.approx(metrics, abs=1e-5))
    assert_same_shards([own[2] for own in of_ranks], gradients)
    assert_same_shards([own[3] for own in of_ranks], weights)
    logged = [row for row in of_ranks[0][4] if row["train_loss"]]
    assert [float(row["train_loss"]) for row in logged] == pytest.approx(losses, abs=1e-5)
    assert [row["step"] for row in logged] == ["0", "1", "2"]
    assert all(float(row["tokens_per_second"]) > 0 and 0 < float(row["data_wait_share"]) <= 1 for row in logged)


def test_validation_is_the_mean_over_exactly_its_tokens(one_process):
    losses, metrics, *_, learning_rate = one_process
    assert metrics["tokens"] == sum(row["loss_mask"].sum() for row in samples(5, 20))
    assert (metrics["own_loss"], metrics["test_loss"]) == pytest.approx((metrics["val_loss"],) * 2)
    assert (metrics["bar"], learning_rate) == (losses[-1], 0.5 / 8)


def clipped_step(**options):
    def weights(**more):
        module = fit(loader(1), module=Module(optimizer=lambda m: torch.optim.SGD(m.parameters(), **more)), **options)
        return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])

    return weights(lr=1.0) - weights(lr=0.0)


def clipping():
    by_value = clipped_step(gradient_clip_val=0.01, gradient_clip_algorithm="value")
    return clipped_step(gradient_clip_val=0.1).norm().item(), by_value.abs().max().item()


def test_clipping_limits_the_update():
    assert alone(clipping) == pytest.approx((0.1, 0.01), rel=1e-3)


def counters():
    short = fit(loader(5), {"microbatches": 2}, val=loader(1))
    assert (short.seen, short.validations) == ([[0, 1], [2, 3], [4]], [3])
    unsized = fit(iter(loader(4)), {"microbatches": 2}, val=loader(1))
    assert (unsized.seen, unsized.validations) == ([[0, 1], [2, 3]], [2])
    assert fit(loader(20), {"microbatches": 3}, limit_train_batches=2, max_epochs=2).seen == [[0, 1, 2], [3, 4, 5]] * 2
    assert fit(iter(loader(20)), limit_train_batches=4, max_epochs=2).seen == [[number] for number in range(8)]
    halves = fit(
        loader(12),
        {"microbatches": 3},
        val=loader(9),
        val_check_interval=0.5,
        limit_val_batches=1,
        num_sanity_val_steps=2,
    )
    assert (halves.validations, halves.validated) == ([2, 4], [0, 1, 2] * 2)
    assert halves.trainer.estimated_stepping_batches == 4
    assert fit(loader(9), {"microbatches": 2}, fast_dev_run=2).seen == [[0, 1], [2, 3]]
    assert fit(loader(2), max_epochs=2, reload_dataloaders_every_n_epochs=1, barebones=True).seen == [[0], [1]] * 2
    several = trainer({"microbatches": 2}).validate(module := Module(), [loader(3), iter(loader(1, 7))], verbose=False)
    assert (module.validated, list(several[1])) == ([0, 1, 2, 7], ["val_loss/dataloader_idx_1"])
    with pytest.warns(UserWarning, match="nothing is being learned"):
        assert fit(loader(6), {"microbatches": 2, "reuse_example_batch": True}).seen == [[0, 1]] * 3
    return True


def test_counters_and_limits_count_optimizer_steps():
    assert alone(counters)


def noisy_collate(rows):
    noise = [random.randrange(100), np.random.randint(100), torch.randint(100, ()).item()]
    return default_collate(rows) | {"id": torch.tensor(noise)}


def random_batches():
    torch.manual_seed(int(os.environ["RANK"]))
    seen = [
        fit(loader(8, collate_fn=noisy_collate, num_workers=workers), {"cp": 2, "dp": 2}).seen for workers in (0, 1)
    ]
    assert seen[0] == seen[1]
    return seen[0]


def test_random_collates_agree_within_a_cp_group_and_differ_across_dp():
    dp0_cp0, dp0_cp1, dp1_cp0, dp1_cp1 = on_ranks(4, random_batches)
    assert dp0_cp0 == dp0_cp1 != dp1_cp0 == dp1_cp1
    assert len({tuple(step) for step in dp0_cp0 + dp1_cp0}) == 8


def tagged(dataloader_iter):
    return default_data_step(dataloader_iter) | {"id": torch.tensor([42])}


class ByMethod(Module):
    def data_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        return tagged(iter([batch]))


class ByClassAttribute(Module):
    data_step = tagged


class Tagging(DataStep):
    def post_dataloading_process(self, raw, rank):
        return super().post_dataloading_process(raw | {"id": torch.tensor([42])}, rank)


def data_steps():
    modules = [Module(tagged), Module(Tagging()), ByMethod(), ByClassAttribute(), Module(next_batch)]
    return [fit(loader(1), module=module).seen for module in modules]


def test_data_step_may_be_an_argument_a_method_or_a_class_attribute():
    assert alone(data_steps) == [[[42]]] * 4 + [[[0]]]
    assert data_step_of(Module()) is default_data_step


class Predicting(Module):
    gathers = True

    def predict_step(self, batch):
        output = gpt_forward_step(self.model, {**batch, "labels": None})
        return gather_sequence(output) if current_rank().is_last and self.gathers else output


def predictions(layout):
    module = Predicting()
    outputs = trainer(layout | {"microbatches": 2}).predict(module, loader(9, length=7, batch_size=2))
    if layout.get("cp"):
        module.gathers = False
        with pytest.raises(BatchError, match="gather_sequence"):
            trainer(layout).predict(module, loader(2))
    return outputs


@pytest.mark.parametrize("layout", [{"cp": 2, "dp": 2}, {"pp": 2, "dp": 2}], ids=str)
def test_predict_returns_every_batch_in_input_order_on_rank_0(layout):
    expected = alone(predictions, {})
    assert [output.shape[:2] for output in expected] == [(2, 7)] * 4 + [(1, 7)]
    torch.testing.assert_close(on_ranks(4, predictions, layout), [expected, [], [], []], atol=1e-4, rtol=0)


def refusals():
    def module_with(**members):
        return type("Odd", (Module,), members)()

    outside = Module()
    outside.head = torch.nn.Linear(1, 1)
    cases = [
        ("accumulate_grad_batches", {"accumulate_grad_batches": 2}),
        ("overfit_batches", {"overfit_batches": 1}),
        ("sync_batchnorm", {"sync_batchnorm": True}),
        ("precision='64-true'", {"precision": "64-true"}),
        ("precision='16-true'", {"precision": "16-true"}),
        ("AsyncCheckpointIO", {"plugins": [AsyncCheckpointIO()]}),
        ("GradientAccumulationScheduler", {"callbacks": [GradientAccumulationScheduler({0: 2})]}),
        ("automatic_optimization", {"module": module_with(automatic_optimization=False)}),
        ("Odd.backward", {"module": module_with(backward=lambda *_: None)}),
        ("Odd.on_after_batch_transfer", {"module": module_with(on_after_batch_transfer=lambda *_: None)}),
        ("dataloader_iter", {"module": module_with(training_step=lambda self, dataloader_iter: None)}),
        ("must hold one Megatron model", {"module": module_with(configure_model=lambda self: None)}),
        ("'head.weight' outside", {"module": outside}),
        ("params_dtype", {"module": Module(bf16=True)}),
    ]
    for message, options in cases:
        with pytest.raises(ValueError, match=message):
            fit(loader(2), **options)
    with pytest.raises(ValueError, match="RoundRobin"):
        fit({"a": loader(2), "b": loader(2)})
    with pytest.raises(LayoutError, match="DistributedSampler is for rank 0 of 4"):
        fit(loader(8, sampler=DistributedSampler(range(8), 4, 0)))
    for empty in (loader(0), iter([]), loader(1, batch_size=2, drop_last=True)):
        with pytest.raises(DataExhausted, match="gave no batch"):
            fit(empty)
    with pytest.raises(FileNotFoundError, match="no MegatronStrategy checkpoint"):
        fit(loader(2), ckpt_path="missing.ckpt")
    module = fit(loader(1))
    module.model = None
    with pytest.raises(ValueError, match="replaced the trained model"):
        module.trainer.validate(module, loader(1))
    return True


def test_what_cannot_be_honoured_is_refused_by_name():
    assert alone(refusals)


@pytest.mark.parametrize(("layout", "devices"), [({"pp": 2}, 1), ({"pp": 2, "cp": 2}, 6), ({"dp": 2}, 4)])
def test_a_layout_that_does_not_fit_fails_before_any_rank_starts(layout, devices):
    with pytest.raises(LayoutError, match=f"processes, and this run has {devices}"):
        trainer(layout, devices=devices)


def stand_in_lifetime():
    def traces():
        patched = (torch.cuda.current_device, torch.cuda.synchronize, torch.autograd._engine_run_backward)
        return patched, torch._C._len_torch_function_stack(), torch._dynamo.eval_frame._stance.stance

    class Peeking(Module):
        def on_train_start(self):
            assert torch.zeros(1, device="cuda").cuda().is_cpu

    before = traces()
    fit(loader(1), module=Peeking())
    with pytest.raises(DataExhausted):
        fit(loader(0))
    return traces() == before


def test_the_cpu_stand_in_is_undone_after_success_and_failure():
    assert alone(stand_in_lifetime)


def leg(layout, steps, precision, start, end, settings):
    module = Module(optimizer=two_groups, **settings)
    fit(
        loader(20, shuffle=True),
        layout | {"microbatches": 2},
        module,
        max_steps=steps,
        ckpt_path=start,
        precision=precision,
    )
    if end:
        module.trainer.save_checkpoint(end)
    assert {p.dtype for p in module.parameters()} == {torch.float32 if precision == 32 else torch.bfloat16}
    return module.losses


@pytest.mark.parametrize(("precision", "tolerance"), [(32, 1e-5), ("bf16-mixed", 0.05)])
def test_a_checkpoint_loads_at_other_layouts(tmp_path, precision, tolerance):
    path, settings = (
        tmp_path / "same.ckpt",
        {"gated_linear_unit": True, "model": {"share_embeddings_and_output_weights": True}},
    )
    losses = on_ranks(2, leg, {"pp": 2, "vp": 2}, 3, precision, None, path, settings)[0]
    losses += on_ranks(4, leg, {"tp": 2, "cp": 2}, 6, precision, path, path, settings)[0]
    losses += alone(leg, {}, 9, precision, path, None, settings)
    assert losses == pytest.approx(alone(leg, {}, 9, precision, None, None, settings), abs=tolerance)
    assert len(list(path.iterdir())) == 2


def exact_with_dropout(precision):
    settings = {"hidden_dropout": 0.2, "attention_dropout": 0.2}
    parts = leg({}, 4, precision, None, "a.ckpt", settings) + leg({}, 8, precision, "a.ckpt", None, settings)
    return parts, leg({}, 8, precision, None, None, settings), leg({}, 8, precision, None, None, {})


@pytest.mark.parametrize("precision", [32, "bf16-true"])
def test_a_resume_at_the_same_layout_is_bit_exact(precision):
    resumed, unbroken, without_dropout = alone(exact_with_dropout, precision)
    assert resumed == unbroken != without_dropout


def best_weights():
    callback = ModelCheckpoint("best", monitor="val_loss", save_weights_only=True, save_last=True)
    fit(loader(4), {"pp": 2}, val=loader(2), max_epochs=3, callbacks=[callback], enable_checkpointing=True)
    again = trainer({"cp": 2}).validate(Module(), loader(2), ckpt_path=callback.best_model_path, verbose=False)
    return again[0]["val_loss"], callback.best_model_score.item(), sorted(path.name for path in Path("best").iterdir())


def test_model_checkpoint_keeps_the_best_weights():
    for loaded, best, files in on_ranks(2, best_weights):
        assert (loaded, files) == (pytest.approx(best), ["epoch=2-step=12.ckpt", "last.ckpt"])
