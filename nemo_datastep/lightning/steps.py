"""Steps under Lightning: run the module's hook in the schedule, act on signals, and log."""

from __future__ import annotations

import dataclasses
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.checks import fingerprints
from nemo_datastep.feed.randomness import mix, run_seed
from nemo_datastep.feed.steps import TrainStep
from nemo_datastep.feed.world import is_on_every_rank, on_every_rank
from nemo_datastep.lightning import options
from nemo_datastep.lightning.internals import metrics
from nemo_datastep.lightning.loader import StepLoader
from nemo_datastep.lightning.logs import StepLogs
from nemo_datastep.lightning.signals import Signals
from nemo_datastep.packing.outputs import by_document, by_sample
from nemo_datastep.running.loss import token_loss
from nemo_datastep.running.microbatches import Microbatch
from nemo_datastep.running.runner import Opened, Outcome, Runner
from nemo_datastep.step.description import size_of

_SPEEDS = "data_wait_seconds", "data_wait_share", "tokens_per_second"
_HOOK_BEFORE = {
    "training_step": "on_train_batch_start",
    "validation_step": "on_validation_batch_start",
    "test_step": "on_test_batch_start",
    "predict_step": "on_predict_batch_start",
}


class Flags(NamedTuple):
    """What the ranks tell each other between steps. Each gets the largest of every number."""

    has_more: int
    should_stop: int
    requeue_signal: int
    stop_signal: int


class Steps:
    """Runs the module's `training_step` and its siblings once for each microbatch and chunk."""

    def __init__(
        self,
        module: pl.LightningModule,
        runner: Runner,
        signals: Signals,
        context: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._context, self._signals = context, signals
        self._module, self._runner, self._world = module, runner, runner.world
        self._hooks_see_gradients = options.hooks_see_gradients(module)
        self._may_be_edited = {step: options.hooks_see_batches(module, hook) for step, hook in _HOOK_BEFORE.items()}
        self._is_finite = True
        self._opened_early: Opened | None = None
        self._error_of_next_step: Exception | None = None
        self.start_clock()

    def start_clock(self) -> None:
        self._step_began = time.perf_counter()

    def train(self, loader: StepLoader, args: tuple[int, ...]) -> Tensor:
        trainer = self._module.trainer
        self._runner.backend.seed(trainer.global_step)
        packed, outcome = loader.reader.peek(0).packed, self._run(loader, "training_step", args)
        began, self._step_began, self._is_finite = self._step_began, time.perf_counter(), outcome.is_finite
        seconds, waited, loader.reader.waited_seconds = self._step_began - began, loader.reader.waited_seconds, 0.0
        if not trainer.barebones:
            figures = dict(zip(_SPEEDS, (waited, min(waited / seconds, 1.0), outcome.count / seconds), strict=True))
            figures |= packed.metrics if packed else {}
            tensors = dict(zip(figures, torch.tensor(list(figures.values())).unbind(), strict=True))
            metrics.report(trainer, {"train_loss": outcome.loss} | tensors)
            trainer.progress_bar_metrics["train_loss"] = outcome.loss.item()
        return outcome.loss

    def allows_update(self) -> bool:
        is_finite = self._runner.gradients_are_finite() if self._hooks_see_gradients else self._is_finite
        allowed = self._runner.allows_update(is_finite, self._module.global_step)
        if self._runner.left_out and not self._module.trainer.barebones:
            self._module.log("nonfinite_updates", float(self._runner.left_out), batch_size=1)
        return allowed

    def skip(self, loader: StepLoader) -> None:
        self._open(loader, ())

    def end_step(self, loader: StepLoader, next_step_follows: bool) -> None:
        """Any rank's hook may have set `should_stop`, and all ranks must know before Lightning looks at it.

        Where nothing can change the next step any more, it is opened now. Then its one collective serves for both.
        """
        is_settled = not self._may_be_edited["training_step"] and not loader.feed.starts_stage(loader.number)
        if next_step_follows and is_settled and self._world.rank.topology.world_size > 1:
            try:
                self._opened_early = self._vote(loader, ())
            except Exception as error:
                if not is_on_every_rank(error):  # Such as a timeout, after which no collective can be made.
                    raise
                self._error_of_next_step = error  # It waits until its step is due, which may be never.
            else:
                self._take_note(Flags(*self._opened_early.flags))
                return
        self._take_note(self._agreed_flags())

    def agree_on_stopping(self) -> None:
        """Outside a step: if any rank is to stop, by `should_stop` or a signal, all are."""
        self._take_note(self._agreed_flags())
        self.stop_if_agreed()

    def stop_if_agreed(self) -> None:
        """A validation that training has made due runs to its end first: schedules and best checkpoints go by it."""
        trainer = self._module.trainer
        if trainer.validating and trainer.state.fn == TrainerFn.FITTING:
            self._signals.save_if_agreed()
        else:
            self._signals.stop_if_agreed()

    def evaluate(self, loader: StepLoader, hook: str, args: tuple[int, ...]) -> Tensor:
        with _no_grad():
            outcome = self._run(loader, hook, args)
        # Weighted by its tokens, each step counts in the epoch's mean as much as it should.
        name = "val_loss" if hook == "validation_step" else "test_loss"
        self._logs.log(name, outcome.loss, batch_size=outcome.count, prog_bar=True)
        return outcome.loss

    def predict(self, loader: StepLoader, args: tuple[int, ...]) -> list[object]:
        """On rank 0, the outputs of all DP ranks in the order of the loader's batches, or of its packed samples."""
        packed, speaks = loader.reader.peek(0).packed, self._world.rank.tp == self._world.rank.cp == 0
        with _no_grad():
            outputs: list[object] = move_data_to_device(self._run(loader, "predict_step", args).outputs, "cpu")
        self._check_peers_agree(outputs)
        if packed is not None:
            with self._world.together():
                rows = zip(outputs if speaks else [], packed.pieces, strict=False)
                own = [pair for output, row in rows for pair in zip(row, by_document(output, row), strict=True)]
            return by_sample([pair for pairs in self._world.gather_on_first(own) for pair in pairs])
        by_rank = self._world.gather_on_first(outputs if speaks else [])
        return [own[i] for i in range(max(map(len, by_rank), default=0)) for own in by_rank if i < len(own)]

    def _own_flags(self, has_more: bool) -> Flags:
        return Flags(has_more, self._module.trainer.should_stop, self._signals.requeue, self._signals.stop)

    def _agreed_flags(self) -> Flags:
        return Flags(*self._world.largest(*self._own_flags(has_more=False)))

    def _take_note(self, agreed: Flags) -> None:
        self._module.trainer.should_stop |= bool(agreed.should_stop)
        self._signals.note_agreement(agreed.requeue_signal, agreed.stop_signal)

    def _vote(self, loader: StepLoader, args: tuple[int, ...]) -> Opened:
        """Cut the due step's batches, and agree on it with the other ranks."""
        step, number = loader.reader.peek(0), loader.number
        if loader.shown is not None:  # The hooks were given this list, and may have put other batches into it.
            step, loader.shown = _with_batches(step, loader.shown), None
        # A hand-written step gets what Lightning's own dataloader_iter would give it.
        items = [(batch, number, args[1] if len(args) > 1 else 0) for batch in step.batches]
        seed = mix(run_seed(), "data step", number, self._world.rank.dp)
        flags = self._own_flags(loader.foresees_more())
        return self._runner.open(step, [items], loader.feed.describe(number), flags, seed)

    def _open(self, loader: StepLoader, args: tuple[int, ...]) -> Opened:
        is_training = self._module.trainer.training  # An agreed stop puts a validation before a step that is open.
        if is_training and self._error_of_next_step is not None:
            error, self._error_of_next_step = self._error_of_next_step, None
            raise error
        if is_training and self._opened_early is not None:
            opened, self._opened_early = self._opened_early, None
        else:
            opened = self._vote(loader, args)
            self._take_note(Flags(*opened.flags))
            self.stop_if_agreed()
        step, loader.shown = opened.step, None
        if not step.is_skipped:
            self._runner.compare_ranks(opened, loader.steps_compared, loader.feed.marks)
            loader.steps_compared += 1
        loader.take(has_more=bool(Flags(*opened.flags).has_more))
        return opened

    def _run(self, loader: StepLoader, hook: str, args: tuple[int, ...]) -> Outcome:
        steps_left, opened, method = loader.steps_left, self._open(loader, args), getattr(self._module, hook)
        logs, batches = StepLogs(self._module, self._world), opened.step.batches

        def forward(_: nn.Module, microbatch: Microbatch) -> object:
            logs.raw_batch = batches[microbatch.index] if microbatch.index < len(batches) else None
            with self._context():
                return method(microbatch.batch, *args)

        # A batch that a hook may still change must not be cut before its step is due.
        prepare = None if self._may_be_edited[hook] else self._runner.prepare_ahead
        with loader.reader.reading_ahead(steps_left, prepare), logs.held_back():
            outcome = self._runner.run(opened, forward, None if hook == "predict_step" else token_loss, logs.has_calls)
        if outcome.flag:
            logs.release()
        self._logs = logs
        metrics.set_batch_size(self._module.trainer, lambda: sum(size_of(batch)[0] or 1 for batch in batches))
        return outcome

    def _check_peers_agree(self, outputs: list[object]) -> None:
        own = self._world.rank
        if own.topology.tp == own.topology.cp == 1:
            return
        seen: dict[int, list[dict[str, int]]] = {}
        for rank, prints in self._world.gather((own, [fingerprints(output) for output in outputs])):
            if prints and seen.setdefault(rank.dp, prints) != prints:
                fix = "pass runtime_gather_output=True" if rank.tp else "return gather_sequence(output)"
                raise on_every_rank(BatchError(f"predict_step returned only a part on rank {rank}: {fix}."))


def _with_batches(step: TrainStep, batches: list[object]) -> TrainStep:
    is_same = len(batches) == len(step.batches) and all(map(operator.is_, batches, step.batches))
    return step if is_same else dataclasses.replace(step, batches=tuple(batches))


@contextmanager
def _no_grad() -> Iterator[None]:
    # megatron-core caches tensors, and ones made in inference mode would break a later training step.
    with torch.inference_mode(False), torch.no_grad():
        yield
