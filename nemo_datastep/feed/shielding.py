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
from unittest.mock import patch

from torch.utils.data._utils import signal_handling

_SIGNALS_OF_THE_JOB = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_SECONDS_TO_END = 1.0
_runs: list[object] = []


@contextmanager
def shielding_workers() -> Iterator[None]:
    """Workers that start inside it ignore those signals. They still end with their loader, and with their parent.

    `worker_init_fn` reaches only the loaders that we build. This private function of torch 2.6 to 2.13 is called by
    every forked worker, also those of a loader inside the user's generator.
    """
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_shield() -> None:
        set_handlers()
        shield_this_worker()

    _end_workers_at_exit()
    _runs.append(None)
    try:
        with patch.object(signal_handling, "_set_worker_signal_handlers", set_handlers_and_shield):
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
