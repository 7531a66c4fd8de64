"""What both strategies share: the feed, one Lightning batch for each optimizer step, and ending together."""

from __future__ import annotations

import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from nemo_datastep.checkpoints.files import KEY, Checkpoint
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.feed import Feed, Stage
from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.randomness import agreed_seed, own_seed, run_seed
from nemo_datastep.feed.source import Shard
from nemo_datastep.feed.staged import StagedLoader
from nemo_datastep.feed.steps import Ramp, StepReader
from nemo_datastep.feed.world import World, is_on_every_rank
from nemo_datastep.lightning import keeping, options, resuming
from nemo_datastep.lightning.internals import loops, setting_up
from nemo_datastep.lightning.internals.aftermath import Aftermath, Undone, as_the_epoch_ends
from nemo_datastep.lightning.loader import Progress, StepLoader, TrainLoader, training_feed
from nemo_datastep.lightning.saving import SavingStrategy
from nemo_datastep.lightning.signals import Signals
from nemo_datastep.lightning.steps import Steps
from nemo_datastep.running.backend import Backend
from nemo_datastep.running.processes import fit_topology
from nemo_datastep.running.runner import Runner
from nemo_datastep.topology import Topology

log = logging.getLogger("nemo_datastep")


class StepStrategy(SavingStrategy):
    """It goes before one of Lightning's strategies. A subclass joins the ranks, and sets the model up."""

    _aftermath: Aftermath  # of the latest fit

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
        self._resumed: Progress | None = None
        self._earlier_fit: TrainLoader | None = None
        self._optimization: keeping.Optimization | None = None
        self._earlier_optimization: keeping.Optimization | None = None
        self._building: keeping.Building | None = None
        self._goes_on = False  # from the Trainer's last fit, in the same data
        self._saved_metrics: dict[str, torch.Tensor] = {}

    # Processes

    def join(self) -> World:
        raise NotImplementedError

    def set_world_ranks(self) -> None:
        super().set_world_ranks()  # type: ignore[misc]
        # This first runs as the Trainer is built, so a misfit is one message, before any rank starts.
        size = self.topology
        self.topology = fit_topology(self.world_size, size.tp, size.pp, size.cp, self._asked_dp, size.vp, size.ep)

    def setup_environment(self) -> None:
        self._active.close()  # A save that was left out after the last run has left something to undo.
        trainer = self._module.trainer
        options.check_options(trainer, self._module)
        if self._divides is None:
            self._divides = setting_up.turn_off_sampler(trainer)
        loops.forget_loaders(trainer)
        loops.stop_prefetching(trainer)
        loops.watch_evaluations(trainer)
        self._resumed = self._is_alone = None
        if trainer.state.fn == TrainerFn.FITTING:
            self._earlier_fit, self.train_loader = self.train_loader, None
            self._last_updated_batch = None
            self._goes_on = False
            self._aftermath = Aftermath(trainer, Undone())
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

    # The model

    def built_for(self) -> object:
        """All that a model is built for. A later run with an equal value can use the same model."""
        raise NotImplementedError

    def set_up_model(self, trainer: pl.Trainer) -> None:
        """Make the optimizers if the trainer is fitting, and call `run_steps_on`."""
        raise NotImplementedError

    def stepped_tensors(self) -> Mapping[Tensor, Tensor]:
        raise NotImplementedError

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Lightning calls `configure_model` inside this."""
        self._building = keeping.Building(self._module, self.built_for())
        with self._building.around_the_call():
            yield

    def setup(self, trainer: pl.Trainer) -> None:
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        building, self._building = self._building, None
        if building is not None and not trainer.ckpt_path:
            building.check_nothing_is_lost(trainer.global_step)
        self.set_up_model(trainer)
        if is_fitting or trainer.ckpt_path:
            keeping.note_learning(self._module, self.built_for())
        if is_fitting:
            schedulers = [config.scheduler for config in self.lr_scheduler_configs]
            if trainer.ckpt_path:
                self.check_same_optimizer(self.optimizers[0])
            self._earlier_optimization = self._optimization
            self._optimization = keeping.Optimization(self.optimizers[0], schedulers, self.stepped_tensors())
            self._active.callback(self._take_over_the_optimizer)  # A fit with no step left never starts training.

    def _take_over_the_optimizer(self) -> None:
        """Call once the loader has been built, which tells whether this fit goes on from the last."""
        earlier, self._earlier_optimization = self._earlier_optimization, None
        if self._goes_on and earlier is not None and self._optimization is not None:
            self._optimization.go_on_from(earlier)

    def run_steps_on(self, backend: Backend) -> None:
        module, trainer = self._module, self._module.trainer
        runner = Runner(backend, options.data_step_of(module), self.checks)
        self._steps = Steps(module, runner, Signals(trainer, self._active), self.forward_context)
        self._layout = replace(backend.ranks[0].topology, mtp_stage=None)  # the model may need more padding
        if trainer.state.fn == TrainerFn.FITTING:
            driver = loops.Driver(
                owes_hooks=lambda: self._aftermath.owed.validation or self._aftermath.owed.epoch_hooks,
                begin_epoch=lambda: self._training_loader().begin_epoch(),
                passes_step=self._passes_step,
                end_step=lambda next_step_follows: self._steps.end_step(self._training_loader(), next_step_follows),
                after_step=lambda: self._aftermath.note_end_of_step(),
                after_epoch_hooks=lambda: self._aftermath.note_epoch_hooks(),
                agree_on_stopping=self._steps.agree_on_stopping,
            )
            loops.drive_training(trainer, driver)

    def forward_context(self) -> AbstractContextManager[object]:
        return nullcontext()

    def teardown(self) -> None:
        self._active.close()
        super().teardown()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.topology.dp, "rank": self._world.rank.dp}

    def on_exception(self, exception: BaseException) -> None:
        if self.is_global_zero and self.launcher and not is_on_every_rank(exception):
            # Lightning stops everyone when a child fails, but nobody watches rank 0.
            self.launcher.kill(signal.SIGKILL)

    # The data

    def process_dataloader(self, dataloader: Loader) -> StepLoader:
        trainer, world = self._module.trainer, self._world
        shard = Shard(world.rank.dp, self._layout, run_seed(), bool(self._divides), trainer.predicting)
        if not trainer.training:
            if isinstance(dataloader, StagedLoader):
                raise options.refuse("a StagedLoader outside training", "its stages go by the optimizer step")
            # Not the ramp: a limit must mean the same batches in every evaluation.
            ramp = Ramp(Ramp(self.microbatches).at(0))
            feed = Feed("plain loader", [Stage("eval", 0, dataloader)], shard, may_resume=False)
            loader = StepLoader(dataloader, StepReader(feed, ramp, (), self.prefetch, False), world, trainer)
            self._active.callback(loader.reader.close)
            loader.measure()
            return loader
        # The position comes from the first of these that applies: this run's last loader, if it is being reloaded; a
        # checkpoint; the Trainer's last fit, if this is the same data; and the beginning of an epoch.
        earlier, self._earlier_fit = self._earlier_fit, None
        going_on = None
        if earlier is not None and self.resume_data:
            going_on = resuming.after_earlier_fit(earlier, dataloader, shard, self.microbatches, world, trainer)
            self._goes_on = going_on is not None
        if going_on is not None:
            at, feed, unread = going_on
        else:
            unread = []
            if self.train_loader is None:
                at = resuming.at_the_start(self._resumed, dataloader, self.checks.same_data, trainer)
            else:
                self.train_loader.close()
                at = resuming.after_reloading(self.train_loader, dataloader, trainer)
            with world.together():
                feed = training_feed(dataloader, at, shard, self.microbatches)
        ramp = Ramp(self.microbatches)
        reader = StepReader(feed, ramp, self.skip_steps, self.prefetch, self.reuse_example_batch)
        reader.waiting.extend(unread)
        self.train_loader = TrainLoader(dataloader, reader, world, trainer, at)
        self._active.callback(self.train_loader.close)
        return self.train_loader

    def _training_loader(self) -> TrainLoader:
        if not isinstance(loader := self._module.trainer.train_dataloader, TrainLoader):
            raise options.refuse_several_loaders()
        return loader

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Hooks and callbacks get the step's raw microbatches on this DP rank, as a list."""
        if not isinstance(batch, StepLoader):
            raise options.refuse_several_loaders()
        self._due = batch
        batch.shown = list(batch.reader.peek(0).batches)
        return batch.shown

    # Steps

    def _passes_step(self) -> bool:
        self._steps.stop_if_agreed()
        if not (loader := self._training_loader()).has_step():
            raise StopIteration
        if is_skipped := loader.number in self.skip_steps:
            self._steps.skip(loader)
            metrics = self._module.trainer.callback_metrics  # for monitors, if no step has run since the resume
            metrics.update(self._saved_metrics | metrics)
        return is_skipped

    def allows_update(self) -> bool:
        """Call right before the optimizer's step."""
        is_allowed = self._steps.allows_update()
        self.begin_update()
        return is_allowed

    def on_train_start(self) -> None:
        self._take_over_the_optimizer()
        self._aftermath.make_up(self._saved_metrics)
        self._steps.agree_on_stopping()
        self._steps.start_clock()

    def on_validation_end(self) -> None:
        self._steps.agree_on_stopping()
        self._steps.start_clock()

    def on_train_end(self) -> None:
        self._steps.agree_on_stopping()

    def on_test_end(self) -> None:
        self._steps.agree_on_stopping()

    def training_step(self, _: object, *args: int) -> torch.Tensor:
        return self._steps.train(self._due, args)

    def validation_step(self, _: object, *args: int) -> torch.Tensor:
        return self._steps.evaluate(self._due, "validation_step", args)

    def test_step(self, _: object, *args: int) -> torch.Tensor:
        return self._steps.evaluate(self._due, "test_step", args)

    def predict_step(self, _: object, *args: int) -> list[object]:
        return self._steps.predict(self._due, args)

    def on_predict_end(self) -> None:
        loops.flatten_predictions(self._module.trainer)  # one output a batch, not one list a step
        self._steps.agree_on_stopping()

    # Checkpoints

    @property
    def progress(self) -> Progress | None:
        return self.train_loader.progress if self.train_loader is not None else self._resumed

    @property
    def metrics(self) -> dict[str, torch.Tensor]:
        return self._saved_metrics | self._module.trainer.callback_metrics

    def run_state(self) -> Checkpoint:
        trainer, progress = self._module.trainer, self.progress
        with self._world.together():
            if progress is not None and self.train_loader is not None:
                progress = resuming.with_the_data_as_it_is_now(progress, self.train_loader.feed)
        undone, metrics = Undone(), self.metrics
        if progress is not None:
            ends_epoch = progress.epoch > trainer.current_epoch
            undone = self._aftermath.undone(ends_epoch, was_skipped=progress.step - 1 in self.skip_steps)
        if undone.epoch_hooks:
            metrics = as_the_epoch_ends(trainer, metrics)
        return resuming.gathered(progress, metrics, self._world) | {
            "optimizer_class": type(self.optimizers[0]).__name__ if self.optimizers else None,
            "undone": asdict(undone),
        }

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = False) -> Checkpoint:
        # Lightning 2.6 always says; 2.4 cannot, and itself loads anything.
        checkpoint = self.read_checkpoint(checkpoint_path, weights_only)
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            self._resume_from(checkpoint)
        return checkpoint

    def _resume_from(self, checkpoint: Checkpoint) -> None:
        self._earlier_fit, self._goes_on = None, False
        self._aftermath = Aftermath(self._module.trainer, Undone(**checkpoint[KEY]["undone"]))
        if self.train_loader is not None:  # estimated_stepping_batches built it before the checkpoint was read
            self.train_loader.close()
            self.train_loader = None
            loops.forget_loaders(self._module.trainer)
        self._resumed = resuming.resume_progress(checkpoint, self._world.rank.dp, self.resume_data)
        self._saved_metrics = checkpoint[KEY]["metrics"]


setting_up.teach_trainer(StepStrategy)  # type: ignore[type-abstract]
