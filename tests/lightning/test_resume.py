"""The feed under the strategy: the end of the data, resuming, checks and reading ahead."""

import logging
import os
import random
import signal
import threading
from unittest.mock import patch

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Module, fit, loader, microbatch, sample, samples, trainer
from processes import Launch, alone, on_ranks
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from nemo_datastep import (
    BatchError,
    Checks,
    DataExhausted,
    DataStage,
    ResumeError,
    RoundRobin,
    StagedLoader,
    current_rank,
)

DP2 = {"dp": 2}


class OwnShare(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        rank = current_rank()
        return iter(samples(self.count)[rank.dp :: rank.topology.dp])


def small(**options):
    return Module(num_layers=2, **options)


def uneven(dp):
    layout, results = {"dp": dp, "microbatches": 2 // dp}, []
    sampler = DistributedSampler(range(5), dp, int(os.environ["RANK"]), shuffle=False)
    for make in (lambda: loader(5), lambda: DataLoader(OwnShare(5)), lambda: loader(5, sampler=sampler)):
        module = fit(make(), layout, small(), val=make())
        results.append(
            (module.seen, module.validated[:], module.losses, module.trainer.callback_metrics["val_loss"].item())
        )
    wide = trainer({"dp": dp}).validate(module, loader(5, batch_size=8 // dp), verbose=False)
    assert wide[0]["val_loss"] == pytest.approx(results[0][3])
    return results


def test_uneven_dp_ranks_neither_hang_nor_lose_nor_repeat_a_sample():
    expected = alone(uneven, 1)[0]
    for first, second in zip(*on_ranks(2, uneven, 2), strict=True):
        assert (first[:2], second[:2]) == (([[0], [2], [4]], [0, 2, 4]), ([[1], [3]], [1, 3]))
        assert (second[2], second[3]) == (pytest.approx(expected[2], abs=1e-5), pytest.approx(expected[3], abs=1e-5))


def stages():
    shared = loader(5, shuffle=True)
    rotation = RoundRobin([loader(2, 20, length=12), lambda: loader(5, 30, shuffle=True)])
    return StagedLoader(
        [DataStage("a", 0, shared, repeat=True), DataStage("b", 3, rotation), DataStage("c", 4, shared, repeat=True)]
    )


DATA = {
    "shuffled": (lambda: loader(5, shuffle=True), {"max_epochs": 2}),
    "workers": (lambda: loader(5, shuffle=True, num_workers=1), {"max_steps": 5}),
    "unsized": (lambda: DataLoader(OwnShare(5)), {"max_epochs": 2}),
    "limited": (lambda: loader(20, shuffle=True), {"max_epochs": 3, "limit_train_batches": 2}),
    "stages": (stages, {"max_steps": 7}),
    "stages in epochs": (stages, {"max_epochs": 3, "limit_train_batches": 2}),
}


class Scheduled(Module):
    def configure_optimizers(self):
        self.trainer.estimated_stepping_batches  # noqa: B018 (it builds the loader before Lightning has restored)
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7), "interval": "step"}]


def resume_everywhere(kind, layout):
    make, limits = DATA[kind]

    def run(**options):
        return fit(make(), layout, Scheduled(num_layers=1), val=loader(2), **limits | options)

    every_step = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = run(callbacks=[every_step], enable_checkpointing=True)
    for step in range(1, whole.global_step):
        # One was saved by the step's own hook, the other as a run that max_steps had stopped wound down.
        run(
            max_steps=step,
            callbacks=[ModelCheckpoint("stopped", "{step}", save_on_train_epoch_end=True)],
            enable_checkpointing=True,
        )
        for folder in ("steps", "stopped"):
            rest = run(ckpt_path=f"{folder}/step={step}.ckpt")
            assert rest.steps == {k: v for k, v in whole.steps.items() if k >= step}, (folder, step)
            assert rest.losses == whole.losses[step:], (folder, step)
            assert [v for v in rest.validations if v > step] == [v for v in whole.validations if v > step], (
                folder,
                step,
            )
    return whole.global_step


@pytest.mark.parametrize("kind", DATA)
def test_a_resume_after_any_step_gives_the_unbroken_run(kind):
    assert alone(resume_everywhere, kind, {"microbatches": 2}) >= 5


@pytest.mark.parametrize("kind", ["unsized", "stages"])
def test_a_resume_after_any_step_gives_the_unbroken_run_on_uneven_dp_ranks(kind):
    assert min(on_ranks(2, resume_everywhere, kind, DP2)) >= 5


def resume_cases():
    first = fit(loader(20), {"microbatches": 2}, small(), max_steps=6)
    first.trainer.save_checkpoint("six.ckpt")
    rest = fit(loader(20), {"microbatches": 2}, small(), ckpt_path="six.ckpt")
    assert rest.steps == {6: [12, 13], 7: [14, 15], 8: [16, 17], 9: [18, 19]}
    rest = fit(loader(20), {"microbatches": 3}, small(), ckpt_path="six.ckpt", val=loader(1))
    assert (rest.steps, rest.validations) == ({6: [12, 13, 14], 7: [15, 16, 17], 8: [18, 19]}, [9])
    with pytest.raises(ResumeError, match="had 20 batches"):
        fit(loader(30), {"microbatches": 2}, small(), ckpt_path="six.ckpt")
    assert fit(loader(2, 50), {"resume_data": False}, small(), ckpt_path="six.ckpt").steps == {6: [50], 7: [51]}

    built = []

    def plan():
        return StagedLoader(
            [DataStage("a", 0, loader(50)), DataStage("b", 10, lambda: built.append(1) or loader(2, 50))]
        )

    run, module, feed = trainer(max_steps=5), small(), plan()
    run.fit(module, feed)
    run.save_checkpoint("five.ckpt")
    assert feed.state_dict()["step"] == 5
    run.fit_loop.epoch_loop.max_steps = 10
    run.fit(module, feed)
    assert (module.seen, built) == ([[n] for n in range(10)], [])
    rest = fit(plan(), module=small(), val=loader(1), ckpt_path="five.ckpt", max_steps=99)
    assert (rest.seen, rest.validations) == ([[5], [6], [7], [8], [9], [50], [51]], [12])
    with pytest.raises(ValueError, match="Give the number once"):
        fit(StagedLoader([DataStage("a", 0, loader(2))], microbatches=2))
    return True


def test_a_resumed_run_goes_on_like_the_unbroken_one():
    assert alone(resume_cases)


def at_another_dp(folder):
    for name, make in SHARDED.items():
        with pytest.raises(ResumeError, match=r"saved at dp=1 and this run has dp=2.*shards itself.*resume_data=False"):
            fit(make(), DP2, small(), ckpt_path=folder / name)
    anew = fit(SHARDED["stream"](), DP2 | {"resume_data": False}, small(), ckpt_path=folder / "stream")
    return anew.steps, fit(loader(4), DP2, small(), ckpt_path=folder / "indexed").steps


SHARDED = {
    "stream": lambda: DataLoader(OwnShare(4)),
    "sampler": lambda: loader(
        4, sampler=DistributedSampler(range(4), *map(int, map(os.getenv, ("WORLD_SIZE", "RANK"))))
    ),
}


def save_one_step(folder):
    for name, make in (SHARDED | {"indexed": lambda: loader(4)}).items():
        fit(make(), module=small(), max_steps=1).trainer.save_checkpoint(folder / name)


def test_at_a_new_dp_size_indexed_data_goes_on_and_sharded_data_is_refused_unless_it_begins_anew(tmp_path):
    alone(save_one_step, tmp_path)
    assert on_ranks(2, at_another_dp, tmp_path) == [({1: [0], 2: [2]}, {1: [1], 2: [3]}), ({1: [1], 2: [3]}, {1: [2]})]


def killed_while_saving(folder, target):
    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    class Killer(L.Callback):
        def on_train_batch_end(self, run, *_):
            if run.global_step == 5 and run.is_global_zero:
                patch(target, die).start()
            run.save_checkpoint(folder / "last.ckpt")

    fit(stages(), {"pp": 2, "microbatches": 2}, small(), callbacks=[Killer()], max_steps=8)


def finish(layout, path):
    module = fit(stages(), layout | {"microbatches": 2}, small(), ckpt_path=path, max_steps=8)
    return module.seen, module.losses


@pytest.mark.parametrize(
    ("target", "last_saved"), [("os.fsync", 4), ("nemo_datastep.checkpoints.writing._checkpoint_parts", 5)]
)
def test_a_real_run_killed_during_a_save_resumes(tmp_path, target, last_saved):
    with pytest.raises((ChildProcessError, AssertionError), match=r"died with -9|rank 1 failed"):
        on_ranks(2, killed_while_saving, tmp_path, target)
    seen, losses = alone(finish, {}, None)
    for own in on_ranks(2, finish, {"cp": 2}, tmp_path / "last.ckpt"):
        assert own == (seen[last_saved:], pytest.approx(losses[last_saved:], abs=1e-5))


def failing_at(number, only_rank=None):
    for batch in range(99):
        if batch == number and only_rank in (None, current_rank().dp):
            raise ValueError("disk on fire")
        yield microbatch(2 * batch + current_rank().dp)


two_ranks = Launch(2)


@two_ranks.case
def failing():
    with pytest.raises(ValueError if int(os.environ["RANK"]) else RuntimeError, match="disk on fire"):
        fit(failing_at(6, only_rank=1), DP2, module := small())
    return len(module.losses), len(fit(failing_at(6), DP2, small(), max_steps=6).losses)


def test_a_loaders_error_comes_at_its_own_step_on_every_rank():
    assert two_ranks[failing] == [(6, 6)] * 2


@two_ranks.case
def uneven_stage():
    messages = []
    logging.getLogger("nemo_datastep").addFilter(lambda record: messages.append(record.getMessage()))
    exact = fit(StagedLoader([DataStage("a", 0, loader(5)), DataStage("b", 3, loader(1, 50))]), DP2, small())
    announced = messages[1:]
    with pytest.raises(DataExhausted, match="'a' ran out of data at step 3"):
        fit(StagedLoader([DataStage("a", 0, loader(5)), DataStage("b", 4, loader(2))]), DP2, module := small())
    return (exact.steps, len(module.losses)), announced


def test_a_stage_is_dry_only_when_all_ranks_are():
    found = [steps for steps, _ in two_ranks[uneven_stage]]
    assert found == [({0: [0], 1: [2], 2: [4], 3: [50]}, 3), ({0: [1], 1: [3]}, 3)]


def test_the_first_rank_announces_a_stage_with_what_all_ranks_consumed():
    message = "Data stage 'b' at step 3, until its data ends. Consumed: a: 5 samples, 40 tokens."
    assert [announced for _, announced in two_ranks[uneven_stage]] == [[message], []]


def spoiled(count, at, **values):
    rows = samples(count)
    rows[at] |= values
    return DataLoader(rows)


def checks():
    rank = int(os.environ["RANK"])
    negative = torch.tensor([1, 2, -3, 4, 5, 6, 7, 8])
    constant = DataLoader([sample(0)] * 4)
    own_order = loader(4, sampler=[[0, 1, 2, 3], [3, 2, 1, 0]][rank])
    later = StagedLoader([DataStage("a", 0, loader(20)), DataStage("b", 5, spoiled(9, 3, tokens=negative))])
    cases = [
        (
            spoiled(4, 3, tokens=negative),
            DP2,
            r"Step 1 of 'train': on rank dp=1, 'tokens' holds -3 at \[0, 2\].*token_ids=False",
        ),
        (spoiled(4, 0, labels=torch.full((8,), 64)), DP2, r"'labels' holds 64.*not in 0\.\.63"),
        (spoiled(4, 0, loss_mask=torch.full((8,), torch.nan)), DP2, r"'loss_mask' holds nan.*finite=False"),
        (later, DP2, "Step 6 in stage 'b'.*'tokens' holds -3"),
        (spoiled(20, 19, tokens=negative), DP2 | {"checks": Checks(every_step=True)}, "Step 9"),
        (constant, DP2, r"DP ranks 0 and 1 hold the same \['tokens'.*Checks\(dp_differs=False\)"),
        (own_order, DP2, "another order.*use_distributed_sampler=False"),
        (loader(4, start=rank), {"cp": 2}, "'tokens' differs between rank cp=0 and rank cp=1"),
    ]
    for data, layout, message in cases:
        with pytest.raises(BatchError, match=message):
            fit(data, layout, small())
    assert len(fit(constant, DP2 | {"checks": Checks(dp_differs=False)}, small()).losses) == 2
    fit(spoiled(20, 12, tokens=negative), DP2, small(), max_steps=5).trainer.save_checkpoint("five.ckpt")
    with pytest.raises(BatchError, match="Step 6"):
        fit(spoiled(20, 12, tokens=negative), DP2, small(), ckpt_path="five.ckpt")
    return fit(own_order, DP2, small(), use_distributed_sampler=False).seen


def test_checks_fail_on_every_rank_with_stage_step_and_key():
    assert on_ranks(2, checks) == [[[0], [1], [2], [3]], [[3], [2], [1], [0]]]


def test_ignored_labels_and_additive_masks_pass_the_checks():
    batch = {
        "labels": torch.tensor([[-100, -1, 3]]),
        "loss_mask": torch.tensor([[1, 0, 1]]),
        "attention_mask": torch.tensor(-torch.inf),
    }
    Checks(vocab_size=4).check_values(batch)
    with pytest.raises(BatchError, match="'labels' holds 3"):
        Checks(vocab_size=3).check_values(batch)


def reading_threads():
    def run(layout=None, draws=False, **settings):
        in_background, step_threads = [], set()

        def collate(rows):
            in_background.append(threading.current_thread() is not threading.main_thread())
            return default_collate(rows) | {"noise": random.random() if draws else 0}

        class Watching(Module):
            def on_train_batch_end(self, *args):
                super().on_train_batch_end(*args)
                assert len(in_background) <= self.global_step + 2

        def data_step(batches):
            step_threads.add(threading.current_thread().name)
            return next(batches)[0]

        module = fit(loader(8, collate_fn=collate), layout, Watching(data_step, num_layers=1, **settings))
        assert (step_threads, threading.active_count()) == ({"MainThread"}, threads_before)
        return sum(in_background), module.losses

    fit(loader(1))
    threads_before = threading.active_count()
    ahead, plain = run(), run({"prefetch": False})
    assert ahead[1] == plain[1] == fit(loader(8), module=Module(num_layers=1)).losses
    return ahead[0], plain[0], run(draws=True)[0], run(hidden_dropout=0.1)[0]


def test_the_next_step_is_read_in_a_thread_unless_random_numbers_are_at_stake():
    assert alone(reading_threads) == (5, 0, 0, 0)


def refilling():
    batch = microbatch(0)
    batch["id"].share_memory_()
    for number in range(6):
        for key, value in microbatch(number).items():
            batch[key].copy_(value)
        yield batch


class WithNumpyState(IterableDataset):
    at = np.zeros(1, dtype=np.int64)

    def __iter__(self):
        while self.at[0] < 4:
            self.at = self.at + 1
            yield sample(int(self.at[0]))

    def state_dict(self):
        return {"at": self.at, "scale": np.float32(1)}

    def load_state_dict(self, state):
        self.at = state["at"]


def odd_loaders():
    assert fit(refilling(), {"microbatches": 2}, small()).losses == fit(loader(6), {"microbatches": 2}, small()).losses
    fit(DataLoader(WithNumpyState()), module=small(), max_steps=2).trainer.save_checkpoint("numpy.ckpt")
    assert fit(DataLoader(WithNumpyState()), module=small(), ckpt_path="numpy.ckpt").seen == [[3], [4]]

    def reloading(**options):
        return fit(loader(3), module=Scheduled(num_layers=1), reload_dataloaders_every_n_epochs=1, **options)

    reloading(max_steps=4).trainer.save_checkpoint("reloading.ckpt")
    return reloading(max_epochs=2, ckpt_path="reloading.ckpt").seen


def test_loaders_that_refill_a_buffer_keep_numpy_state_or_are_reloaded():
    assert alone(odd_loaders) == [[1], [2]]
