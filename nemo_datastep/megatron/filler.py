"""A pipeline stage's filler."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_datastep.feed.world import World
from nemo_datastep.megatron import compat
from nemo_datastep.megatron.chunks import Chunk
from nemo_datastep.running.filler import filling
from nemo_datastep.running.lending import Call, borrowed_calls, lending_calls
from nemo_datastep.running.loss import no_loss
from nemo_datastep.running.microbatches import Forward, Microbatch
from nemo_datastep.step import names


class StageFiller:
    """Calls a chunk again as the forward step last did, with a weight of 0. The forward step does not see it.

    On a rank that has had no batch yet, the first calls come from the process `lender`, which has this one among its
    `borrowers`. Multi-token prediction adds a loss of its own, which is taken away here. `moe.py` sees to the routers'.
    """

    def __init__(self, chunk: Chunk, world: World, device: torch.device) -> None:
        self.model, self._world, self._device = chunk, world, device
        self.microbatch: Microbatch | None = None  # the last one, or one that was borrowed
        self.lender: int | None = None
        self.borrowers: list[int] = []
        self._calls: list[Call] = []

    @contextmanager
    def learning_from(self, microbatch: Microbatch) -> Iterator[None]:
        def note(_: Chunk, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            self._calls.append(Call.being_made(0, args, kwargs, self._device.type))

        self.microbatch, self._calls = microbatch, []
        borrowers, self.borrowers = self.borrowers, []
        with (
            self.model.register_forward_pre_hook(note, prepend=True, with_kwargs=True),
            lending_calls([self.model], borrowers, self._world, self._device.type),
        ):
            yield

    def run(self, forward: Forward, received: list[Tensor]) -> Tensor:
        """What the stage passes on. Every parameter gets a gradient, of zero."""
        assert self.microbatch is not None
        with ExitStack() as stack:
            for model in self.model.modules():
                if isinstance(model, GPTModel) and model.config.mtp_num_layers:
                    stack.enter_context(model.register_forward_pre_hook(_without_targets, with_kwargs=True))
                    stack.enter_context(compat.without_nan_in_the_mtp_log())
            stack.enter_context(filling([self.model], self.microbatch.scope))
            outputs = [self._repeat(call) for call in self._next_calls()]
            # A step that goes round the chunk's own call shows none. Only experts meet other DP ranks in evaluations.
            if not outputs and (torch.is_grad_enabled() or self.model.config.num_moe_experts):
                outputs = [forward(self.model, self.microbatch)]
        zero = no_loss([received, [p for p in self.model.parameters() if p.requires_grad]])
        if self.microbatch.scope.rank.is_last:
            return zero + no_loss(outputs)
        if not outputs:
            return zero.to(self.model.config.pipeline_dtype).view(1, 1, 1).clone()
        assert isinstance(outputs[-1], Tensor)
        return outputs[-1] + zero.to(outputs[-1].dtype)

    def _next_calls(self) -> Iterator[Call]:
        if self.lender is None:
            yield from self._calls
            return
        lender, self.lender = self.lender, None
        for call in borrowed_calls(lender, self._world, self._device):
            self._calls.append(call)
            yield call

    def _repeat(self, call: Call) -> object:
        """Not in the call's gradient mode: one from an evaluation must give the schedule something to derive."""
        with torch.autocast(self._device.type, call.autocast, enabled=call.autocast is not None):
            return self.model(*call.args, **call.kwargs)


def _without_targets(
    _: Chunk, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    labels = kwargs.get("labels", args[4] if len(args) > 4 else None)
    return args, kwargs | ({names.WEIGHTS: torch.zeros_like(labels).float()} if isinstance(labels, Tensor) else {})
