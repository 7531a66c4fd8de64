"""Keep a loader's workers alive when the whole job is signalled, as terminals and SLURM do.

The ranks finish their step before they stop. A worker that died meanwhile would end its rank with an error, or leave
it waiting for the rest of a half-sent batch.
"""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import multiprocessing.connection
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any
from unittest.mock import patch

_SIGNALS_OF_THE_JOB = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_SECONDS_TO_END = 1.0
_runs: list[object] = []


@contextmanager
def shielding_workers() -> Iterator[None]:
    """Workers that start inside it ignore those signals. They still end with their loader, and with their parent.

    torch has no hook that runs before a worker's imports, which take seconds, or that reaches a loader inside the
    user's generator. So the signals are blocked as the process starts, which it inherits.
    """
    start = BaseProcess.start

    def start_shielded(process: Any) -> None:
        is_worker = getattr(process._target, "__name__", "") == "_worker_loop"  # torch's, or torchdata's
        # A fork server would hand the block on to all that it ever starts. Its workers shield themselves.
        is_from_server = (getattr(process, "_start_method", None) or multiprocessing.get_start_method()) == "forkserver"
        blocked = _SIGNALS_OF_THE_JOB if is_worker and not is_from_server else ()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    _end_workers_at_exit()
    _runs.append(None)
    try:
        with patch.object(BaseProcess, "start", start_shielded):
            yield
    finally:
        _runs.pop()


def is_shielding() -> bool:
    return bool(_runs)


def shield_this_worker() -> None:
    for number in _SIGNALS_OF_THE_JOB:
        signal.signal(number, signal.SIG_IGN)


@functools.cache
def _end_workers_at_exit() -> None:
    atexit.register(_end_daemons)


def _end_daemons() -> None:
    """Python is about to send its daemons SIGTERM and wait for them, which for a shielded one would be for ever."""
    daemons = [child for child in multiprocessing.active_children() if child.daemon]
    if not daemons:
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report each as a failure.
    for daemon in daemons:
        daemon.terminate()
    multiprocessing.connection.wait([daemon.sentinel for daemon in daemons], _SECONDS_TO_END)
    for daemon in daemons:
        daemon.kill()
