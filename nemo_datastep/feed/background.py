"""Work done in a thread while a step computes, and the guard for work that must not be."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

_thread = threading.local()


class NeedsMainThread(Exception):
    """Background work reached something that has to wait for the main thread. Nothing was lost."""


def main_thread_only() -> None:
    """Call before building or opening a loader, which may fork workers or run collectives."""
    if getattr(_thread, "is_background", False):
        raise NeedsMainThread


class Background:
    """One thread, kept between steps, since a loader may hold objects that are bound to it."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None

    @contextmanager
    def running(self, work: Callable[[], None]) -> Iterator[None]:
        """Run `work` beside the body, and wait for it afterwards."""
        self._pool = self._pool or ThreadPoolExecutor(1, thread_name_prefix="nemo_datastep.prefetch")
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        future = self._pool.submit(_run, work, gpu)
        yield
        future.result()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def _run(work: Callable[[], None], gpu: int | None) -> None:
    if gpu is not None and torch.cuda.is_available():
        torch.cuda.set_device(gpu)  # a new thread starts on GPU 0
    _thread.is_background = True
    with suppress(NeedsMainThread):
        work()
