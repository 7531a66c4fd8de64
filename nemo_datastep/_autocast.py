"""Autocast for operations that it does not know."""

from __future__ import annotations

import torch
from torch import Tensor


def as_autocast_would(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that autocast gives the inputs of a matrix product."""
    device = tensor.device.type
    is_cast = tensor.dtype is not torch.float64 and device != "meta" and torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast else tensor
