"""What both strategies share: the feed, one Lightning batch for each optimizer step, and ending together."""

from __future__ import annotations

import logging
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn

from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.feed import Feed, Stage
from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.randomness import agreed_seed, own_seed, run_seed
from nemo_datastep.feed.source import Shard
from nemo_datastep.feed.staged import StagedLoader
from nemo_datastep.feed.steps import Ramp, StepReader
from nemo_datastep.feed.world import World
from nemo_datastep.lightning import internals, options, resuming
from nemo_datastep.lightning.loader import Progress, StepLoader, TrainLoader, training_feed
from nemo_datastep.lightning.steps import Steps
from nemo_datastep.running.backend import Backend
from nemo_datastep.running.processes import fit_topology
from nemo_datastep.running.runner import Runner
from nemo_datastep.topology import Topology

T = TypeVar("T")

SECONDS_TO_MEET_AFTER_AN_ERROR = 10.0
log = logging.getLogger("nemo_datastep")


class StepStrategy(ParallelStrategy):
    """It goes before one of Lightning's strategies. A subclass joins the ranks, and gives the model's backend."""

    def configure(
        self,
        topology: Topology,
        dp: int | None,
        microbatches: int | Callable[[int], int],
        skip_steps: Sequence[int],
        checks: Checks | None,
        prefetch: bool,
        resume_data: bool,
        reuse_example_batch: bool,
        timeout: timedelta,
    ) -> None:
        Ramp(microbatches).at(0)
        self.skip_steps, self.timeout = options.step_numbers(skip_steps), timeout
        self.topology, self._asked_dp = replace(topology, dp=1 if dp is None else dp), dp
        self.microbatches, self.checks, self.prefetch = microbatches, checks or Checks(), prefetch
        self.resume_data, self.reuse_example_batch = resume_data, reuse_example_batch
        self.train_loader: TrainLoader | None = None
        self._active = ExitStack()
        self._divides: bool | None = None
        self._is_alone: bool | None = None
        self._resumed: Progress | None = None
        self._saved_metrics: dict[str, torch.Tensor] = {}

    @property
    def _module(self) -> pl.LightningModule:
        if self.lightning_module is None:
            raise RuntimeError("The strategy has no module yet.")
        return self.lightning_module

    # Processes

    def join(self) -> World:
        raise NotImplementedError

    def set_world_ranks(self) -> None:
        super().set_world_ranks()  # type: ignore[misc]
        # This first runs as the Trainer is built, so a misfit is one message, before any rank starts.
        size = self.topology
        self.topology = fit_topology(self.world_size, size.tp, size.pp, size.cp, self._asked_dp, size.vp, size.ep)

    def setup_environment(self) -> None:
        trainer = self._module.trainer
        options.check_options(trainer, self._module)
        if self._divides is None:
            self._divides = internals.turn_off_sampler(trainer)
        internals.forget_loaders(trainer)
        internals.stop_prefetching(trainer)
        self._resumed = self._is_alone = None
        if trainer.state.fn == TrainerFn.FITTING:
            self.train_loader = None
        self._active.enter_context(torch.random.fork_rng(devices=[]))  # steps reseed it, which must not outlast the run
        # Lightning's own use of torch, which a user can do nothing about, and hears from every rank.
        warnings.filterwarnings("ignore", message=".*LeafSpec.* is deprecated", module=r"lightning\.")
        if trainer.is_global_zero:
            self._introduce()
        self._world, self._layout = self.join(), self.topology
        self._active.enter_context(agreed_seed(self._world.gather(own_seed())[0]))

    def _introduce(self) -> None:
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
        if self.reuse_example_batch:
            message = "reuse_example_batch=True: every step sees the same batch, so nothing is being learned."
            warnings.warn(message, stacklevel=2)

    def run_steps_on(self, backend: Backend) -> None:
        module = self._module
        self._steps = Steps(module, Runner(backend, options.data_step_of(module), self.checks), self.forward_context)
        self._layout = replace(backend.ranks[0].topology, mtp_stage=None)  # the model may need more padding
        if module.trainer.state.fn == TrainerFn.FITTING:
            internals.drive_training(module.trainer, lambda: self._training_loader().begin_epoch(), self._passes_step)

    def forward_context(self) -> AbstractContextManager[object]:
        return nullcontext()

    def teardown(self) -> None:
        self._active.close()
        super().teardown()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.topology.dp, "rank": self._world.rank.dp}

    def on_exception(self, exception: BaseException) -> None:
        if self.is_global_zero and self.launcher and not getattr(exception, "raised_on_every_rank", False):
            # Lightning stops everyone when a child fails, but nobody watches rank 0.
            self.launcher.kill(signal.SIGKILL)

    def _is_left_alone(self) -> bool:
        """After an error, whether other ranks are still training, so that a save would wait for them for ever."""
        module = self.lightning_module
        if module is None or not hasattr(self, "_world") or not module.trainer.interrupted:
            return False
        if self._is_alone is None:
            place = f"error after step {module.global_step}"
            self._is_alone = not self._world.all_arrive(place, SECONDS_TO_MEET_AFTER_AN_ERROR)
        return self._is_alone

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_left_alone():
            super().barrier(*args, **kwargs)  # type: ignore[safe-super]

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self._is_left_alone() else super().broadcast(obj, src)  # type: ignore[safe-super]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_left_alone() else super().reduce_boolean_decision(decision, all)

    # The data

    def process_dataloader(self, dataloader: Loader) -> StepLoader:
        trainer, world = self._module.trainer, self._world
        shard = Shard(world.rank.dp, self._layout, run_seed(), bool(self._divides), trainer.predicting)
        if not trainer.training:
            if isinstance(dataloader, StagedLoader):
                raise options.refuse("a StagedLoader outside training", "its stages go by the optimizer step")
            # Not the ramp: a limit must mean the same batches in every evaluation.
            ramp = Ramp(Ramp(self.microbatches).at(0))
            feed = Feed("plain loader", [Stage("eval", 0, dataloader)], shard)
            loader = StepLoader(dataloader, StepReader(feed, ramp, (), self.prefetch, False), world, trainer)
            self._active.callback(loader.reader.close)
            loader.measure()
            return loader
        at = self._progress_at_start(dataloader)
        with world.together():
            feed = training_feed(dataloader, at, shard, self.microbatches)
        reader = StepReader(feed, Ramp(self.microbatches), self.skip_steps, self.prefetch, self.reuse_example_batch)
        self.train_loader = TrainLoader(dataloader, reader, world, trainer, at)
        self._active.callback(self.train_loader.close)
        return self.train_loader

    def _progress_at_start(self, dataloader: Loader) -> Progress:
        trainer, before = self._module.trainer, self.train_loader
        if before is None:
            return self._resumed or Progress(trainer.global_step, trainer.current_epoch)
        before.close()
        if not before.is_used:  # estimated_stepping_batches built it early
            return before.progress
        # reload_dataloaders_every_n_epochs; only stages go on across it
        feed = before.progress.feed if isinstance(dataloader, StagedLoader) else None
        return Progress(before.progress.step, trainer.current_epoch, feed=feed)

    def _training_loader(self) -> TrainLoader:
        if not isinstance(loader := self._module.trainer.train_dataloader, TrainLoader):
            raise options.refuse_several_loaders()
        return loader

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Hooks and callbacks get the step's raw microbatches on this DP rank, as a list."""
        if not isinstance(batch, StepLoader):
            raise options.refuse_several_loaders()
        self._due = batch
        return list(batch.reader.peek(0).batches)

    # Steps

    def _passes_step(self) -> bool:
        if not (loader := self._training_loader()).has_step():
            raise StopIteration
        if is_skipped := loader.number in self.skip_steps:
            self._steps.skip(loader)
            metrics = self._module.trainer.callback_metrics  # for monitors, if no step has run since the resume
            metrics.update(self._saved_metrics | metrics)
        return is_skipped

    def on_train_start(self) -> None:
        self._steps.start_clock()

    def on_validation_end(self) -> None:
        self._steps.start_clock()

    def on_train_end(self) -> None:
        self._steps.act_on_last_signals()

    def training_step(self, _: object, *args: int) -> torch.Tensor:
        return self._steps.train(self._due, args)

    def validation_step(self, _: object, *args: int) -> torch.Tensor:
        return self._steps.evaluate(self._due, "validation_step", args)

    def test_step(self, _: object, *args: int) -> torch.Tensor:
        return self._steps.evaluate(self._due, "test_step", args)

    def predict_step(self, _: object, *args: int) -> list[object]:
        return self._steps.predict(self._due, args)

    def on_predict_end(self) -> None:
        internals.flatten_predictions(self._module.trainer)  # one output a batch, not one list a step

    # Checkpoints

    @property
    def progress(self) -> Progress | None:
        return self.train_loader.progress if self.train_loader is not None else self._resumed

    @property
    def metrics(self) -> dict[str, torch.Tensor]:
        return self._saved_metrics | self._module.trainer.callback_metrics

    def write_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path) -> None:
        raise NotImplementedError

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: object = None) -> None:
        if storage_options is not None:
            raise options.refuse("storage_options", "every rank writes its own shards")
        if self._is_left_alone():
            log.warning("%s is not saved: that takes all ranks, and the error did not reach them all.", filepath)
        else:
            self.write_checkpoint(checkpoint, filepath)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if not self._is_left_alone():  # or the one that was to replace it is not there
            super().remove_checkpoint(filepath)

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        if self.train_loader is not None:  # estimated_stepping_batches built it before the checkpoint was read
            self.train_loader.close()
            self.train_loader = None
            internals.forget_loaders(self._module.trainer)
        self._resumed = resuming.resume_progress(checkpoint, self._world.rank.dp, self.resume_data)
        self._saved_metrics = checkpoint[resuming.KEY]["metrics"]


internals.teach_trainer(StepStrategy)  # type: ignore[type-abstract]
