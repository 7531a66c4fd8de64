"""`FSDP2Parallel`."""

from __future__ import annotations

from torch import nn

from nemo_datastep.feed.checks import Checks
from nemo_datastep.fsdp.backend import Accumulation
from nemo_datastep.running.loop import ForwardStep, StepModule
from nemo_datastep.running.loss import token_loss
from nemo_datastep.running.microbatches import DataStepFn
from nemo_datastep.running.runner import Loss
from nemo_datastep.step.data_step import cuts, default_data_step
from nemo_datastep.transformers.causal_lm import causal_lm_step


class FSDP2Parallel(StepModule):
    """`MegatronParallel` for a model under `fully_shard`, in Fabric or a plain loop. Call `use_mesh` first."""

    def __init__(
        self,
        model: nn.Module,
        *,
        data_step: DataStepFn = default_data_step,
        forward_step: ForwardStep = causal_lm_step,
        loss: Loss = token_loss,
        checks: Checks | None = None,
    ) -> None:
        super().__init__(Accumulation(model, cuts(data_step)), data_step, forward_step, loss, checks)
        self.model = model
