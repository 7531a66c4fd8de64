"""SIGTERM, Ctrl-C and SLURM's requeue: note them when they come, and act between steps, on all ranks."""

from __future__ import annotations

import itertools
import logging
import os
import re
import signal
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from nemo_datastep.feed.shielding import shielding_workers
from nemo_datastep.feed.world import on_every_rank
from nemo_datastep.lightning.internals import handlers

log = logging.getLogger("nemo_datastep")

_EXIT_CODE_OF_SIGTERM = 128 + signal.SIGTERM  # as a shell reports it
# Some launchers pass a signal on to the process and to its group. Those two are one Ctrl-C.
_SECONDS_OF_ONE_CTRL_C = 0.05


class Signals:
    """`requeue` and `stop` are the numbers of the signals that this rank has got, or 0.

    Lightning's own handlers act at once, on one rank and in the middle of a step. These only take note.
    """

    def __init__(self, trainer: pl.Trainer, until_the_end: ExitStack) -> None:
        self._trainer, self._until_the_end = trainer, until_the_end
        self.requeue = self.stop = 0
        self._first_step = self._agreed_stop = 0
        self._has_saved = False
        self._path: str | None = None
        handlers.take_over_signals(trainer, self._note_requeue, self._note_stop, self._begin_listening)

    def note_agreement(self, requeue: int, stop: int) -> None:
        """Call on all ranks between steps, with the numbers that they have agreed on."""
        if requeue:
            handlers.save_and_requeue(self._trainer, requeue)
            self.requeue = 0  # Not sooner, since its copies may reach the other ranks a little later.
        self._agreed_stop = stop

    def save_if_agreed(self) -> None:
        """For a stop that waits for a validation, which may take longer than the job has."""
        if self._agreed_stop and not self._has_saved:
            way_on, self._has_saved = self._save(), True
            if self._trainer.is_global_zero:
                log.warning("The run stops after this validation. %s", way_on)

    def stop_if_agreed(self) -> None:
        if not (stop := self._agreed_stop):
            return
        self._save_and_say_how_to_resume(signal.Signals(stop))
        if stop == signal.SIGINT:
            raise on_every_rank(KeyboardInterrupt())  # Lightning exits with 1.
        handlers.note_sigterm(self._trainer)
        raise on_every_rank(SIGTERMException(_EXIT_CODE_OF_SIGTERM))

    def _begin_listening(self) -> None:
        """Lightning has just set its handlers, and it puts all earlier ones back as the run ends."""
        self._first_step = self._trainer.global_step
        self._until_the_end.enter_context(shielding_workers())
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._note_ctrl_c)

    def _note_requeue(self, number: int, _: object) -> None:
        self.requeue = number

    def _note_stop(self, number: int, _: object) -> None:
        self.stop = max(self.stop, number)

    def _note_ctrl_c(self, number: int, frame: object) -> None:
        self._note_stop(number, frame)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        time.sleep(_SECONDS_OF_ONE_CTRL_C)
        # The system ends the process at the next one. A handler in Python would wait for a collective to return.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._trainer.is_global_zero:
            # Not through a logger or print(), whose buffer this handler may have interrupted.
            os.write(2, b"\nStopping after this step. Another Ctrl-C ends the run at once, without saving.\n")

    def _save_and_say_how_to_resume(self, stop: signal.Signals) -> None:
        trainer = self._trainer
        way_on = self._save() if trainer.state.fn == TrainerFn.FITTING else ""
        for logger in trainer.loggers:
            logger.save()
        if trainer.is_global_zero:
            log.warning("Stopped by %s after step %d. %s", stop.name, trainer.global_step, way_on)
        # Lightning kills all ranks as soon as one has exited with an error.
        trainer.strategy.barrier()

    def _save(self) -> str:
        """Returns the way on, in words."""
        trainer = self._trainer
        callbacks = [one for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)]
        if not callbacks:
            return "Checkpointing is off, so nothing is saved."
        if trainer.global_step == self._first_step:
            return "Nothing was trained, so start it again as before."
        callback = next((one for one in callbacks if one.save_last), callbacks[0])
        own_path = callback.last_model_path or self._path or _path_of_last(callback, trainer.ckpt_path)
        self._path = path = trainer.strategy.broadcast(own_path)
        if callback.save_last:
            callback.last_model_path = path  # So the resumed run goes on writing there.
        trainer.save_checkpoint(path, weights_only=False)
        return f"To go on: trainer.fit(..., ckpt_path={path!r})"


def _path_of_last(callback: ModelCheckpoint, resumed_from: str | Path | None) -> str:
    """The "last" checkpoint that this run went on from, and otherwise a new one, so that no other run's is replaced."""
    folder = Path(callback.dirpath or ".").resolve()
    name, extension = callback.CHECKPOINT_NAME_LAST, callback.FILE_EXTENSION
    if resumed_from is not None:
        resumed = Path(resumed_from)
        if resumed.parent.resolve() == folder and re.fullmatch(rf"{re.escape(name)}(-v\d+)?", resumed.stem):
            return str(folder / resumed.name)
    names = itertools.chain([name], (f"{name}-v{version}" for version in itertools.count(1)))
    return next(path for path in (str(folder / (one + extension)) for one in names) if not os.path.lexists(path))
