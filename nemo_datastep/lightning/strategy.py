"""`MegatronStrategy`."""

from __future__ import annotations

import importlib.util
import logging
import os
import signal
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.dealing import Shard
from nemo_datastep.feed.feeds import EpochFeed, Feed, StageFeed
from nemo_datastep.feed.randomness import run_seed
from nemo_datastep.feed.staged import StagedLoader
from nemo_datastep.feed.steps import StepQueue
from nemo_datastep.lightning import checkpoint as checkpoints
from nemo_datastep.lightning import options
from nemo_datastep.lightning.loader import Progress, StepLoader, Ticket
from nemo_datastep.lightning.precision import MegatronPrecision
from nemo_datastep.lightning.runner import StepRunner
from nemo_datastep.megatron import cpu, run, sharded, state
from nemo_datastep.megatron.chunks import as_list, running_rank, seeded_for_building
from nemo_datastep.megatron.parallel import MegatronParallel
from nemo_datastep.topology import Topology

log = logging.getLogger("nemo_datastep")


class MegatronStrategy(DDPStrategy):
    """Trains a LightningModule that holds a megatron-core model, at any TP, PP, CP, DP and VP size.

    The module builds its model in `configure_model`. Its `training_step(batch)` is called for each
    microbatch and chunk with this rank's share, and returns what the model does: activations, or on the
    last stage per-token losses or (sum, count). Every Lightning counter and limit counts optimizer steps.

    dp: by default, whatever the devices leave. On the CPU, `devices="auto"` starts as many as needed.
    microbatches: loader batches in one optimizer step, on each DP rank.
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
        microbatches: int = 1,
        checks: Checks | None = None,
        prefetch: bool = True,
        resume_data: bool = True,
        reuse_example_batch: bool = False,
        timeout: timedelta = run.TIMEOUT,
    ) -> None:
        super().__init__(timeout=timeout)
        if type(microbatches) is not int or microbatches < 1:
            raise ValueError(f"microbatches must be a whole number of 1 or more, not {microbatches!r}.")
        self.topology = Topology(tp, pp, cp, 1 if dp is None else dp, vp)
        self.microbatches, self.checks, self.prefetch = microbatches, checks or Checks(), prefetch
        self.resume_data, self.reuse_example_batch = resume_data, reuse_example_batch
        self._asked_dp = dp
        self._deals: bool | None = None
        self._active = ExitStack()
        self._trained_model: tuple[Any, Any] = (None, None)
        self._train_loader: StepLoader | None = None
        self._resumed: Progress | None = None
        self._shards = Path()

    # Processes and groups

    def set_world_ranks(self) -> None:
        on_cpu = self.parallel_devices == [torch.device("cpu")]
        if on_cpu and options.devices_were_chosen_for_the_user():
            needed = -(-self.topology.world_size // self.num_nodes)
            self.parallel_devices = [torch.device("cpu")] * int(os.environ.get("LOCAL_WORLD_SIZE", needed))
        super().set_world_ranks()
        # This first runs as the Trainer is built, so a misfit is one message, before any rank starts.
        size = self.topology
        self.topology = run.fit_topology(self.world_size, size.tp, size.pp, size.cp, self._asked_dp, size.vp)

    def setup_environment(self) -> None:
        module = self._module
        options.check_options(module.trainer, module)
        if not isinstance(self.precision_plugin, MegatronPrecision):
            self.precision_plugin = MegatronPrecision(self.precision_plugin)
        # Lightning's sampler would shuffle an unshuffled loader and repeat samples. Batches are dealt instead.
        connector = module.trainer._accelerator_connector
        if self._deals is None:
            self._deals, connector.use_distributed_sampler = connector.use_distributed_sampler, False
        self._resumed = None
        if module.trainer.state.fn == TrainerFn.FITTING:
            self._train_loader = None
        self._active.enter_context(self._on_this_device())
        if self.root_device.type == "cpu":  # steps reseed this generator by stage, which must not outlast the run
            self._active.enter_context(torch.random.fork_rng(devices=[]))
        # Lightning's own use of torch, which a user can do nothing about, and hears from every rank.
        warnings.filterwarnings("ignore", message=".*LeafSpec.* is deprecated", module=r"lightning\.")
        super().setup_environment()
        self._active.enter_context(run.joined(self.topology, self._timeout or run.TIMEOUT))
        if self.is_global_zero:
            self._introduce()

    def setup_distributed(self) -> None:
        # Lightning's own passes `device_id`, with which NCCL runs a group's unbatched sends one after another.
        reset_seed()
        self.set_world_ranks()
        self._process_group_backend = self._get_process_group_backend()
        assert self.cluster_environment is not None
        _init_dist_connection(self.cluster_environment, self._process_group_backend, timeout=self._timeout)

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
    def _chunks(self) -> list[Any]:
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
        parallel = MegatronParallel(
            model, data_step=options.data_step_of(module), checks=self.checks, trainable=fitting
        )
        self._runner = StepRunner(module, parallel)
        if fitting:
            self._trained_model = module, model
            if trainer.checkpoint_callbacks:
                sharded.check_names(self._chunks, state.world_peers())
            self.setup_optimizers(trainer)
            precision.adopt(self.optimizers[0])

    # The data

    def process_dataloader(self, dataloader: Any) -> StepLoader:
        trainer, rank = self._module.trainer, running_rank()
        shard = Shard(rank.dp, self.topology.dp, run_seed(), bool(self._deals))
        progress = self._progress_at_start(dataloader) if trainer.training else None
        feed: Feed | None = None
        error = None
        try:
            if isinstance(dataloader, StagedLoader):
                if progress is None:
                    raise options.refuse("a StagedLoader outside training", "its stages go by the optimizer step")
                feed = StageFeed(dataloader, progress.step, shard, self.microbatches, progress.feed)
            else:
                name = "train" if progress else "eval"
                feed = EpochFeed(dataloader, name, shard, self.microbatches, progress.feed if progress else None)
        except Exception as raised:
            error = raised
        state.world_peers().agree(error)
        reuse = self.reuse_example_batch and progress is not None
        queue = StepQueue(feed, self.microbatches, state.world_peers(), prefetch=self.prefetch, reuse=reuse)  # type: ignore[arg-type]
        loader = StepLoader(dataloader, queue, trainer, progress)
        self._active.callback(queue.close)
        if progress is not None:
            self._train_loader = loader
        return loader

    def _progress_at_start(self, dataloader: Any) -> Progress:
        trainer, before = self._module.trainer, self._train_loader
        if before is None or before.progress is None:
            return self._resumed or Progress(trainer.global_step, trainer.current_epoch)
        before.queue.close()
        if not before.steps_used:  # estimated_stepping_batches built it early
            return before.progress
        # reload_dataloaders_every_n_epochs; only stages go on across it
        feed = before.progress.feed if isinstance(dataloader, StagedLoader) else None
        return Progress(before.progress.step, trainer.current_epoch, feed=feed)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Hooks and callbacks get the step's raw microbatches on this DP rank, as a list."""
        if not isinstance(batch, Ticket):
            raise options.refuse(
                "several training loaders or a CombinedLoader",
                "read them in turn with RoundRobin([...]). Lightning takes a list of batches for several loaders too, "
                "so wrap one: DataLoader(batches, batch_size=None)",
            )
        self._due = batch.loader
        return batch.loader.due().batches

    # Steps

    def on_train_start(self) -> None:
        self._runner.start_clock()

    def on_validation_end(self) -> None:
        self._runner.start_clock()

    def training_step(self, _: Any, *args: Any) -> torch.Tensor:
        return self._runner.train(self._due, args)

    def validation_step(self, _: Any, *args: Any) -> torch.Tensor:
        return self._runner.evaluate(self._due, "validation_step", args)

    def test_step(self, _: Any, *args: Any) -> torch.Tensor:
        return self._runner.evaluate(self._due, "test_step", args)

    def predict_step(self, _: Any, *args: Any) -> list[Any]:
        return self._runner.predict(self._due, args)

    def on_predict_end(self) -> None:
        # trainer.predict returns these very lists: make them one output a batch, not one list a step.
        for outputs in self._module.trainer.predict_loop._predictions:
            outputs[:] = [output for step in outputs for output in step]

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        prefix = options.model_of(self._module)[0] + "."
        return {key: value for key, value in self._module.state_dict().items() if not key.startswith(prefix)}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}  # it goes into the shards

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise options.refuse("storage_options", "megatron-core writes the checkpoints")
        optimizer = self.optimizers[0] if checkpoint.get("optimizer_states") else None
        progress = self._train_loader.progress if self._train_loader is not None else self._resumed
        with self._on_this_device():  # it may be called after fit has returned
            checkpoints.save(
                filepath, checkpoint, self._chunks, optimizer, progress, running_rank(), state.world_peers()
            )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = False) -> dict[str, Any]:
        # Lightning 2.6 always says; 2.4 cannot, and itself loads anything.
        checkpoint, self._shards = checkpoints.load(checkpoint_path, weights_only)
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            self._resumed = checkpoints.resume_progress(checkpoint, running_rank().dp, self.resume_data)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if strict and (odd := self.lightning_module_state_dict().keys() ^ checkpoint["state_dict"].keys()):
            raise ValueError(f"The checkpoint and the module differ in {sorted(odd)}.")
        sharded.load_weights(self._shards, self._chunks, strict)
        self._module.load_state_dict(checkpoint["state_dict"], strict=False)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        common = checkpoint[checkpoints.KEY]["optimizer"]
        sharded.load_optimizer(self._shards, self._chunks, self.optimizers[0], common)
