"""`FSDP2Strategy`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.optim import Optimizer

from nemo_datastep.checkpoints.files import KEY, Checkpoint
from nemo_datastep.checkpoints.matching import Settings
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.world import World
from nemo_datastep.fsdp import groups, shards, unsaved
from nemo_datastep.fsdp.backend import Accumulation
from nemo_datastep.fsdp.precision import USE_BF16
from nemo_datastep.lightning import options
from nemo_datastep.lightning.internals import loops, setting_up
from nemo_datastep.lightning.stepping import StepStrategy
from nemo_datastep.running.processes import TIMEOUT
from nemo_datastep.step.data_step import cuts
from nemo_datastep.topology import Topology
from nemo_datastep.transformers import origin

_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class _UnscaledMixedPrecision(MixedPrecision):
    """Lightning refuses to clip for a fused optimizer, which would unscale the gradients itself. bf16 scales none."""

    clip_gradients = Precision.clip_gradients


class FSDP2Strategy(StepStrategy, ModelParallelStrategy):
    """Lightning's `ModelParallelStrategy` with context parallelism, and with the feed and steps of `MegatronStrategy`.

    The module calls `fully_shard` in `configure_model`, with `self.device_mesh["data_parallel"]`, which holds all
    ranks. Its `training_step(batch)` gets this rank's share of each microbatch, and returns (sum, count).
    """

    name = "FSDP2Strategy"

    def __init__(
        self,
        *,
        cp: int = 1,
        dp: int | None = None,
        microbatches: int | Callable[[int], int] = 1,
        skip_steps: Sequence[int] = (),
        checks: Checks | None = None,
        prefetch: bool = True,
        resume_data: bool = True,
        timeout: timedelta = TIMEOUT,
    ) -> None:
        ModelParallelStrategy.__init__(self, tensor_parallel_size=1, timeout=timeout)
        self.configure(Topology(cp=cp), dp, microbatches, skip_steps, checks, prefetch, resume_data, False, timeout)
        self._gradients: list[tuple[Tensor, Tensor | None]] = []

    # Processes and the model

    def join(self) -> World:
        if (precision := self.precision_plugin.precision) in ("bf16-true", "16-true"):
            raise ValueError(
                f"FSDP2Strategy does not support precision='{precision}', which rounds the master weights and RoPE's "
                f"frequencies. {USE_BF16}"
            )
        if type(self.precision_plugin) is MixedPrecision and precision == "bf16-mixed":
            self.precision_plugin = _UnscaledMixedPrecision("bf16-mixed", self.precision_plugin.device)
        setting_up.join_for_fsdp2(self, lambda: groups.mesh_of_all_ranks(self.root_device.type))
        trainer = self._module.trainer
        rank = self._active.enter_context(groups.laid_out(self.topology, self.timeout, lambda: trainer.interrupted))
        return World(rank, self.timeout)

    def built_for(self) -> object:
        return self.name, dist.group.WORLD  # It is sharded over all ranks, at any CP size.

    def set_up_model(self, trainer: pl.Trainer) -> None:
        module, is_fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        unsaved.check_meta_tensors(module, is_resumed=bool(trainer.ckpt_path))
        ModelParallelStrategy.setup(self, trainer)
        self.model_settings()  # It notes the buffers as they were built.
        self._backend = Accumulation(module, cuts(options.data_step_of(module)))
        if is_fitting:
            self.note_dtype_of_training()  # It also refuses a precision in which the model would not learn.
        elif trainer.ckpt_path:
            self._load_weights()
        self.run_steps_on(self._backend)

    def stepped_tensors(self) -> Mapping[Tensor, Tensor]:
        return {parameter: parameter for group in self.optimizers[0].param_groups for parameter in group["params"]}

    # Steps

    def forward_context(self) -> AbstractContextManager[object]:
        return self.precision_plugin.forward_context()

    def training_step(self, *args: Any) -> Tensor:
        loss = super().training_step(*args)
        # Lightning zeroes the gradients between its step and its backward pass, and they are complete already.
        self._gradients = [(parameter, parameter.grad) for parameter in self._module.parameters()]
        self._module.zero_grad(set_to_none=True)
        return loss

    def backward(self, closure_loss: Tensor, *_: object, **__: object) -> Tensor:
        self.precision_plugin.pre_backward(closure_loss, self._module)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self._gradients = []
        return self.precision_plugin.post_backward(closure_loss, self._module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], object], *_: object, **__: object) -> object:
        loss = loops.run_closure(self.precision_plugin, self._module, optimizer, closure)
        if self.allows_update():
            optimizer.step()
        else:
            loops.note_update(optimizer)
        return loss

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False  # After it, Lightning would not pass `weights_only` on. The tensors still load after it.

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def named_weights(self) -> Iterable[tuple[str, Tensor]]:
        return self._module.named_parameters()

    def model_settings(self) -> Settings:
        return unsaved.settings_of(self._module)

    def note_dtype_of_training(self) -> None:
        self._backend.begin_training(_AUTOCAST_DTYPES.get(self.precision_plugin.precision))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}  # It goes into the shards.

    def write_shards(self, checkpoint: Checkpoint, folder: Path) -> Checkpoint:
        has_optimizer = bool(checkpoint.get("optimizer_states"))
        optimizer = shards.optimizer_state(self._module, self.optimizers[0]) if has_optimizer else None
        shards.save(folder, checkpoint["state_dict"], optimizer)
        index = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        return index | {KEY: index[KEY] | {"trained_in": origin.noted_dtypes(self._module)}}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """The weights load as late as under Lightning's own strategy, so that no hook initialises them afterwards."""
        self.check_shards()
        if self._saved.shards is not None and shards.has_optimizer(self._saved.metadata()):
            # Lightning resumes only a checkpoint with this key, which its own sharded ones lack.
            self._saved.checkpoint.setdefault("optimizer_states", [{}])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._load_weights()
        if (folder := self._saved.shards) is None:
            shards.load_whole_optimizer(checkpoint["optimizer_states"][0], self._module, self.optimizers[0])
        else:
            shards.load_optimizer(folder, self._saved.metadata(), self._module, self.optimizers[0])

    def _load_weights(self) -> None:
        saved, module = self._saved, self._module
        wanted = shards.shapes_of(get_model_state_dict(module))
        if saved.shards is None:
            weights = saved.checkpoint["state_dict"]
            self.check_same_model(shards.shapes_of(weights), wanted, module.strict_loading)
            shards.load_whole_weights(weights, module)
        else:
            metadata = saved.metadata()
            self.check_same_model(shards.saved_shapes(metadata), wanted, module.strict_loading)
            shards.load_weights(saved.shards, metadata, module)
        origin.note_training(module, saved.checkpoint[KEY]["trained_in"] or {})
