"""The runner as a module that a plain loop calls once for each step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.randomness import OwnRandomness, mix, run_seed
from nemo_datastep.feed.steps import TrainStep, detached
from nemo_datastep.running.backend import Backend
from nemo_datastep.running.microbatches import DataStepFn, Microbatch
from nemo_datastep.running.runner import Loss, Outcome, Runner
from nemo_datastep.step.data_step import unwrap

Data = Iterator[Any] | Sequence[Iterator[Any]]
ForwardStep = Callable[[Any, Any], object]


class StepModule(nn.Module):
    def __init__(
        self, backend: Backend, data_step: DataStepFn, forward_step: ForwardStep, loss: Loss, checks: Checks | None
    ) -> None:
        super().__init__()
        self.forward_step, self.loss, self.ranks = forward_step, loss, backend.ranks
        self._runner, self._calls, rank = Runner(backend, data_step, checks or Checks()), 0, backend.world.rank
        # On the CPU, dropout draws from the generator that shuffles the data, and each stage by another amount.
        own = OwnRandomness(mix(run_seed(), "dropout", rank.pp, rank.cp, rank.dp), watched=False)
        self._randomness = nullcontext() if backend.device.type == "cuda" else own

    @property
    def data_step(self) -> DataStepFn:
        return self._runner.data_step

    @data_step.setter
    def data_step(self, step: DataStepFn) -> None:
        self._runner.data_step = step

    def forward(self, data: Data, microbatches: int = 1) -> Tensor:
        """Run up to `microbatches` batches from one iterator, or from one for each chunk.

        Returns the mean loss over all ranks' valid tokens, on every rank. Unless gradients are off, its
        gradient replaces each parameter's `.grad`; if it is not finite, `None` does. Raises `StopIteration`
        once no rank has a batch left.
        """
        outcome = self._run(data, microbatches, self.loss)
        if torch.is_grad_enabled():
            self._leave_gradients(self._runner.allows_update(outcome.is_finite, self._calls - 1))
        return outcome.loss

    @torch.no_grad()
    def predict(self, data: Data, microbatches: int = 1) -> list[Any]:
        """What `forward_step` returns for each microbatch on the last stage; an empty list elsewhere."""
        return self._run(data, microbatches, None).outputs

    def _leave_gradients(self, are_finite: bool) -> None:
        if not are_finite:
            self.zero_grad(set_to_none=True)

    def _run(self, data: Data, microbatches: int, loss: Loss | None) -> Outcome:
        iterators = list(data) if isinstance(data, (list, tuple)) else [data]
        if not all(isinstance(one, Iterator) for one in iterators) or len(iterators) not in (1, len(self.ranks)):
            raise TypeError("Pass an iterator, model(iter(loader), microbatches=4), or a list with one for each chunk.")
        if microbatches < 1:
            raise ValueError(f"microbatches must be 1 or more, not {microbatches}.")
        number, self._calls = self._calls, self._calls + 1
        try:
            items = [[detached(item) for item in itertools.islice(iterator, microbatches)] for iterator in iterators]
            if len(set(map(len, items))) > 1:
                raise BatchError("The chunks' iterators ended at different points. Each must yield every microbatch.")
            step = TrainStep(number, tuple(map(unwrap, items[0])))
        except Exception as error:
            step, items = TrainStep(number, error=error), [[]]
        opened = self._runner.open(step, items, f"Step {number}")
        self._runner.compare_ranks(opened, steps_compared=number)
        with self._randomness:
            return self._runner.run(opened, self._call_forward_step, loss)

    def _call_forward_step(self, chunk: nn.Module, microbatch: Microbatch) -> object:
        return self.forward_step(chunk, microbatch.batch)
