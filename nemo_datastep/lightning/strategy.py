"""`MegatronStrategy`."""

from __future__ import annotations

import importlib.util
import logging
import signal
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.feed import Feed, Stage
from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.randomness import run_seed
from nemo_datastep.feed.source import Shard
from nemo_datastep.feed.staged import StagedLoader
from nemo_datastep.feed.steps import Ramp, StepReader
from nemo_datastep.lightning import checkpoint as checkpoints
from nemo_datastep.lightning import internals, options
from nemo_datastep.lightning.loader import Progress, StepLoader, TrainLoader, training_feed
from nemo_datastep.lightning.precision import MegatronPrecision
from nemo_datastep.lightning.steps import Steps
from nemo_datastep.megatron import cpu, run, sharded, state
from nemo_datastep.megatron.chunks import Chunk, as_list, running_rank, seeded_for_building
from nemo_datastep.megatron.runner import Runner
from nemo_datastep.topology import Topology

T = TypeVar("T")

SECONDS_TO_MEET_AFTER_AN_ERROR = 10.0
log = logging.getLogger("nemo_datastep")


class MegatronStrategy(DDPStrategy):
    """Trains a LightningModule that holds a megatron-core model, at any TP, PP, CP, DP and VP size.

    The module builds its model in `configure_model`. Its `training_step(batch)` is called for each
    microbatch and chunk with this rank's share, and returns what the model does: activations, or on the
    last stage per-token losses or (sum, count). Every Lightning counter and limit counts optimizer steps.

    dp: by default, whatever the devices leave. On the CPU, `devices="auto"` starts as many as needed.
    microbatches: loader batches in one optimizer step, on each DP rank. A number, or a function of the step.
    skip_steps: steps whose data is passed over, with no update.
    checks: what is checked in the batches, and when.
    prefetch: read the next step in a thread while this one computes.
    resume_data: whether `ckpt_path` also restores the position in the data.
    reuse_example_batch: run the first step's batches again and again, to measure without the loader.
    timeout: how long a collective waits for the other ranks.
    """

    def __init__(
        self,
        *,
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        dp: int | None = None,
        vp: int = 1,
        microbatches: int | Callable[[int], int] = 1,
        skip_steps: Sequence[int] = (),
        checks: Checks | None = None,
        prefetch: bool = True,
        resume_data: bool = True,
        reuse_example_batch: bool = False,
        timeout: timedelta = run.TIMEOUT,
    ) -> None:
        super().__init__(timeout=timeout)
        Ramp(microbatches).at(0)
        self.skip_steps, self.timeout = options.step_numbers(skip_steps), timeout
        self.topology = Topology(tp, pp, cp, 1 if dp is None else dp, vp)
        self.microbatches, self.checks, self.prefetch = microbatches, checks or Checks(), prefetch
        self.resume_data, self.reuse_example_batch = resume_data, reuse_example_batch
        self._asked_dp = dp
        self._divides: bool | None = None
        self._active = ExitStack()
        self._trained_model: tuple[Any, Any] = (None, None)
        self.train_loader: TrainLoader | None = None
        self._is_alone: bool | None = None
        self._resumed: Progress | None = None
        self._shards = Path()
        self._saved_metrics: dict[str, torch.Tensor] = {}

    # Processes and groups

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        # This first runs as the Trainer is built, so a misfit is one message, before any rank starts.
        size = self.topology
        self.topology = run.fit_topology(self.world_size, size.tp, size.pp, size.cp, self._asked_dp, size.vp)

    def setup_environment(self) -> None:
        module = self._module
        options.check_options(module.trainer, module)
        if not isinstance(self.precision_plugin, MegatronPrecision):
            self.precision_plugin = MegatronPrecision(self.precision_plugin)
        if self._divides is None:
            self._divides = internals.turn_off_sampler(module.trainer)
        internals.forget_loaders(module.trainer)
        internals.stop_prefetching(module.trainer)
        self._resumed = self._is_alone = None
        if module.trainer.state.fn == TrainerFn.FITTING:
            self.train_loader = None
        self._active.enter_context(self._on_this_device())
        if self.root_device.type == "cpu":  # steps reseed this generator by stage, which must not outlast the run
            self._active.enter_context(torch.random.fork_rng(devices=[]))
        # Lightning's own use of torch, which a user can do nothing about, and hears from every rank.
        warnings.filterwarnings("ignore", message=".*LeafSpec.* is deprecated", module=r"lightning\.")
        super().setup_environment()
        self._world = self._active.enter_context(run.joined(self.topology, self.timeout))
        self._active.callback(state.retire_groups)
        self._layout = self.topology
        if self.is_global_zero:
            self._introduce()

    def setup_distributed(self) -> None:
        reset_seed()
        self.set_world_ranks()
        internals.join_processes(self)

    def _on_this_device(self) -> AbstractContextManager[None]:
        return cpu.stand_in() if self.root_device.type == "cpu" else nullcontext()

    def _introduce(self) -> None:
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
        if self.root_device.type == "cuda" and not importlib.util.find_spec("transformer_engine"):
            log.info("Transformer Engine is not installed, so megatron-core uses its plain PyTorch layers.")
        if self.reuse_example_batch:
            warnings.warn(
                "reuse_example_batch=True: every step sees the same batch, so nothing is being learned.", stacklevel=2
            )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.topology.dp, "rank": running_rank().dp}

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
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self._is_left_alone() else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_left_alone() else super().reduce_boolean_decision(decision, all)

    def teardown(self) -> None:
        # The model stays on its device, where its gradient buffers are, so that it can still be saved.
        self._active.close()
        if self.accelerator is not None:
            self.accelerator.teardown()

    # The model

    @property
    def _module(self) -> pl.LightningModule:
        if self.lightning_module is None:
            raise RuntimeError("The strategy has no module yet.")
        return self.lightning_module

    @property
    def _chunks(self) -> list[Chunk]:
        return as_list(options.model_of(self._module)[1])

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return nullcontext()  # megatron-core places its own parameters

    def model_sharded_context(self) -> Any:
        return seeded_for_building()

    def setup(self, trainer: pl.Trainer) -> None:
        module, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        model = options.model_of(module)[1]
        if self._trained_model[0] is module and self._trained_model[1] is not model and not trainer.ckpt_path:
            raise ValueError("configure_model() replaced the trained model with a new one. Return early if it exists.")
        precision: Any = self.precision_plugin
        if (dtype := as_list(model)[0].config.params_dtype) is not precision.dtype:
            raise ValueError(
                f"The model's config has params_dtype={dtype}, and the Trainer has precision='{precision.precision}'."
            )
        if self.accelerator is not None:
            self.accelerator.setup(trainer)
        self.model_to_device()
        runner = Runner(self._chunks, options.data_step_of(module), self.checks, None, fitting)
        self._steps = Steps(module, runner)
        self._layout = replace(runner.ranks[0].topology, mtp_stage=None)  # the model may need more padding
        if fitting:
            self._trained_model = module, model
            if trainer.checkpoint_callbacks:
                sharded.check_names(self._chunks, self._world)
            self.setup_optimizers(trainer)
            precision.adopt(self.optimizers[0], self._steps.allows_update)
            internals.drive_training(trainer, lambda: self._training_loader().begin_epoch(), self._passes_step)

    # The data

    def process_dataloader(self, dataloader: Loader) -> StepLoader:
        trainer, world = self._module.trainer, self._world
        shard = Shard(world.rank.dp, self._layout, run_seed(), bool(self._divides), trainer.predicting)
        if not trainer.training:
            if isinstance(dataloader, StagedLoader):
                raise options.refuse("a StagedLoader outside training", "its stages go by the optimizer step")
            # Not the ramp: a limit must mean the same batches in every evaluation.
            feed, ramp = (
                Feed("plain loader", [Stage("eval", 0, dataloader)], shard),
                Ramp(Ramp(self.microbatches).at(0)),
            )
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

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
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

    def lightning_module_state_dict(self) -> dict[str, Any]:
        prefix = options.model_of(self._module)[0] + "."
        return {key: value for key, value in self._module.state_dict().items() if not key.startswith(prefix)}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}  # it goes into the shards

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise options.refuse("storage_options", "megatron-core writes the checkpoints")
        if self._is_left_alone():
            log.warning("%s is not saved: that takes all ranks, and the error did not reach them all.", filepath)
            return
        optimizer = self.optimizers[0] if checkpoint.get("optimizer_states") else None
        progress = self.train_loader.progress if self.train_loader is not None else self._resumed
        metrics = self._saved_metrics | self._module.trainer.callback_metrics
        with self._on_this_device():  # it may be called after fit has returned
            checkpoints.save(filepath, checkpoint, self._chunks, optimizer, progress, metrics, self._world)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if not self._is_left_alone():  # or the one that was to replace it is not there
            super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = False) -> dict[str, Any]:
        # Lightning 2.6 always says; 2.4 cannot, and itself loads anything.
        checkpoint, self._shards = checkpoints.load(checkpoint_path, weights_only)
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            self._resumed = checkpoints.resume_progress(checkpoint, running_rank().dp, self.resume_data)
            self._saved_metrics = checkpoint[checkpoints.KEY]["metrics"]
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if strict and (odd := self.lightning_module_state_dict().keys() ^ checkpoint["state_dict"].keys()):
            raise ValueError(f"The checkpoint and the module differ in {sorted(odd)}.")
        checkpoints.check_shards(self._shards, checkpoint[checkpoints.KEY]["sums"], self._world)
        sharded.load_weights(self._shards, self._chunks, strict)
        self._module.load_state_dict(checkpoint["state_dict"], strict=False)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        common = checkpoint[checkpoints.KEY]["optimizer"]
        sharded.load_optimizer(self._shards, self._chunks, self.optimizers[0], common)


internals.teach_trainer(MegatronStrategy)
