"""Run a step's microbatches one after the other through a model that FSDP2 shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from nemo_datastep import live
from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.randomness import mix, run_seed
from nemo_datastep.feed.world import World
from nemo_datastep.running.backend import Finish
from nemo_datastep.running.filler import Filler
from nemo_datastep.running.loss import no_loss
from nemo_datastep.running.microbatches import Forward, Prepared
from nemo_datastep.transformers.attention import check_attends_over_cp


class Accumulation:
    """`holder` is the model, or holds it."""

    def __init__(self, holder: nn.Module, step_cuts: bool) -> None:
        rank, self._holder, self._model = live.current_rank(), holder, _sharded_model(holder)
        if rank.topology.tp > 1:
            raise LayoutError("Tensor parallelism is not supported beside FSDP2. Use a mesh of 'dp' and 'cp'.")
        if rank.topology.cp > 1 and step_cuts:
            check_attends_over_cp(self._model)
        for name, parameter in holder.named_parameters():
            is_everywhere = isinstance(parameter, DTensor) and parameter.device_mesh.size() == rank.topology.world_size
            if parameter.requires_grad and not is_everywhere:
                raise LayoutError(
                    f"'{name}' is not sharded over all {rank.topology.world_size} ranks, so its gradient would lack "
                    "some of them. Give fully_shard a mesh of all ranks, CP's too."
                )
        self.device = next(self._model.parameters()).device
        self.ranks = [dataclasses.replace(rank, device=str(self.device))]
        self.world, self.fillers = World(self.ranks[0]), [Filler(self._model)]
        self.vocab_size = getattr(getattr(self._model, "config", None), "vocab_size", None)

    def seed(self, step: int) -> None:
        torch.manual_seed(mix(run_seed(), "step", step, self.world.rank.cp, self.world.rank.dp))

    def proposal(self, prepared: Prepared) -> list[int]:
        return []

    def run(self, prepared: Prepared, counts: list[int], maxima: list[int], forward: Forward, finish: Finish) -> None:
        training, (filler,) = torch.is_grad_enabled(), self.fillers
        if training:
            self._holder.zero_grad(set_to_none=True)
        for microbatch in prepared.by_chunk[0]:
            with live.inside(microbatch.scope):
                with filler.learning_from(microbatch):
                    total = finish(forward(self._model, microbatch), microbatch)
                if training:
                    total.backward()
        for _ in range(max(counts) - len(prepared.by_chunk[0])):
            zero = no_loss(filler.outputs(forward))
            if training:
                zero.backward()
        for module in self._model.modules() if not training else ():
            if isinstance(module, FSDPModule):  # only a backward pass would free the gathered parameters
                module.reshard()

    def gradients(self) -> Iterator[Tensor]:
        return (p.grad.to_local() for p in self._holder.parameters() if isinstance(p.grad, DTensor))

    gradients_for_the_update = gradients

    @torch.no_grad()
    def scale_gradients(self, scale: Tensor) -> None:
        if gradients := list(self.gradients()):  # FSDP2 took the mean over the ranks
            torch._foreach_mul_(gradients, scale * self.world.rank.topology.world_size)


def _sharded_model(holder: nn.Module) -> nn.Module:
    def outermost(module: nn.Module) -> list[nn.Module]:
        return [module] if isinstance(module, FSDPModule) else [m for one in module.children() for m in outermost(one)]

    trained = [model for model in outermost(holder) if any(p.requires_grad for p in model.parameters())]
    if len(found := trained or outermost(holder)) != 1:
        raise LayoutError(
            f"{type(holder).__name__} must hold one trained model that FSDP2 shards, and holds {len(found)}. Call "
            "fully_shard on its layers, and then on the model itself."
        )
    return found[0]
