"""A pipeline stage's filler."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_datastep.megatron import compat
from nemo_datastep.megatron.chunks import Chunk
from nemo_datastep.megatron.gpt import gpt_forward_step
from nemo_datastep.running.filler import Call, Filler
from nemo_datastep.running.loss import no_loss
from nemo_datastep.running.microbatches import Forward, Microbatch
from nemo_datastep.step import names
from nemo_datastep.step.share import Share


class StageFiller(Filler):
    """Multi-token prediction adds a loss of its own, which is taken away here. `moe.py` sees to the routers'."""

    model: Chunk

    def run(self, forward: Forward, received: list[Tensor]) -> Tensor:
        """What the stage passes on. Every parameter gets a gradient, of zero."""
        assert self.microbatch is not None
        with ExitStack() as stack:
            for model in self.model.modules():
                if isinstance(model, GPTModel) and model.config.mtp_num_layers:
                    stack.enter_context(model.register_forward_pre_hook(_without_targets, with_kwargs=True))
                    stack.enter_context(compat.without_nan_in_the_mtp_log())
            outputs = self.outputs(forward)
        zero = no_loss([received, [p for p in self.model.parameters() if p.requires_grad]])
        if self.microbatch.scope.rank.is_last:
            return zero + no_loss(outputs)
        if not outputs:
            return zero.to(self.model.config.pipeline_dtype).view(1, 1, 1).clone()
        assert isinstance(outputs[-1], Tensor)
        return outputs[-1] + zero.to(outputs[-1].dtype)

    def first_outputs(self, forward: Forward, microbatch: Microbatch) -> list[object]:
        if type(self.model) is GPTModel and (keys := Share(microbatch.batch).keys).has_ids and not keys.parent:
            return [gpt_forward_step(self.model, microbatch.batch)]
        # In an evaluation the forward step may count what it is shown, and only experts meet other DP ranks there.
        is_needed = torch.is_grad_enabled() or self.model.config.num_moe_experts
        return super().first_outputs(forward, microbatch) if is_needed else []


def _without_targets(_: Chunk, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
    labels = kwargs.get("labels", args[4] if len(args) > 4 else None)
    return args, kwargs | ({names.WEIGHTS: torch.zeros_like(labels).float()} if isinstance(labels, Tensor) else {})
