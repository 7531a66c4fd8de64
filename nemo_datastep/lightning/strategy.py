"""`MegatronStrategy`."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from nemo_datastep.checkpoints.files import KEY, Checkpoint
from nemo_datastep.checkpoints.matching import Settings
from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.world import World
from nemo_datastep.lightning import options
from nemo_datastep.lightning.internals import setting_up
from nemo_datastep.lightning.precision import MegatronPrecision
from nemo_datastep.lightning.stepping import StepStrategy
from nemo_datastep.megatron import cpu, sharded, state
from nemo_datastep.megatron.chunks import Chunk, ModelChunks, as_list, running_rank, seeded_for_building
from nemo_datastep.megatron.frozen import Frozen
from nemo_datastep.megatron.schedule import Schedule, default_ddp_config
from nemo_datastep.running.processes import TIMEOUT
from nemo_datastep.step.data_step import cuts
from nemo_datastep.topology import Topology

log = logging.getLogger("nemo_datastep")


class MegatronStrategy(StepStrategy, DDPStrategy):
    """Trains a LightningModule that holds a megatron-core model, at any TP, PP, CP, DP and VP size.

    The module builds its model in `configure_model`. Its `training_step(batch)` is called for each
    microbatch and chunk with this rank's share, and returns what the model does: activations, or on the
    last stage per-token losses or (sum, count). Every Lightning counter and limit counts optimizer steps.

    dp: by default, whatever the devices leave. On the CPU, `devices="auto"` starts as many as needed.
    ep: over how many of the DP and CP ranks the experts are spread. It adds no processes.
    distributed_optimizer: divide AdamW's state among the DP and CP ranks.
    microbatches: loader batches in one optimizer step, on each DP rank. A number, or a function of the step.
    skip_steps: steps whose data is passed over, with no update.
    checks: what is checked in the batches, and when.
    prefetch: read the next step in a thread while this one computes.
    resume_data: whether `ckpt_path` also restores the position in the data.
    reuse_example_batch: run the first step's batches again and again, to measure without the loader.
    timeout: how long a collective waits for the other ranks.
    """

    name = "MegatronStrategy"

    def __init__(
        self,
        *,
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        dp: int | None = None,
        vp: int = 1,
        ep: int = 1,
        distributed_optimizer: bool = False,
        microbatches: int | Callable[[int], int] = 1,
        skip_steps: Sequence[int] = (),
        checks: Checks | None = None,
        prefetch: bool = True,
        resume_data: bool = True,
        reuse_example_batch: bool = False,
        timeout: timedelta = TIMEOUT,
    ) -> None:
        DDPStrategy.__init__(self, timeout=timeout)
        size = Topology(tp, pp, cp, 1, vp, ep=ep)
        self.configure(size, dp, microbatches, skip_steps, checks, prefetch, resume_data, reuse_example_batch, timeout)
        self.distributed_optimizer = distributed_optimizer

    # Processes and groups

    def join(self) -> World:
        if not isinstance(self.precision_plugin, MegatronPrecision):
            self.precision_plugin = MegatronPrecision(self.precision_plugin)
        self._active.enter_context(self._on_this_device())
        DDPStrategy.setup_environment(self)
        state.create_groups(self.topology, self.timeout)
        self._active.callback(state.retire_groups)
        if (
            self.is_global_zero
            and self.root_device.type == "cuda"
            and not importlib.util.find_spec("transformer_engine")
        ):
            log.info("Transformer Engine is not installed, so megatron-core uses its plain PyTorch layers.")
        return World(running_rank(), self.timeout)

    def setup_distributed(self) -> None:
        reset_seed()
        self.set_world_ranks()
        setting_up.join_processes(self)

    def _on_this_device(self) -> AbstractContextManager[None]:
        return cpu.stand_in() if self.root_device.type == "cpu" else nullcontext()

    def teardown(self) -> None:
        # The model stays on its device, where its gradient buffers are, so that it can still be saved.
        self._active.close()
        if self.accelerator is not None:
            self.accelerator.teardown()

    # The model

    @property
    def _chunks(self) -> list[Chunk]:
        return as_list(model_of(self._module)[1])

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return nullcontext()  # megatron-core places its own parameters

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with super().model_sharded_context(), seeded_for_building():
            yield

    def built_for(self) -> object:
        return self.name, state.cp_group(), getattr(self.precision_plugin, "dtype", None)  # One group stands for all.

    def set_up_model(self, trainer: pl.Trainer) -> None:
        module, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        model = model_of(module)[1]
        precision = self.precision_plugin
        assert isinstance(precision, MegatronPrecision)
        if (dtype := as_list(model)[0].config.params_dtype) is not precision.dtype:
            raise ValueError(
                f"The model's config has params_dtype={dtype}, and the Trainer has precision='{precision.precision}'."
            )
        if self.accelerator is not None:
            self.accelerator.setup(trainer)
        self.model_to_device()
        ddp_config = default_ddp_config(self._chunks, self.distributed_optimizer)
        frozen = [value for value in vars(module).values() if isinstance(value, Frozen)]
        step_cuts = cuts(options.data_step_of(module))
        schedule = Schedule(self._chunks, step_cuts, ddp_config if fitting else None, frozen)
        self.run_steps_on(schedule)
        if fitting:
            if trainer.checkpoint_callbacks:
                sharded.check_names(self._chunks, self._world)
            self.setup_optimizers(trainer)
            precision.adopt(self.optimizers[0], schedule.ddp, self.allows_update, options.hooks_see_gradients(module))
            self._updater = precision.updater

    def stepped_tensors(self) -> Mapping[Tensor, Tensor]:
        return {part.parameter: part.stepped for part in self._updater.parts if part.stepped is not None}

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        prefix = model_of(self._module)[0] + "."
        return {key: value for key, value in self._module.state_dict().items() if not key.startswith(prefix)}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}  # it goes into the shards

    def named_weights(self) -> Iterable[tuple[str, Tensor]]:
        return (item for chunk in self._chunks for item in chunk.named_parameters())

    def model_settings(self) -> Settings:
        return sharded.settings_of(self._chunks)

    def note_dtype_of_training(self) -> None:
        if isinstance(model := model_of(self._module)[1], ModelChunks):
            model.trained_in = self._chunks[0].config.params_dtype

    def write_shards(self, checkpoint: Checkpoint, folder: Path) -> Checkpoint:
        state.check_groups_last(self._chunks[0])
        updater = self._updater if checkpoint.get("optimizer_states") else None
        with self._on_this_device():  # it may be called after fit has returned
            common = sharded.save(folder, self._chunks, updater, self._world)
        trained_in = getattr(model_of(self._module)[1], "trained_in", None)
        return checkpoint | {KEY: checkpoint[KEY] | {"optimizer": common, "trained_in": trained_in}}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self._saved.shards is not None
        if strict and (odd := self.lightning_module_state_dict().keys() ^ checkpoint["state_dict"].keys()):
            raise ResumeError(f"The checkpoint and the module differ in {sorted(odd)}.")
        self.check_shards()
        wanted = sharded.shapes_of(self._chunks, self._world)
        self.check_same_model(sharded.saved_shapes(self._saved.metadata()), wanted, strict)
        sharded.load_weights(self._saved.shards, self._chunks, strict)
        self._module.load_state_dict(checkpoint["state_dict"], strict=False)
        if isinstance(model := model_of(self._module)[1], ModelChunks):
            model.trained_in = checkpoint[KEY]["trained_in"]

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._saved.shards is not None
        common = checkpoint[KEY]["optimizer"]
        sharded.load_optimizer(self._saved.shards, self._chunks, self._updater, common, self._world)


def model_of(module: pl.LightningModule) -> tuple[str, nn.Module]:
    """The name and value of the module's Megatron model."""
    found = [(name, child) for name, child in module.named_children() if _is_model(child)]
    if len(found) != 1:
        raise ValueError(
            f"{type(module).__name__} must hold one Megatron model, and holds {len(found)}. Build it in "
            "configure_model(): self.model = ModelChunks(build). A second one goes into Frozen(...)."
        )
    inside = {id(parameter) for chunk in as_list(found[0][1]) for parameter in chunk.parameters()}
    if outside := [name for name, p in module.named_parameters() if p.requires_grad and id(p) not in inside]:
        raise options.refuse(
            f"the parameter '{outside[0]}' outside the model", "nothing would reduce its gradient; move it in"
        )
    return found[0]


def _is_model(child: nn.Module) -> bool:
    return isinstance(child, ModelChunks) or hasattr(child, "set_input_tensor")
