"""Find the training batches of a plain loop, Accelerate or the transformers Trainer.

Every pass over a loader is noted. The training one is being looped over when a model in training mode first
runs with gradients, or else was read last before the first backward. So a peek at a batch, a pass for
statistics or a first validation is not taken for it.
"""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
from wrapt import register_post_import_hook, wrap_function_wrapper

from nemo_datastep.feed.checks import Checks
from nemo_datastep.testing.captured import Request
from nemo_datastep.topology import Topology

_LOADERS = {
    "torch.utils.data": ["DataLoader"],
    "torchdata.stateful_dataloader": ["StatefulDataLoader"],
    "accelerate.data_loader": ["DataLoaderShard", "DataLoaderDispatcher"],
    "nemo_datastep.feed.resumable": ["Resumable"],
}


@dataclass
class Found:
    """The batches, and what the script says about how they are used."""

    batches: list[Any]
    source: str
    topology: Topology = field(default_factory=Topology)
    data_step: Any = None
    checks: Checks = field(default_factory=Checks)
    in_lightning: bool = False
    planned: tuple[list[int], dict[str, Any]] | None = (
        None  # the first packed step's lengths, and `plan_step`'s options
    )


Finish = Callable[[Found | str], NoReturn]


def take(batches: Iterator[Any], count: int, finish: Finish) -> list[Any]:
    """Copies, since the script or the loader may change a batch afterwards."""
    try:
        return [copy.deepcopy(batch) for batch in itertools.islice(batches, count)]
    except Exception as error:
        traceback.print_exc()
        finish(f"has a loader that failed with {type(error).__name__}.")


def _called_in_a_loop() -> bool:
    """Whether the code that is reading a batch can come back for another, which a peek cannot."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code, here = frame.f_code, frame.f_lasti
        if code.co_flags & inspect.CO_GENERATOR or Path(code.co_filename).parent == Path(__file__).parent:
            continue  # a progress bar's loop, or our own
        steps = list(dis.get_instructions(code))
        for number, step in enumerate(steps):
            jumps_back = step.opcode in dis.hasjrel + dis.hasjabs and step.argval <= here <= step.offset
            # From Python 3.12 on, handlers lie at a function's end, and jump back without looping.
            if jumps_back and not any(one.opname == "POP_EXCEPT" for one in steps[number - 4 : number]):
                return True
    return False


@dataclass(eq=False)
class _Pass:
    name: str
    iterator: Callable[[], Any]
    batches: list[Any] = field(default_factory=list)
    ended: bool = False
    in_a_loop: bool = False


class _Watched:
    def __init__(self, inner: Iterator[Any], watch: LoaderWatch) -> None:
        self._inner, self._watch = inner, watch
        self.record: _Pass

    def __iter__(self) -> _Watched:
        return self

    def __next__(self) -> Any:
        return self._watch.next_of(self.record, self._inner)

    def __len__(self) -> int:
        return len(self._inner)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class LoaderWatch:
    def __init__(self, request: Request, finish: Finish) -> None:
        self._request, self._finish = request, finish
        self._passes: list[_Pass] = []
        self._last_read: _Pass | None = None
        self._depth, self._stopped, self._pid = 0, False, os.getpid()
        for module, classes in _LOADERS.items():
            for name in classes:
                wrap = functools.partial(wrap_function_wrapper, name=f"{name}.__iter__", wrapper=self._iter)
                register_post_import_hook(wrap, module)
        torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        wrap_function_wrapper(torch.autograd, "backward", self._backward)

    def stop(self) -> None:
        self._stopped = True

    def next_of(self, record: _Pass, inner: Iterator[Any]) -> Any:
        try:
            with self._inside_loader():
                batch = next(inner)
        except StopIteration:
            record.ended = True
            raise
        record.in_a_loop, self._last_read = record.in_a_loop or _called_in_a_loop(), record
        if len(record.batches) < self._request.batches:
            record.batches.append(copy.deepcopy(batch))
        if self._active and self._passes.index(record) == self._request.loader:
            self._deliver(record)
        return batch

    def script_ended(self) -> NoReturn:
        if self._stopped:
            self._finish("made a Lightning Trainer, but ended without training with it.")
        if len(self._passes) == 1 and self._request.loader is None:  # a script that only reads
            self._deliver(self._passes[0])
        self._finish(f"ended without a training step. {self._choices()}")

    @property
    def _active(self) -> bool:
        return not self._stopped and not self._depth and os.getpid() == self._pid

    @contextmanager
    def _inside_loader(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _iter(self, original: Any, loader: Any, args: Any, kwargs: Any) -> Any:
        if not self._active:
            return original(*args, **kwargs)
        with self._inside_loader():
            watched = _Watched(original(*args, **kwargs), self)
        dataset = getattr(loader, "dataset", None)
        name = type(loader).__name__ + ("" if dataset is None else f" over {type(dataset).__name__}")
        watched.record = _Pass(name, weakref.ref(watched))
        self._passes.append(watched.record)
        return watched

    def _before_forward(self, module: torch.nn.Module, _: Any) -> None:
        trains = module.training and torch.is_grad_enabled()
        if self._active and trains and any(p.requires_grad for p in module.parameters()):
            # A model may also be tried on made-up input, or on a batch that was only peeked at.
            reading = [one for one in self._passes if one.in_a_loop and one.iterator() is not None and not one.ended]
            if len(reading) == 1 and self._request.loader is None:
                self._deliver(reading[0])
            if len(reading) > 1 and self._request.loader is None:
                self._finish(f"reads several loaders at once. {self._choices()}")

    def _backward(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if not self._active:
            return original(*args, **kwargs)
        if self._last_read is not None and self._request.loader is None:
            self._deliver(self._last_read)
        self._finish(f"began to train before it read the loader to capture. {self._choices()}")

    def _deliver(self, record: _Pass) -> NoReturn:
        if self._request.dp_rank:
            self._finish("is no Lightning script, so it runs as one process and has only DP rank 0.")
        watched, missing = record.iterator(), self._request.batches - len(record.batches)
        with self._inside_loader():
            more = take(watched._inner, missing, self._finish) if watched is not None and not record.ended else []
        self._finish(Found(record.batches + more, record.name))

    def _choices(self) -> str:
        if not self._passes:
            return "It never touched a DataLoader."
        listed = ", ".join(f"{number}: {one.name}" for number, one in enumerate(self._passes[:8]))
        return f"Pick a loader by its number ({listed})."
