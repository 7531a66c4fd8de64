"""Hold a batch while the loader reads on."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import tree


def detached(batch: Any) -> Any:
    """A copy that stays as it is, should the loader refill the same dict or buffer for its next batch."""
    try:
        values = tree.leaves(batch, as_tensors=False, objects=False)
        return tree.rebuild(batch, {path: _copied(value) for path, value in values.items()})
    except BatchError:  # a container that cannot be rebuilt is the data step's to take or refuse
        return batch


def _copied(value: Any) -> Any:
    if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        # A DataLoader's workers and its pinning make new tensors, and an expanded one would grow.
        is_new = value.is_cpu and (value.is_shared() or value.is_pinned())
        return value if is_new or 0 in value.stride() else value.clone()
    return copy.copy(value) if isinstance(value, (list, np.ndarray)) else value
