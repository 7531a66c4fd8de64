"""`MegatronParallel`: a model's chunks, run by megatron-core's own schedules."""

from __future__ import annotations

from collections.abc import Sequence

from megatron.core.distributed import DistributedDataParallelConfig
from torch import nn

from nemo_datastep.feed.checks import Checks
from nemo_datastep.megatron.chunks import as_list
from nemo_datastep.megatron.frozen import Frozen
from nemo_datastep.megatron.gpt import gpt_forward_step
from nemo_datastep.megatron.schedule import Schedule, default_ddp_config
from nemo_datastep.running.loop import ForwardStep, StepModule
from nemo_datastep.running.loss import token_loss
from nemo_datastep.running.microbatches import DataStepFn
from nemo_datastep.running.runner import Loss
from nemo_datastep.step.data_step import cuts, default_data_step


class MegatronParallel(StepModule):
    """Runs one step of microbatches through this process's chunks: no pipeline, 1F1B or interleaved.

    data_step(dataloader_iter): this rank's share of the next batch.
    forward_step(chunk, batch): activations; on the last stage, whatever `loss` takes.
    loss(output, batch): (sum, count). The step's loss is the sum of sums over the sum of counts.
    checks: what is checked in the batches.
    frozen: further models, which run forward only.

    It sets what it relies on in the chunks' config: per-token loss, and stages that tell each other
    their shapes. `trainable=False` spares the gradient buffers. `ddp` holds the chunks as
    megatron-core's `get_megatron_optimizer` takes them.
    """

    def __init__(
        self,
        chunks: nn.Module | Sequence[nn.Module],
        *,
        data_step: DataStepFn = default_data_step,
        forward_step: ForwardStep = gpt_forward_step,
        loss: Loss = token_loss,
        checks: Checks | None = None,
        ddp_config: DistributedDataParallelConfig | None = None,
        trainable: bool = True,
        frozen: Sequence[Frozen] = (),
    ) -> None:
        ddp_config = ddp_config or default_ddp_config(as_list(chunks))
        schedule = Schedule(as_list(chunks), cuts(data_step), ddp_config if trainable else None, frozen)
        super().__init__(schedule, data_step, forward_step, loss, checks)
        self.chunks, self.ddp = nn.ModuleList(as_list(chunks)), schedule.ddp

    def _leave_gradients(self, are_finite: bool) -> None:
        if not are_finite:
            for replica in self.ddp:
                replica.zero_grad_buffer()  # megatron-core's optimizers read these
        elif not self.ddp[0].ddp_config.use_distributed_optimizer:
            for parameter in self.parameters():
                if parameter.requires_grad:
                    parameter.grad = parameter.main_grad.to(parameter.dtype)  # type: ignore[attr-defined]
