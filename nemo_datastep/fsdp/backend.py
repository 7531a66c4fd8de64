"""Run a step's microbatches one after the other through a model that FSDP2 shards."""

from __future__ import annotations

import dataclasses
import gc
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from nemo_datastep import live
from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.randomness import mix, run_seed
from nemo_datastep.feed.world import World
from nemo_datastep.fsdp import precision
from nemo_datastep.running import fsdp_internals
from nemo_datastep.running.backend import Finish
from nemo_datastep.running.filler import filling
from nemo_datastep.running.lending import borrowed_calls, lead_to, lending_calls, tensors_in
from nemo_datastep.running.loss import no_loss
from nemo_datastep.running.microbatches import Forward, Microbatch, Prepared
from nemo_datastep.transformers import origin
from nemo_datastep.transformers.attention import check_attends_over_cp


class Accumulation:
    """`holder` is the model, or holds it."""

    fillers = ()  # A rank that is short of data makes a peer's calls, and needs no batch for that.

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
        self.world = World(self.ranks[0])
        self.vocab_size = getattr(getattr(self._model, "config", None), "vocab_size", None)
        self._is_training = False
        self._all_models: list[nn.Module] = []

    def begin_training(self, autocast: torch.dtype | None) -> None:
        """Refuse a precision in which the model would not learn, and note what saving it will need."""
        dtypes = precision.compute_dtypes(self._model, autocast)
        precision.check_trainable(self._model, dtypes)
        origin.note_training(self._model, dtypes)
        self._is_training = True

    def seed(self, step: int) -> None:
        torch.manual_seed(mix(run_seed(), "step", step, self.world.rank.cp, self.world.rank.dp))

    def proposal(self, prepared: Prepared) -> list[int]:
        return []

    def run(self, prepared: Prepared, counts: list[int], maxima: list[int], forward: Forward, finish: Finish) -> None:
        training, microbatches = torch.is_grad_enabled(), prepared.by_chunk[0]
        if training and not self._is_training:  # In a plain loop, nothing has said so before.
            is_autocast = torch.is_autocast_enabled(self.device.type)
            self.begin_training(torch.get_autocast_dtype(self.device.type) if is_autocast else None)
        if training:
            self._holder.zero_grad(set_to_none=True)
        peers = self._prepare_lending() if min(counts) < max(counts) else []
        lender = counts.index(max(counts))
        for slot in range(max(counts)):
            if slot >= len(microbatches):
                self._fill(peers[lender])
                continue
            idle = [peers[dp] for dp, count in enumerate(counts) if count <= slot]
            self._run_one(microbatches[slot], forward, finish, idle if self.world.rank.dp == lender else [])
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

    def _run_one(self, microbatch: Microbatch, forward: Forward, finish: Finish, borrowers: list[int]) -> None:
        with live.inside(microbatch.scope):
            with lending_calls(self._all_models, borrowers, self.world, self.device.type) as outputs:
                total = finish(forward(self._model, microbatch), microbatch)
            if not torch.is_grad_enabled():
                return
            # A backward pass through a call that the loss does not use would wait for collectives that never come.
            is_used = lead_to(total, tensors_in(outputs)) if borrowers else []
            for borrower in borrowers:
                self.world.send(is_used, borrower)
            outputs.clear()  # They may hold the logits, which the backward pass frees.
            total.backward()

    def _fill(self, lender: int) -> None:
        outputs = []
        with filling(self._all_models, live.Scope(self.ranks[0])) as scope:
            for call in borrowed_calls(lender, self.world, self.device):
                scope.layout = call.layout
                outputs.append(call.repeat(self._all_models[call.model_number], self.device.type))
            if torch.is_grad_enabled():
                used = itertools.compress(tensors_in(outputs), self.world.receive(lender))
                no_loss(list(used)).backward()

    def _prepare_lending(self) -> list[int]:
        """Returns the DP peers' processes. Every sharded model meets other ranks, also one that the module hides."""
        if not self._all_models:
            if not set(fsdp_internals.all_sharded_modules()) <= set(self._holder.modules()):
                gc.collect()  # Calls name a model by its number, so no rank may count one that is no longer in use.
            self._all_models = _outermost(fsdp_internals.all_sharded_modules())
        return self.world.dp_peers()


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {inside for module in modules for child in module.children() for inside in child.modules()}
    return [module for module in modules if module not in inner]


def _sharded_model(holder: nn.Module) -> nn.Module:
    models = _outermost([module for module in holder.modules() if isinstance(module, FSDPModule)])
    trained = [model for model in models if any(p.requires_grad for p in model.parameters())]
    if len(found := trained or models) != 1:
        raise LayoutError(
            f"{type(holder).__name__} must hold one trained model that FSDP2 shards, and holds {len(found)}. Call "
            "fully_shard on its layers, and then on the model itself."
        )
    return found[0]
