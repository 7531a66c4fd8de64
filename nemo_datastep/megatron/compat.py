"""What differs between the megatron-core releases that are supported (0.15 to 0.21)."""

from __future__ import annotations

import importlib
import multiprocessing.dummy
import queue
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

# The globals of `parallel_state` behind the DP getters. 0.21 reads the second of each pair.
DP_GROUPS = ("_DATA_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP_WITH_GTP_REMAT")
DP_CP_GROUPS = ("_DATA_PARALLEL_GROUP_WITH_CP", "_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT")


def saving_in_this_process() -> AbstractContextManager[Any]:
    """Give 0.16's checkpoint writer threads in place of processes, which a blocking save does not need.

    One of its processes would run the user's script again, and it waits for ever if another is killed.
    """
    try:
        writer = importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
    except ModuleNotFoundError:
        return nullcontext()
    if not hasattr(writer.FileSystemWriterAsync, "write_preloaded_data_multiproc"):
        return nullcontext()
    threads = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    return patch.multiple(writer, _get_write_results_queue=queue.Queue, mp=threads)
