"""What a rank runs when it is short of data, so that every collective inside the model still meets."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.megatron import compat
from nemo_datastep.megatron.chunks import Chunk
from nemo_datastep.megatron.gpt import gpt_forward_step
from nemo_datastep.megatron.loss import no_loss
from nemo_datastep.megatron.microbatches import Forward, Microbatch
from nemo_datastep.step.share import Share

Call = tuple[tuple[object, ...], dict[str, object]]


class Filler:
    """Calls a chunk again as the forward step last did, with a weight of 0. The forward step does not see it."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self.microbatch: Microbatch | None = None  # the last one, or one that was borrowed
        self._calls: list[Call] = []

    @contextmanager
    def learning_from(self, microbatch: Microbatch) -> Iterator[None]:
        def note(_: Chunk, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            self._calls.append((tuple(map(_alone, args)), {name: _alone(value) for name, value in kwargs.items()}))

        self.microbatch, self._calls = microbatch, []
        with self._chunk.register_forward_pre_hook(note, prepend=True, with_kwargs=True):
            yield

    def run(self, forward: Forward, received: list[Tensor]) -> Tensor:
        """What the stage passes on. Every parameter gets a gradient, of zero."""
        assert self.microbatch is not None
        chunk, scope = self._chunk, dataclasses.replace(self.microbatch.scope, defers=True, is_filler=True)
        with live.inside(scope), _leaving_no_trace(chunk):
            outputs = self._outputs(forward, self.microbatch)
            zero = no_loss([received, [p for p in chunk.parameters() if p.requires_grad]])
            if scope.rank.is_last:
                return zero + no_loss(outputs)
        if not outputs:
            return zero.to(chunk.config.pipeline_dtype).view(1, 1, 1).clone()
        assert isinstance(outputs[-1], Tensor)
        return outputs[-1] + zero.to(outputs[-1].dtype)

    def _outputs(self, forward: Forward, microbatch: Microbatch) -> list[object]:
        chunk = self._chunk
        if self._calls:
            return [chunk(*args, **kwargs) for args, kwargs in self._calls]
        if type(chunk) is GPTModel and (keys := Share(microbatch.batch).keys).has_ids and not keys.parent:
            return [gpt_forward_step(chunk, microbatch.batch)]
        # Only the forward step knows how to call this model. In an evaluation it may count what it is shown,
        # and only experts meet other DP ranks there.
        return [forward(chunk, microbatch)] if torch.is_grad_enabled() or chunk.config.num_moe_experts else []


def _alone(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) else value


@contextmanager
def _leaving_no_trace(chunk: Chunk) -> Iterator[None]:
    """Multi-token prediction adds a loss of its own, and a batch norm keeps statistics. `moe.py` sees to routers."""
    norms = [module for module in chunk.modules() if getattr(module, "track_running_stats", False)]
    statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    predicting = [module for module in chunk.modules() if isinstance(module, GPTModel) and module.config.mtp_num_layers]
    hooks = [model.register_forward_pre_hook(_without_targets, with_kwargs=True) for model in predicting]
    try:
        with compat.without_nan_in_the_mtp_log():
            yield
    finally:
        for hook in hooks:
            hook.remove()
        for buffer, before in statistics:
            buffer.data.copy_(before)


def _without_targets(_: Chunk, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
    labels = kwargs.get("labels", args[4] if len(args) > 4 else None)
    return args, kwargs | ({"loss_mask": torch.zeros_like(labels).float()} if isinstance(labels, Tensor) else {})
