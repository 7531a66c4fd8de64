"""Errors, signals and damaged files in the middle of a run."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from models import Module, fit, loader
from processes import ROOT, on_ranks, python

from nemo_datastep import ResumeError

PP2 = {"pp": 2}


class Saves(L.Callback):
    def on_exception(self, run, *_):
        run.save_checkpoint("error.ckpt")


class Fails(Module):
    def __init__(self, hook):
        super().__init__(num_layers=2)
        original = getattr(self, hook)

        def failing(*args):
            if self.global_step == 2:
                raise ValueError("on all ranks")
            return original(*args)

        setattr(self, hook, failing)


class Signals(Module):
    def __init__(self, number, rank, step):
        super().__init__(num_layers=2)
        self.number, self.when = number, (rank, step)

    def training_step(self, batch):
        if (self.global_rank, self.global_step) == self.when:
            os.kill(os.getpid(), self.number)
        return super().training_step(batch)


def interrupted():
    whole = fit(loader(5), PP2, Module(num_layers=2)).losses

    def goes_on_from(step, path="error.ckpt"):
        assert fit(loader(5), PP2, Module(num_layers=2), ckpt_path=path).losses == whole[step:]

    for hook in ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"):
        with pytest.raises(ValueError, match="on all ranks"):
            fit(loader(5), PP2, Fails(hook), callbacks=[Saves()])
        goes_on_from(2)
    for rank, step in ((0, 1), (1, 2), (1, 4)):
        with pytest.raises(SIGTERMException):
            fit(loader(5), PP2, module := Signals(signal.SIGTERM, rank, step), callbacks=[Saves()])
        assert module.losses == whole[: step + 1]
        goes_on_from(step + 1)

    slurm = dict.fromkeys(("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"), "2")
    slurm |= {"SLURM_JOB_ID": "7", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "job"}
    os.environ |= slurm | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), os.environ["RANK"])
    with patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol:
        fit(loader(5), PP2, Signals(signal.SIGUSR1, 1, 2), plugins=[SLURMEnvironment()])
    goes_on_from(3, None)
    return [call.args[0] for call in scontrol.call_args_list]


def test_errors_and_signals_leave_a_checkpoint_of_the_last_update():
    assert on_ranks(2, interrupted) == [[["scontrol", "requeue", "7"]], []]


SCRIPT = """
import sys
sys.path.insert(0, {tests!r})
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Module, fit, loader
from nemo_datastep.lightning import saving

class Fails(Module):
    def training_step(self, batch):
        if (self.global_rank, self.global_step) == ({rank}, 3):
            raise ValueError("on one rank")
        return super().training_step(batch)

saving.SECONDS_TO_MEET_AFTER_AN_ERROR = 1
saving = ModelCheckpoint("saved", every_n_train_steps=2, save_on_exception=True, save_last=True)
fit(loader(9), {{"pp": 2}}, Fails(num_layers=2), callbacks=[saving], enable_checkpointing=True)
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_saving_on_an_error_of_one_rank_ends_with_that_error_and_keeps_the_last_checkpoint(tmp_path, rank):
    (tmp_path / "train.py").write_text(SCRIPT.format(tests=str(ROOT / "tests"), rank=rank))
    run = python("train.py", cwd=tmp_path, timeout=120)
    assert run.returncode != 0
    assert "ValueError: on one rank" in run.stderr
    assert sorted(os.listdir(tmp_path / "saved")) == ["epoch=0-step=2.ckpt", "last.ckpt"]


def damaged():
    module = fit(loader(2), PP2, Module(num_layers=2), max_steps=1)
    for pattern in ("*/__1_0.distcp", "*/.metadata", "trainer.pt"):
        module.trainer.save_checkpoint("one.ckpt")
        (file,) = Path("one.ckpt").glob(pattern)
        if module.global_rank == 0:
            content = file.read_bytes()
            file.write_bytes(content[: len(content) // 3] + bytes(len(content) // 9) + content[len(content) * 4 // 9 :])
        module.trainer.strategy.barrier()
        with pytest.raises(ResumeError, match=f"{file} is missing or is not as it was saved"):
            fit(loader(2), PP2, Module(num_layers=2), ckpt_path="one.ckpt")
    return True


def test_zeroed_bytes_in_a_checkpoint_are_refused_by_the_files_name():
    assert all(on_ranks(2, damaged))


WAITS_FOR_A_RANK = """
import sys, time
sys.path.insert(0, {tests!r})
from datetime import timedelta
from tuning import Tuning, tune


class Stuck(Tuning):
    def on_train_batch_end(self, *_):
        time.sleep(100 * self.global_rank)


tune(Stuck({kind!r}), layout={{"dp": 2, "timeout": timedelta(seconds=20)}})
"""


@pytest.mark.parametrize("kind", ["megatron", "fsdp2"])
def test_a_timeout_of_20_seconds_says_so(tmp_path, kind):
    (tmp_path / "train.py").write_text(WAITS_FOR_A_RANK.format(tests=str(ROOT / "tests"), kind=kind))
    run = python("train.py", cwd=tmp_path, timeout=90)
    assert run.returncode != 0
    assert "Timed out waiting 20000ms" in run.stderr
