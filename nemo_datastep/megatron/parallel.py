"""`MegatronParallel`: a model's chunks, run by megatron-core's own schedules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from torch import Tensor, nn

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.randomness import OwnRandomness, mix, run_seed
from nemo_datastep.feed.steps import TrainStep, detached
from nemo_datastep.megatron.chunks import as_list
from nemo_datastep.megatron.gpt import gpt_forward_step
from nemo_datastep.megatron.loss import token_loss
from nemo_datastep.megatron.microbatches import DataStepFn, Microbatch
from nemo_datastep.megatron.runner import Loss, Outcome, Runner
from nemo_datastep.step.data_step import default_data_step, unwrap

Data = Iterator[Any] | Sequence[Iterator[Any]]


class MegatronParallel(nn.Module):
    """Runs one step of microbatches through this process's chunks: no pipeline, 1F1B or interleaved.

    data_step(dataloader_iter): this rank's share of the next batch.
    forward_step(chunk, batch): activations; on the last stage, whatever `loss` takes.
    loss(output, batch): (sum, count). The step's loss is the sum of sums over the sum of counts.
    checks: what is checked in the batches.

    It sets what it relies on in the chunks' config: per-token loss, and stages that tell each other
    their shapes. `trainable=False` spares the gradient buffers. `ddp` holds the chunks as
    megatron-core's `get_megatron_optimizer` takes them.
    """

    def __init__(
        self,
        chunks: nn.Module | Sequence[nn.Module],
        *,
        data_step: DataStepFn = default_data_step,
        forward_step: Callable[[Any, Any], Any] = gpt_forward_step,
        loss: Loss = token_loss,
        checks: Checks | None = None,
        ddp_config: DistributedDataParallelConfig | None = None,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        self.chunks = nn.ModuleList(as_list(chunks))
        self.forward_step, self.loss = forward_step, loss
        self._runner = runner = Runner(list(self.chunks), data_step, checks or Checks(), ddp_config, trainable)
        self.ddp, self.ranks, self._calls, rank = runner.ddp, runner.ranks, 0, runner.world.rank
        # On the CPU, dropout draws from the generator that shuffles the data, and each stage by another amount.
        own = OwnRandomness(mix(run_seed(), "dropout", rank.pp, rank.cp, rank.dp), watched=False)
        self._randomness = nullcontext() if runner.device.type == "cuda" else own

    def forward(self, data: Data, microbatches: int = 1) -> Tensor:
        """Run up to `microbatches` batches from one iterator, or from one for each chunk.

        Returns the mean loss over all ranks' valid tokens, on every rank. Unless gradients are off, its
        gradient replaces each parameter's `.grad`; if it is not finite, `None` does. Raises `StopIteration`
        once no rank has a batch left.
        """
        outcome = self._run(data, microbatches, self.loss)
        if not torch.is_grad_enabled():
            return outcome.loss
        if not self._runner.allows_update(outcome.is_finite, self._calls - 1):
            for replica in self.ddp:
                replica.zero_grad_buffer()  # megatron-core's optimizers read these
        elif not self.ddp[0].ddp_config.use_distributed_optimizer:
            for parameter in self.parameters():
                if parameter.requires_grad:
                    parameter.grad = parameter.main_grad.to(parameter.dtype)  # type: ignore[attr-defined]
        return outcome.loss

    @torch.no_grad()
    def predict(self, data: Data, microbatches: int = 1) -> list[Any]:
        """What `forward_step` returns for each microbatch on the last stage; an empty list elsewhere."""
        return self._run(data, microbatches, None).outputs

    def _run(self, data: Data, microbatches: int, loss: Loss | None) -> Outcome:
        iterators = list(data) if isinstance(data, (list, tuple)) else [data]
        if not all(isinstance(one, Iterator) for one in iterators) or len(iterators) not in (1, len(self.chunks)):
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
