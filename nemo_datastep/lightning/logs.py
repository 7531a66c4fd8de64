"""Get numbers from the ranks that know them to the loggers of all ranks."""

from __future__ import annotations

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
from torchmetrics import Metric

from nemo_datastep import live
from nemo_datastep.feed.world import World
from nemo_datastep.lightning.options import refuse
from nemo_datastep.step.description import size_of


@dataclass
class _Call:
    stage: int
    value: Any
    weight: Any
    options: dict[str, Any]


class StepLogs:
    """Holds back `self.log` calls made inside a schedule, and makes them once on every rank after it.

    Often only the last stage logs. Rank 0's loggers would then see nothing, a checkpoint monitor
    would differ between ranks, and `sync_dist` would hang.
    """

    def __init__(self, module: pl.LightningModule, world: World) -> None:
        self._module, self._world = module, world
        self._calls: defaultdict[str, list[_Call]] = defaultdict(list)
        self._logged: set[str] = set()
        self.raw_batch: Any = None  # the microbatch being run, whose rows weigh a call without batch_size

    @contextmanager
    def held_back(self) -> Iterator[None]:
        vars(self._module)["log"] = self._record
        try:
            yield
        finally:
            del vars(self._module)["log"]

    def _record(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        if (scope := live.current_scope()) is not None and scope.is_filler:
            return
        rank = live.current_rank()
        options |= dict(zip(("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"), args, strict=False))
        if isinstance(value, Metric):
            if rank.topology.world_size > 1:
                raise refuse(f"logging the Metric '{name}' in a step", "log its sums with reduce_fx='sum'")
            type(self._module).log(self._module, name, value, **options)
        elif rank.tp == 0:
            weight = options.pop("batch_size", None)
            weight = (size_of(self.raw_batch)[0] or 1) if weight is None else weight
            value, weight = _copy_of(value), _copy_of(weight)  # They are read after the schedule.
            shared = {k: v for k, v in options.items() if k not in ("sync_dist", "sync_dist_group", "rank_zero_only")}
            self._calls[name].append(_Call(rank.stage, value, weight, shared))

    def has_calls(self) -> bool:
        return bool(self._calls)

    def release(self) -> None:
        _read_from_the_device([call for calls in self._calls.values() for call in calls])
        everyone = self._world.gather(dict(self._calls))
        for name in sorted({name for calls in everyone for name in calls}):
            calls = [call for calls in everyone for call in calls.get(name, [])]
            latest = max(call.stage for call in calls)
            calls = [call for call in calls if call.stage == latest]
            value, weight = _reduce(calls)
            self.log(name, value, batch_size=weight, **calls[0].options)

    def log(self, name: str, value: Any, **options: Any) -> None:
        """Log a value that is the same on all ranks. The first of a name wins, so the user's beats ours."""
        if name not in self._logged:
            self._logged.add(name)
            _quiet_sync_advice(name)
            self._module.log(name, value, **options)


def _copy_of(number: float | torch.Tensor) -> torch.Tensor:
    given = number.detach() if isinstance(number, torch.Tensor) else torch.tensor(number, dtype=torch.float64)
    return given.to(torch.float64, copy=True).reshape(())


def _read_from_the_device(calls: list[_Call]) -> None:
    """Turn their values and weights into floats, with one wait for all."""
    tensors = [tensor for call in calls for tensor in (call.value, call.weight) if not tensor.is_cpu]
    read = iter(torch.stack(tensors).tolist() if tensors else ())
    for call in calls:
        call.value = float(call.value) if call.value.is_cpu else next(read)
        call.weight = float(call.weight) if call.weight.is_cpu else next(read)


@functools.cache
def _quiet_sync_advice(name: str) -> None:
    warnings.filterwarnings("ignore", message=re.escape(f"It is recommended to use `self.log({name!r}"))


def _reduce(calls: list[_Call]) -> tuple[Any, Any]:
    how = calls[0].options.get("reduce_fx", "mean")
    how, weight = getattr(how, "__name__", how), sum(call.weight for call in calls)
    values = [call.value for call in calls]
    if how in ("sum", "max", "min"):
        return {"sum": sum, "max": max, "min": min}[how](values), weight  # type: ignore[operator]
    # A rank with nothing to count may have logged 0/0.
    return sum(call.value * call.weight / weight for call in calls if call.weight), weight
