"""What a rank runs when it is short of data, so that every collective inside the model still meets."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.running.microbatches import Forward, Microbatch

Call = tuple[tuple[object, ...], dict[str, object]]


class Filler:
    """Calls a model again as the forward step last did. The forward step does not see it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.microbatch: Microbatch | None = None  # the last one, or one that was borrowed
        self._calls: list[Call] = []

    @contextmanager
    def learning_from(self, microbatch: Microbatch) -> Iterator[None]:
        def note(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            self._calls.append((tuple(map(_alone, args)), {name: _alone(value) for name, value in kwargs.items()}))

        self.microbatch, self._calls = microbatch, []
        with self.model.register_forward_pre_hook(note, prepend=True, with_kwargs=True):
            yield

    def outputs(self, forward: Forward) -> list[object]:
        """Of each call. They are to get a weight of 0."""
        assert self.microbatch is not None
        norms = [module for module in self.model.modules() if getattr(module, "track_running_stats", False)]
        statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
        with live.inside(dataclasses.replace(self.microbatch.scope, defers=True, is_filler=True)):
            outputs = [self.model(*args, **kwargs) for args, kwargs in self._calls]
            outputs = outputs or self.first_outputs(forward, self.microbatch)
        for buffer, before in statistics:
            buffer.data.copy_(before)
        return outputs

    def first_outputs(self, forward: Forward, microbatch: Microbatch) -> list[object]:
        """Before any call, only the forward step knows how to make one."""
        return [forward(self.model, microbatch)]


def _alone(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) else value
