"""What differs between the megatron-core releases that are supported (0.16 to 0.21)."""

from __future__ import annotations

import importlib
import queue
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

# The globals of `parallel_state` behind the DP getters. 0.21 reads the second of each pair.
DP_GROUPS = ("_DATA_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP_WITH_GTP_REMAT")
DP_CP_GROUPS = ("_DATA_PARALLEL_GROUP_WITH_CP", "_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT")


def saving_in_this_process() -> AbstractContextManager[Any]:
    """For a queue, 0.16 starts a process that runs the user's script again. A blocking save needs none."""
    try:
        writer = importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
    except ModuleNotFoundError:
        return nullcontext()
    return patch.object(writer, "_get_write_results_queue", queue.Queue, create=True)
