"""What a rank runs when it is short of data, so that every collective inside the model still meets."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from nemo_datastep import live


@contextmanager
def filling(models: Iterable[nn.Module], scope: live.Scope) -> Iterator[live.Scope]:
    """What the body runs stands in for a batch that the rank lacks. It leaves no trace in the models' statistics."""
    modules = (module for model in models for module in model.modules())
    norms = [module for module in modules if getattr(module, "track_running_stats", False)]
    statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    with live.inside(dataclasses.replace(scope, defers=True, is_filler=True)) as own_scope:
        yield own_scope
    for buffer, before in statistics:
        buffer.data.copy_(before)
