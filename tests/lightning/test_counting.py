"""What a step is under the strategy: ramps, skips, lengths, collectives, and gradients that are not finite."""

import math
import os
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.distributed as dist
from feeds import Grows
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from models import Module, fit, loader, microbatch, samples, tiny_gpt, trainer
from processes import Launch, alone, on_ranks
from torch.utils.data import DataLoader

from nemo_datastep import DataStage, MegatronParallel, MegatronStrategy, StagedLoader, current_rank, default_data_step
from nemo_datastep.megatron import gpt_forward_step, parallel_run


class Scheduled(Module):
    def __init__(self):
        super().__init__(num_layers=2)
        self.started = []

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]

    def on_train_batch_start(self, batch, batch_idx):
        self.started.append((self.global_step, batch_idx))

    @property
    def counters(self):
        """Steps by the LR schedule, and updates by the optimizer's state."""
        optimizer = self.trainer.optimizers[0]
        return round(-math.log2(optimizer.param_groups[0]["lr"] / 1e-3)), int(
            next(iter(optimizer.state.values()))["step"]
        )


class Bar(TQDMProgressBar):
    def on_train_epoch_end(self, run, module):
        vars(module).setdefault("bars", []).append((self.train_progress_bar.n, self.train_progress_bar.total))


def ramped(dp, skipped=(), **options):
    layout = {"dp": dp, "microbatches": lambda step: (2 if step < 3 else 6) // dp, "skip_steps": skipped}
    return fit(loader(14, shuffle=True), layout, Scheduled(), val=loader(1), **{"max_epochs": 2} | options)


def ramp_and_skips(folder):
    bar = {"callbacks": [Bar()], "enable_progress_bar": True}
    whole = ramped(1, **bar)
    assert [len(step) for step in whole.seen] == [2, 2, 2, 6, 2, 6, 6, 2]
    assert (whole.estimate, whole.bars, whole.validations) == (8, [(5, 5), (3, 3)], [5, 8])
    halves = ramped(1, limit_train_batches=0.5)
    assert halves.estimate == halves.global_step == 2 + 1
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    skipping = ramped(1, (0, 2, 4), callbacks=[saving], enable_checkpointing=True)
    assert skipping.steps == {step: ids for step, ids in whole.steps.items() if step not in (0, 2, 4)}
    assert skipping.started == [(1, 1), (3, 3), (5, 0), (6, 1), (7, 2)]
    assert (skipping.estimate, skipping.global_step, skipping.counters, skipping.validations) == (8, 8, (8, 5), [5, 8])
    return skipping.losses


def resumed_with_skips(folder):
    runs = [ramped(2, (0, 2, 4), ckpt_path=folder / f"step={step}.ckpt") for step in (2, 4, 6)]
    assert {(run.estimate, run.global_step, run.counters) for run in runs} == {(8, 8, (8, 5))}
    return [run.losses for run in runs]


def test_a_ramp_and_skipped_steps_keep_all_counters_right_also_after_a_resume_at_another_dp_size(tmp_path):
    losses = alone(ramp_and_skips, tmp_path)
    expected = [pytest.approx(losses[done:], abs=1e-5) for done in (1, 2, 3)]
    assert on_ranks(2, resumed_with_skips, tmp_path) == [expected] * 2


class Unreadable(list):
    def __getitem__(self, index):
        if index == 3:
            raise OSError("a bad sector")
        return super().__getitem__(index)


class OwnLoader(Module):
    def train_dataloader(self):
        return loader(8)


one_rank = Launch(1)


def seen_and_validated(data, layout=None, **options):
    module = fit(data, layout, Module(num_layers=1), val=loader(1), **options)
    return [number for step in module.seen for number in step], module.validations


@one_rank.case
def skips():
    stages = StagedLoader([DataStage("a", 0, loader(9)), DataStage("b", 2, loader(2, 50))])
    return (
        seen_and_validated(DataLoader(Unreadable(samples(6)), num_workers=1), {"skip_steps": [3]}),
        seen_and_validated(iter(loader(4)), {"skip_steps": range(1, 3)}),
        seen_and_validated(stages, {"skip_steps": [1, 2]}),
    )


def test_a_skipped_step_passes_over_any_kind_of_data():
    assert one_rank[skips] == [(([0, 1, 2, 4, 5], [6]), ([0, 3], [4]), ([0, 51], [4]))]


@one_rank.case
def lengths():
    rows = samples(1)
    grows = type("Grows", (L.Callback,), {"on_train_epoch_start": lambda *_: rows.extend(samples(1, len(rows)))})
    lying = [{"__len__": lambda _: 2, "__iter__": lambda _, n=n: map(microbatch, range(n))} for n in (1, 4)]
    return [
        seen_and_validated(loader(9, sampler=Grows()), max_epochs=3),
        seen_and_validated(DataLoader(rows), max_epochs=2, callbacks=[grows()]),
        *(seen_and_validated(type("Sized", (), methods)()) for methods in lying),
    ]


def test_an_epoch_is_as_long_as_its_data():
    growing = [([0, 1, 0, 1, 2, 0, 1, 2, 3], [2, 5, 9]), ([0, 1, 0, 1, 2], [2, 5])]
    assert one_rank[lengths] == [[*growing, ([0], [1]), ([0, 1, 2, 3], [4])]]


@one_rank.case
def fitted_twice():
    module, twice = OwnLoader(num_layers=1), trainer(max_steps=1)
    twice.fit(module)
    twice.strategy.microbatches, twice.fit_loop.epoch_loop.max_steps = 4, 2
    twice.fit(module)
    return [len(step) for step in module.seen]


def test_a_changed_number_of_microbatches_is_used():
    assert one_rank[fitted_twice] == [[1, 4]]


@one_rank.case
def ramp_to_nothing():
    with pytest.raises(ValueError, match="microbatches") as caught:
        seen_and_validated(loader(9), {"microbatches": lambda step: 2 - step})
    return str(caught.value)


def test_a_ramp_that_reaches_zero_is_refused_with_its_step():
    assert "not 0 at step 2" in one_rank[ramp_to_nothing][0]


@pytest.mark.parametrize(
    "options", [{"microbatches": 0}, {"microbatches": lambda _: 1.5}, {"skip_steps": 7}, {"skip_steps": [-1]}]
)
def test_bad_numbers_are_refused_at_once(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        MegatronStrategy(**options)


def collectives_of_a_step():
    calls, counted = [], {}

    class Counting(L.Callback):
        def on_train_batch_end(self, run, *_):
            counted[run.global_step], calls[:] = calls[:], []

    def counting(name):
        original = getattr(dist, name)

        def call(*args, **kwargs):
            if not (isinstance(args[:1] and args[0], torch.Tensor) and args[0].is_floating_point()):
                calls.append(name)
            return original(*args, **kwargs)

        return call

    names = ("all_reduce", "broadcast", "barrier", "all_gather_object", "gather_object", "broadcast_object_list")
    with patch.multiple(dist, **{name: counting(name) for name in names}):
        for data in (loader(16), iter(loader(8, 8 * int(os.environ["RANK"])))):
            fit(data, {"dp": 2}, Module(num_layers=1), callbacks=[Counting()])
            assert [counted[step] for step in range(4, 9)] == [["all_reduce"]] * 5
    return True


def test_one_host_collective_opens_a_step():
    assert all(on_ranks(2, collectives_of_a_step))


class Overflows(Scheduled):
    def __init__(self, *steps):
        super().__init__()
        self.bad_steps = steps if os.environ["RANK"] == "0" else ()

    def training_step(self, batch):
        output = super().training_step(batch)
        if self.global_step in self.bad_steps:
            output.register_hook(lambda gradient: gradient * math.inf)
        return output


class Spoils(Scheduled):
    def on_after_backward(self):
        if self.global_step == 1 and self.global_rank == 1:
            next(self.parameters()).grad.fill_(math.nan)


def not_finite(layout):
    count = 5 * layout.get("dp", 1)
    skipping = fit(loader(count), layout | {"skip_steps": [1, 2]}, Scheduled())
    for clipping in ({}, {"gradient_clip_val": 1e9}, {"gradient_clip_val": 1e9, "gradient_clip_algorithm": "value"}):
        with pytest.warns(UserWarning, match="Step 2: the gradient is not finite"):
            module = fit(loader(count), layout, Overflows(1, 2), **clipping)
        assert (module.losses[3:], module.counters) == (pytest.approx(skipping.losses[1:]), (5, 3))
        assert (len(module.losses), module.trainer.callback_metrics["nonfinite_updates"]) == (5, 2)
    assert fit(loader(count), layout, Spoils()).counters == (5, 4)
    assert fit(loader(count), layout, Overflows(0, 1, 3, 4), precision="bf16-mixed").counters == (5, 1)
    with pytest.raises(RuntimeError, match="3 steps in a row, up to step 3"):
        fit(loader(count), layout, module := Overflows(1, 2, 3))
    module.trainer.save_checkpoint("good.ckpt")
    next(module.parameters()).data.view(-1)[0] = math.nan if module.global_rank else 0
    with pytest.raises(RuntimeError, match=r"is not finite, so good\.ckpt is not saved"):
        module.trainer.save_checkpoint("good.ckpt")
    return all(map(math.isfinite, fit(loader(count), layout, Scheduled(), ckpt_path="good.ckpt").losses))


@pytest.mark.parametrize("layout", [{"dp": 2}, {"pp": 2}], ids=str)
def test_an_update_that_is_not_finite_on_one_rank_is_left_out_on_all(layout):
    assert on_ranks(2, not_finite, layout) == [True, True]


def plain_loop():
    with parallel_run(cuda=False):
        model = MegatronParallel(tiny_gpt(num_layers=1), forward_step=lambda *args: gpt_forward_step(*args) * math.inf)
        with pytest.warns(UserWarning, match="left out"):
            model(iter([microbatch(0)]))
        return {parameter.grad for parameter in model.parameters()}


def test_a_plain_loop_gets_no_gradient_in_place_of_one_that_is_not_finite():
    assert alone(plain_loop) == {None}


def afterwards():
    for number in range(6):
        with parallel_run(**{"cp" if number % 2 else "pp": 2}, cuda=False):
            MegatronParallel(tiny_gpt(num_layers=2))(iter([microbatch(0)]))
    module = fit(loader(1), {"cp": 2}, Module(num_layers=1))
    whole = default_data_step(iter([microbatch(0)]))["tokens"].shape
    module.trainer.save_checkpoint("after.ckpt")
    module.trainer.validate(module, loader(1), verbose=False)
    return whole, current_rank().dp


def test_a_finished_run_leaves_no_layout_behind():
    assert on_ranks(2, afterwards) == [((1, 8), 0), ((1, 8), 1)]


class Plateau(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": self.plateau, "interval": "step", "monitor": "train_loss"}]


def shrinking_epochs():
    def run(count, layout, module=Module, **options):
        return fit(loader(count), layout, module(num_layers=1), val=loader(1), **options)

    def ramp(at):
        return {"microbatches": lambda step: 1 if step < at else 4}

    for layout, options, validations in (
        (ramp(8), {"val_check_interval": 4}, [4, 8, 10, 12]),
        (ramp(2), {"limit_train_batches": 0.25}, [1, 2, 3]),
    ):
        whole = run(8, layout, max_epochs=3, **options)
        run(8, layout, max_steps=(stop := whole.global_step - 1), **options).trainer.save_checkpoint("a.ckpt")
        rest = run(8, layout, max_epochs=3, ckpt_path="a.ckpt", **options)
        assert (whole.validations, rest.validations, rest.seen) == (validations, validations[-1:], whole.seen[stop:])
    run(16, {}, max_steps=4, limit_train_batches=0.5).trainer.save_checkpoint("a.ckpt")
    rest = run(16, {"microbatches": 4}, max_epochs=2, limit_train_batches=0.5, ckpt_path="a.ckpt")
    assert (rest.seen, rest.validations) == ([[4, 5, 6, 7], [0, 1, 2, 3], [4, 5, 6, 7]], [5, 7])

    run(4, {"skip_steps": [0]}, Plateau, max_steps=3).trainer.save_checkpoint("a.ckpt")
    best = {"callbacks": [ModelCheckpoint("best", monitor="train_loss")], "enable_checkpointing": True}
    return run(4, {"skip_steps": [0, 3]}, Plateau, ckpt_path="a.ckpt", **best).plateau.last_epoch


def test_intervals_limits_and_monitors_survive_ramps_skips_and_resumes():
    assert alone(shrinking_epochs) == 2


def past_a_bad_record():
    data = DataLoader(Unreadable(samples(8)), sampler=[0, 1, 3, 2, 4, 5])
    fit(data, {"dp": 2}, Module(num_layers=1), max_steps=1).trainer.save_checkpoint("a.ckpt")
    return fit(data, {"dp": 2, "skip_steps": [1]}, Module(num_layers=1), ckpt_path="a.ckpt").steps


def test_a_resume_onto_a_skipped_step_reads_nothing_of_it():
    assert on_ranks(2, past_a_bad_record) == [{2: [4]}, {2: [5]}]
