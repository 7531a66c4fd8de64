"""`FSDP2Strategy`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import Optimizer

from nemo_datastep import live
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.world import World
from nemo_datastep.fsdp.backend import Accumulation
from nemo_datastep.lightning import internals, options, resuming
from nemo_datastep.lightning.stepping import StepStrategy
from nemo_datastep.running.processes import TIMEOUT
from nemo_datastep.step.data_step import cuts
from nemo_datastep.topology import Topology


class FSDP2Strategy(StepStrategy, ModelParallelStrategy):
    """Lightning's `ModelParallelStrategy` with context parallelism, and with the feed and steps of `MegatronStrategy`.

    The module calls `fully_shard` in `configure_model`, with `self.device_mesh["data_parallel"]`, which holds all
    ranks. Its `training_step(batch)` gets this rank's share of each microbatch, and returns (sum, count).
    """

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

    def join(self) -> World:
        internals.shard_over_all_ranks(self)
        ModelParallelStrategy.setup_environment(self)
        shape = self.topology.dp, self.topology.cp
        mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=("dp", "cp"))
        live.use_mesh(mesh)
        self._active.callback(live.use_mesh, None)
        return World(live.current_rank(), self.timeout)

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        self.run_steps_on(Accumulation(self._module, cuts(options.data_step_of(self._module))))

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
        loss = internals.run_closure(self.precision_plugin, self._module, optimizer, closure)
        optimizer.step() if self._steps.allows_update() else internals.note_update(optimizer)
        return loss

    def write_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path) -> None:
        with self._world.together():
            resuming.check_weights(self._module.named_parameters(), filepath)
        checkpoint[resuming.KEY] = resuming.gathered(self.progress, self.metrics, self._world)
        ModelParallelStrategy.save_checkpoint(self, checkpoint, filepath)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            self.resume_from(resuming.upgraded(checkpoint, os.fspath(checkpoint_path)))
        return checkpoint
