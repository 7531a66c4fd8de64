"""SIGTERM and Ctrl-C under both strategies: to one rank, and to a real job with its loader workers."""

import logging
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from processes import ROOT, Together, _free_port, _kill_tree, alone
from torch.utils.data import DataLoader
from tuning import DP2, KINDS, Tuning, assert_goes_on, chats, on_the_first_rank, packed, trainer_for, tune, unbroken

from nemo_datastep.feed.shielding import shielding_workers

two_ranks = Together(2)


class Sends(L.Callback):
    def __init__(self, step, number=signal.SIGTERM, rank=1):
        self.when, self.number = (step, rank), number

    def on_after_backward(self, trainer, _):
        if (trainer.global_step + 1, trainer.global_rank) == self.when:
            signal.raise_signal(self.number)


@contextmanager
def log_lines():
    lines, log = [], logging.getLogger("nemo_datastep")

    def note(record):
        lines.append(record.getMessage())
        return True

    log.addFilter(note)
    yield lines
    log.removeFilter(note)


@two_ranks.test(*[(kind, number) for kind in KINDS for number in ("SIGTERM", "SIGINT")])
def test_all_ranks_finish_the_step_save_say_how_to_resume_and_exit_with_an_error(case):
    kind, name = case
    module = Tuning(kind)
    with log_lines() as lines, pytest.raises(SystemExit) as stopped:
        tune(module, layout=DP2, callbacks=[Sends(2, getattr(signal, name))], enable_checkpointing=True)
    assert (stopped.type, stopped.value.code) == ((SIGTERMException, 143) if name == "SIGTERM" else (SystemExit, 1))
    assert module.losses == pytest.approx(unbroken(kind).expected[:2], abs=1e-5)
    path = os.path.abspath("checkpoints/last.ckpt")
    way_on = f"Stopped by {name} after step 2. To go on: trainer.fit(..., ckpt_path='{path}')"
    assert lines == [way_on] * (module.global_rank == 0)
    assert_goes_on(kind, path, 2)


@two_ranks.test()
def test_without_checkpointing_nothing_is_saved_and_the_exit_is_still_an_error():
    with pytest.raises(SIGTERMException, match="143"):
        tune("fsdp2", layout=DP2, callbacks=[Sends(6)])
    assert not list(Path().rglob("*.ckpt"))


@two_ranks.test("weights only", "last", "link", "plain")
def test_a_run_that_is_stopped_twice_keeps_one_last_checkpoint_of_its_own_and_changes_no_other(option):
    def saving():
        options = {
            "weights only": {"save_weights_only": True},
            "last": {"save_last": True},
            "link": {"save_last": "link"},
        }
        return ModelCheckpoint("run", "{step}", every_n_train_steps=3, **options.get(option, {}))

    tune("fsdp2", layout=DP2, max_steps=1).trainer.save_checkpoint("run/last.ckpt")  # another run's
    for step, path in ((2, None), (4, "run/last-v1.ckpt")):
        with pytest.raises(SIGTERMException):
            tune("fsdp2", layout=DP2, ckpt_path=path, callbacks=[Sends(step), saving()])
    assert sorted(os.listdir("run")) == ["last-v1.ckpt", "last.ckpt", "step=3.ckpt"]
    for name, step in (("last", 1), ("last-v1", 4), *[("step=3", 3)] * (option != "weights only")):
        assert_goes_on("fsdp2", f"run/{name}.ckpt", step)


@two_ranks.test(*KINDS)
def test_last_is_the_newest_checkpoint_when_the_run_has_gone_past_that_of_a_signal(kind):
    def run(*callbacks, **options):
        saving = [ModelCheckpoint("run", save_top_k=0), ModelCheckpoint("more", "{step}/all", every_n_train_steps=4)]
        return tune(kind, layout=DP2, ckpt_path="last", callbacks=[*saving, *callbacks], **options).losses

    with pytest.raises(SIGTERMException):
        run(Sends(1))
    assert len(run(max_steps=5)) == 4
    assert run() == pytest.approx(unbroken(kind).expected[4:], abs=1e-5)


class OnPlateaus(Tuning):
    """No validation is ever good enough, so each but the first halves the learning rate."""

    def __init__(self, kind, **schedule):
        super().__init__(kind)
        self.schedule, self.validations = {"monitor": "val_loss"} | schedule, []

    def on_train_batch_start(self, *_):
        self.log("mean", 10.0 - self.global_step, on_step=False, on_epoch=True, batch_size=1)

    def on_train_epoch_end(self):
        self.log("score", 1000.0**-self.current_epoch)

    def on_validation_end(self):
        self.validations.append(self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03, eps=1e-4)
        threshold = 0.01 if self.schedule["monitor"] == "mean" else 0.99
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, threshold)
        return [optimizer], [{"scheduler": self.plateau} | self.schedule]


class SavesAroundValidation(L.Callback):
    HOOKS = ("on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end")

    def __init__(self):
        self.validations_before = {}
        for hook in self.HOOKS:
            setattr(self, hook, lambda trainer, module, *_, hook=hook: self.save(trainer, module, hook))

    def save(self, trainer, module, hook):
        if trainer.global_step in (5, 6):
            trainer.save_checkpoint(path := f"{hook}-{trainer.global_step}.ckpt")
            self.validations_before[path] = len(module.validations) + (hook == "on_validation_end")


SCHEDULES = {
    "by epoch": ({}, {}),
    "by step": ({"interval": "step", "frequency": 2}, {"val_check_interval": 2}),
    "by a value of the epoch's end": ({"monitor": "score"}, {}),
    "by a mean of training": ({"monitor": "mean"}, {}),
}


@two_ranks.test(*[(kind, name) for kind in KINDS for name in SCHEDULES])
def test_a_resume_makes_up_the_validation_and_the_plateau_step_that_came_after_its_checkpoint(case):
    kind, (schedule, options) = case[0], SCHEDULES[case[1]]

    def run(**more):
        return tune(OnPlateaus(kind, **schedule), layout=DP2, val=packed(chats(4)), max_steps=9, **options, **more)

    whole = run(callbacks=[saves := SavesAroundValidation()])
    assert len(saves.validations_before) == 5
    for path, before in saves.validations_before.items():
        resumed = run(ckpt_path=path)
        assert resumed.losses == whole.losses[int(path[-6]) :], path
        assert resumed.validations == whole.validations[before:], path
        assert resumed.plateau.state_dict() == whole.plateau.state_dict(), path


@two_ranks.test()
def test_a_validation_that_is_made_up_counts_for_the_best_checkpoint():
    def run(steps, **options):
        saving = [
            ModelCheckpoint("steps", "{step}", every_n_train_steps=3),
            ModelCheckpoint("best", monitor="val_loss"),
        ]
        tune("fsdp2", layout=DP2, val=packed(chats(4)), max_steps=steps, callbacks=saving, **options)

    run(3)
    on_the_first_rank(lambda: shutil.rmtree("best"))
    run(3, ckpt_path="steps/step=3.ckpt")  # No step is left.
    assert os.listdir("best") == ["epoch=0-step=3.ckpt"]


@two_ranks.test("train_loss", "mean", "score")
def test_early_stopping_sees_the_end_of_the_epoch_that_came_after_the_checkpoint(monitor):
    def last_step(**options):
        by_step = ModelCheckpoint("steps", "{step}", every_n_train_steps=3, save_top_k=-1)
        callbacks = [by_step, EarlyStopping(monitor, min_delta=99, patience=2)]
        module = OnPlateaus("fsdp2", monitor="mean")
        return tune(module, layout=DP2, max_steps=15, callbacks=callbacks, **options).global_step

    assert [last_step(), last_step(ckpt_path="steps/step=3.ckpt"), last_step(ckpt_path="steps/step=6.ckpt")] == [9] * 3


@two_ranks.test(*KINDS)
def test_no_validation_and_no_step_of_a_plateau_schedule_is_lost_to_a_signal_or_a_resume(kind):
    def run(module, **options):
        return tune(module, layout=DP2, val=packed(chats(4)), max_steps=11, **options)

    whole = run(OnPlateaus(kind), callbacks=[ModelCheckpoint("epochs", "{step}", save_top_k=-1)])
    assert run(OnPlateaus(kind), ckpt_path="epochs/step=6.ckpt").losses == whole.losses[6:]
    for step in (4, 6):
        first = OnPlateaus(kind)
        with pytest.raises(SIGTERMException):
            run(first, callbacks=[Sends(step), ModelCheckpoint(f"at-{step}", save_top_k=0)])
        second = run(OnPlateaus(kind), ckpt_path=f"at-{step}/last.ckpt")
        assert (first.losses + second.losses, first.validations + second.validations) == (whole.losses, [3, 6, 9])
        assert os.listdir(f"at-{step}") == ["last.ckpt"]


class SignalledInTheLastBatch(Tuning):
    def test_step(self, batch):
        if self.global_rank:
            signal.raise_signal(signal.SIGTERM)
        return super().test_step(batch)


@two_ranks.test(*KINDS)
def test_a_signal_in_the_last_step_of_an_evaluation_is_not_dropped(kind):
    with pytest.raises(SIGTERMException):
        trainer_for(kind, DP2).test(SignalledInTheLastBatch(kind), packed(chats(4)))


class OwnLoader(DataLoader):
    """The feed cannot build such a loader again, and so cannot give its workers a `worker_init_fn`."""

    def __iter__(self):
        return super().__iter__()


SCRIPT = """
import sys, time
sys.path[:0] = {paths!r}
from pathlib import Path
from test_signals import OwnLoader
from tuning import DP2, Tuning, chats, packed, tune
from nemo_datastep import Checks
import torch


class Slow(Tuning):
    def on_before_optimizer_step(self, _):
        if self.global_step == 1:
            Path(f"ready-{{self.global_rank}}").touch()
            deadline = time.monotonic() + 100
            while not Path("signalled").exists() and time.monotonic() < deadline:
                time.sleep(0.05)


if __name__ == "__main__":
    rows = [{{key: torch.tensor(ids) for key, ids in one.items()}} for one in chats(40)]
    data = OwnLoader(rows, num_workers=1) if {own_loader} else packed(num_workers=1)
    tune(Slow({kind!r}), data, DP2 | {{"checks": Checks(dp_differs=False)}}, enable_checkpointing=True)
"""


@contextmanager
def job_inside_its_second_step(folder, kind, own_loader=False):
    paths = [str(ROOT / "tests"), str(ROOT / "tests/lightning")]
    (folder / "train.py").write_text(SCRIPT.format(paths=paths, kind=kind, own_loader=own_loader))
    with (folder / "errors").open("w") as errors:
        job = subprocess.Popen(
            [sys.executable, "train.py"],
            cwd=folder,
            env=os.environ | {"MASTER_PORT": str(_free_port())},
            stderr=errors,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's `&` would have it ignored.
        )
    processes = []
    try:
        wait_until(lambda: len(list(folder.glob("ready-*"))) == 2 or job.poll() is not None, 150)
        assert job.poll() is None, (folder / "errors").read_text()
        processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        assert len(processes) >= 4
        yield job, processes
        wait_until(lambda: not any(map(is_alive, processes)), 30)
    finally:
        for process in processes or [job]:
            _kill_tree(process.pid)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("kind", "number", "own_loader"), [("megatron", "SIGINT", False), ("fsdp2", "SIGTERM", True)])
def test_a_job_whose_every_process_is_signalled_saves_and_ends(tmp_path, kind, number, own_loader):
    with job_inside_its_second_step(tmp_path, kind, own_loader) as (job, processes):
        for process in reversed(processes):  # The workers come first, as under SLURM.
            process.send_signal(getattr(signal, number))
        time.sleep(0.5)
        assert all(map(is_alive, processes))
        (tmp_path / "signalled").touch()
        assert job.wait(60) != 0
    errors = (tmp_path / "errors").read_text()
    assert "Traceback" not in errors
    (path,) = re.findall(rf"Stopped by {number} after step 2\. To go on: .*ckpt_path='(.*)'", errors)
    assert Path(path, "trainer.pt").is_file()


def signal_a_starting_worker():
    with shielding_workers():
        batches = iter(DataLoader(range(2), num_workers=1, multiprocessing_context="spawn"))
    (worker,) = multiprocessing.active_children()
    for number in (signal.SIGTERM, signal.SIGINT):
        os.kill(worker.pid, number)
    return [int(batch) for batch in batches]


def test_a_spawned_worker_is_shielded_before_its_imports():
    assert alone(signal_a_starting_worker) == [0, 1]


def test_a_second_ctrl_c_ends_the_job_at_once(tmp_path):
    with job_inside_its_second_step(tmp_path, "fsdp2") as (job, _):
        os.killpg(job.pid, signal.SIGINT)
        wait_until(lambda: "Another Ctrl-C" in (tmp_path / "errors").read_text(), 30)
        time.sleep(0.5)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(30) == -signal.SIGINT
    assert not list(tmp_path.rglob("*.ckpt"))
