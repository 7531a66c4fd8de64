"""`Frozen`."""

from __future__ import annotations

from typing import Any

from torch import nn

from nemo_datastep import live
from nemo_datastep.megatron.chunks import as_list
from nemo_datastep.megatron.gpt import gpt_forward_step
from nemo_datastep.running.loop import ForwardStep


class Frozen:
    """A second model that runs forward only, on every microbatch, before the trained one does.

    `step(chunk, batch)` is its forward step. It is no `nn.Module`, so it stays out of the optimizer and the
    checkpoints. Keep it as an attribute of the LightningModule, or give it to `MegatronParallel(frozen=[...])`.
    """

    def __init__(self, model: nn.Module, step: ForwardStep = gpt_forward_step) -> None:
        self.chunks, self.step = as_list(model.eval().requires_grad_(False)), step

    @property
    def output(self) -> Any:
        """What `step` returned for the running microbatch, on the last stage."""
        scope = live.current_scope()
        if scope is None or self not in scope.outputs:
            raise RuntimeError(
                "A Frozen model has an output only inside a step, where current_rank().is_last, and only if it is an "
                "attribute of the LightningModule itself or is in MegatronParallel(frozen=[...])."
            )
        return scope.outputs[self]
