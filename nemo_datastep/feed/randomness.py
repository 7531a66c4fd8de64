"""Give a loader random numbers of its own.

A collate function that draws from the global generators must give the same batch on every TP, PP and CP
peer and after a resume, whatever else the process has drawn.
"""

from __future__ import annotations

import hashlib
import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch

from nemo_datastep.feed.draws import BeforeDraws

_agreed_seeds: list[int] = []


def own_seed() -> int:
    """The seed from `lightning.seed_everything`, else from `torch.manual_seed`, else 0."""
    given = torch.initial_seed()  # unless a user gave it, it has 64 random bits
    return int(os.environ.get("PL_GLOBAL_SEED", given if given < 2**32 else 0))


def run_seed() -> int:
    """The seed that all ranks share. `torch.manual_seed` often differs by rank, so it counts only once agreed."""
    if _agreed_seeds:
        return _agreed_seeds[-1]
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    return own_seed() if alone else int(os.environ.get("PL_GLOBAL_SEED", 0))


@contextmanager
def agreed_seed(seed: int) -> Iterator[None]:
    _agreed_seeds.append(seed)
    try:
        yield
    finally:
        _agreed_seeds.pop()


def mix(*parts: int | str) -> int:
    """A 63-bit seed that depends on all parts, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPU too


class HostState:
    """The state of Python's, NumPy's and torch's global generators at one moment."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self.torch = torch.default_generator.get_state()

    def restore(self, with_torch: bool = True) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        if with_torch:
            torch.default_generator.set_state(self.torch)

    def same_as(self, other: HostState) -> bool:
        return (
            self._python == other._python
            and self._numpy[2:] == other._numpy[2:]
            and self._numpy[1].tobytes() == other._numpy[1].tobytes()
            and torch.equal(self.torch, other.torch)
        )


class OwnRandomness:
    """Inside this context the global generators follow `seed`, going on where the last entry stopped.

    `drew` says that the last watched entry drew a number, and `draws` counts those. The generators are shared by
    all threads, so whoever reads ahead in one must know whether they are in use.

    Inside `drawing_only_after`, it swaps Python's and NumPy's generators as it is entered, and torch's only at the
    first draw, by `take_torchs_generator`. `_has_torch` says whether that one has been swapped, and must go back.
    """

    draws: ClassVar[int] = 0

    def __init__(self, seed: int, *, watched: bool = True) -> None:
        self.seed, self.watched, self.drew = seed, watched, False
        self._own: HostState | None = None

    def __enter__(self) -> None:
        self._outer, self._has_torch = HostState(), not _turn.must_wait
        if self._own is None:
            random.seed(self.seed)
            np.random.seed(self.seed % 2**32)
            self._own = HostState()
            self._own.torch = torch.Generator().manual_seed(self.seed).get_state()
        self._own.restore(self._has_torch)
        if not self._has_torch:
            _turn.entered.append(self)

    def __exit__(self, *_: object) -> None:
        before, self._own = self._own, HostState()
        assert before is not None
        if not self._has_torch:
            self._own.torch = before.torch
            _turn.entered.pop()
        self.drew = self.watched and not before.same_as(self._own)
        OwnRandomness.draws += self.drew
        self._outer.restore(self._has_torch)

    def take_torchs_generator(self) -> None:
        assert self._own is not None
        self._outer.torch, self._has_torch = torch.default_generator.get_state(), True
        torch.default_generator.set_state(self._own.torch)


class _Turn(threading.local):
    """While this thread must wait for torch's generator, `entered` are the contexts that have gone on without it."""

    def __init__(self) -> None:
        self.must_wait = False
        self.entered: list[OwnRandomness] = []


_turn = _Turn()


@contextmanager
def drawing_only_after(model_is_idle: threading.Event) -> Iterator[None]:
    """For a thread that reads while a model runs, which may draw from torch's global generator too.

    The thread leaves that generator alone until the loader first draws from it, and there waits for the model.
    """

    def wait_for_the_model() -> None:
        model_is_idle.wait()
        _turn.must_wait = False
        for randomness in _turn.entered:
            randomness.take_torchs_generator()
        _turn.entered.clear()

    _turn.must_wait = True
    try:
        with BeforeDraws(wait_for_the_model):
            yield
    finally:
        _turn.must_wait = False
