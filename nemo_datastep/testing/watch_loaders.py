"""Find the training batches of a plain loop, Accelerate or the transformers Trainer.

Every pass over a loader is noted. The script is stopped where it begins to train, and the training pass is the one
that is open then. So a peek at a batch, a pass for statistics or a first validation is not taken for it.
"""

from __future__ import annotations

import copy
import functools
import os
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from wrapt import register_post_import_hook, wrap_function_wrapper

from nemo_datastep.feed.checks import BadValue, Checks
from nemo_datastep.feed.loaders import length_of
from nemo_datastep.step import tree
from nemo_datastep.testing.captured import Request
from nemo_datastep.testing.found import Finish, Found, ModelFacts, take

_LOADERS = {
    "torch.utils.data": ["DataLoader"],
    "torchdata.stateful_dataloader": ["StatefulDataLoader"],
    "accelerate.data_loader": ["DataLoaderShard", "DataLoaderDispatcher"],
    "nemo_datastep.feed.resumable": ["Resumable"],
}
_FORWARD_SECONDS = 10  # a large model on the CPU would not reach its backward pass in time


@dataclass(eq=False)
class _Pass:
    """`trained` and `evaluated` say how a model has run right after a batch of it was read."""

    loader: Iterable[object]
    iterator: Callable[[], _Watched | None]
    batches: list[object] = field(default_factory=list)
    ended: bool = False
    trained: bool = False
    evaluated: bool = False
    first_tensor: Callable[[], object] = lambda: None  # a weak reference

    @property
    def name(self) -> str:
        dataset = getattr(self.loader, "dataset", None)
        return type(self.loader).__name__ + ("" if dataset is None else f" over {type(dataset).__name__}")

    @property
    def is_open(self) -> bool:
        """Or it has ended, and the script has kept its batches."""
        return (self.first_tensor() if self.ended else self.iterator()) is not None


class _Watched:
    def __init__(self, loader: Iterable[object], inner: Iterator[object], watch: LoaderWatch) -> None:
        self.inner, self._watch, self.record = inner, watch, _Pass(loader, weakref.ref(self))

    def __iter__(self) -> _Watched:
        return self

    def __next__(self) -> object:
        return self._watch.next_of(self.record, self.inner)

    def __len__(self) -> int:
        return len(self.inner)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)


class LoaderWatch:
    def __init__(self, request: Request, finish: Finish) -> None:
        self._request, self._finish = request, finish
        self._passes: list[_Pass] = []
        self._read: list[_Pass] = []  # the one that was read last comes last
        self._running: dict[_Pass, Iterator[object]] = {}  # open passes, while a model runs with gradients on a batch
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._depth, self._stopped, self._pid = 0, False, os.getpid()
        for module, classes in _LOADERS.items():
            for name in classes:
                wrap_on_import(module, f"{name}.__iter__", self._iter)
        wrap_on_import("transformers.trainer", "Trainer.training_step", self._trainers_step)
        wrap_function_wrapper(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(lambda *_: self._begins_to_train())
        nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        signal.signal(signal.SIGALRM, lambda *_: self.stopped_in_a_step())

    def stop(self) -> None:
        self._stopped = True

    def next_of(self, record: _Pass, inner: Iterator[object]) -> object:
        if self._active:
            self._running = {}
            signal.alarm(0)
        try:
            with self._inside_loader():
                batch = next(inner)
        except StopIteration:
            record.ended = True
            raise
        self._read = [*(one for one in self._read if one is not record), record]
        if not record.batches:
            tensors = [leaf for leaf in tree.leaves(batch, as_tensors=False).values() if isinstance(leaf, torch.Tensor)]
            record.first_tensor = weakref.ref(tensors[0]) if tensors else record.first_tensor
        if len(record.batches) < self._request.batches:
            record.batches.append(copy.deepcopy(batch))
        if self._active and self._passes.index(record) == self._request.loader:
            self._deliver([record])
        return batch

    def stopped_in_a_step(self, crash: str | None = None) -> None:
        """A mocked model cannot run, and bad data may crash a real one. Neither is a reason to show no batch."""
        if self._active and self._running and self._request.loader is None:
            self._deliver(list(self._running), crash)

    def bad_value(self) -> str:
        """Of the pass that was read last, for a script that crashes before it trains, as in a first validation."""
        checks = Checks(vocab_size=ModelFacts.of(*self._models).vocab_size)
        for number, batch in enumerate(self._read[-1].batches if self._read else ()):
            try:
                checks.check_values(batch)
            except BadValue as error:
                return f" It was reading a {self._read[-1].name}, in whose batch {number}: {error}"
        return ""

    def script_ended(self) -> NoReturn:
        if self._stopped:
            self._finish("made a Lightning Trainer, but ended without training with it.")
        if self._read and self._request.loader is None:  # it only reads, or has no backward pass
            self._deliver(([one for one in self._read if one.trained] or self._read)[::-1])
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

    def _iter(self, original: Callable[[], Iterator[object]], loader: Iterable[object], *_: object) -> Iterator[object]:
        if not self._active:
            return original()
        with self._inside_loader():
            watched = _Watched(loader, original(), self)
        self._passes.append(watched.record)
        return watched

    def _before_forward(self, module: nn.Module, _: object) -> None:
        if not self._active or not self._read or next(module.parameters(), None) is None:
            return
        self._models.add(module)
        self._read[-1].evaluated |= not torch.is_grad_enabled()
        if torch.is_grad_enabled() and not self._running:
            self._read[-1].trained |= module.training
            # A crash would end the loop, and with it the iterator.
            iterators = {one: one.iterator() for one in self._candidates()}
            self._running = {one: watched.inner for one, watched in iterators.items() if watched is not None}
            signal.alarm(_FORWARD_SECONDS * module.training)

    def _trainers_step(self, original: Callable[..., object], trainer: Any, args: tuple, kwargs: dict) -> object:
        self._models.add(trainer.model)
        return self._backward(original, trainer, args, kwargs)

    def _backward(self, original: Callable[..., object], _: object, args: tuple, kwargs: dict) -> object:
        self._begins_to_train()
        return original(*args, **kwargs)

    def _begins_to_train(self) -> None:
        if not self._active:
            return
        if self._read and self._request.loader is None:
            self._deliver(self._candidates())
        self._finish(f"began to train before it read the loader to capture. {self._choices()}")

    def _candidates(self) -> list[_Pass]:
        passes = [one for one in self._read if one.trained or not one.evaluated] or self._read
        still_open = [one for one in passes if one.is_open]
        return sorted(still_open, key=lambda one: not one.ended) or passes

    def _deliver(self, candidates: list[_Pass], crash: str | None = None) -> NoReturn:
        """The last one, if all are passes over one loader."""
        self._stopped, record = True, candidates[-1]
        signal.alarm(0)
        if any(one.loader is not record.loader for one in candidates):
            self._finish(f"has several loaders that could be the training one. {self._choices()}")
        if self._request.dp_rank:
            self._finish("is no Lightning script, so it runs as one process and has only DP rank 0.")
        inner = watched.inner if (watched := record.iterator()) is not None else self._running.get(record)
        missing = self._request.batches - len(record.batches)
        more = [] if inner is None or record.ended else take(inner, missing, self._finish)
        facts = ModelFacts.of(*self._models)
        self._finish(Found(record.batches + more, record.name, look_at_model=lambda: facts, crash=crash))

    def _choices(self) -> str:
        if not self._passes:
            return "It never touched a DataLoader."
        loaders = [id(one.loader) for one in self._passes]
        listed = ", ".join(
            f"{number}: {one.name} of length {length_of(one.loader)}"
            if (first := loaders.index(id(one.loader))) == number
            else f"{number}: a later pass over {first}"
            for number, one in enumerate(self._passes[:8])
        )
        return f"Pick one with --loader NUMBER, or capture(loader=NUMBER) ({listed})."


def wrap_on_import(module: str, name: str, wrapper: Callable[..., object]) -> None:
    register_post_import_hook(functools.partial(wrap_function_wrapper, name=name, wrapper=wrapper), module)
