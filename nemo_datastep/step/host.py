"""Read small tensors on the host, and send small arrays to a device, without waiting for that device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Not an attribute of the tensor, which `torch.save` would write along.
_originals = WeakIdKeyDictionary()


def version(tensor: Tensor) -> int:
    """Goes up with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def remember(moved: Tensor, original: Tensor) -> None:
    _originals[moved] = original, version(moved)


def host_tensor(tensor: Tensor) -> Tensor:
    """What the step moved this tensor from, while it is unchanged; otherwise a copy, which waits."""
    if tensor.is_cpu:
        return tensor
    original, moved_at = _originals.get(tensor, (None, None))
    return original if moved_at == version(tensor) else tensor.cpu()


def on_host(tensor: Tensor) -> np.ndarray:
    tensor = host_tensor(tensor)
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # in a graph, or of a float type that NumPy lacks
        return tensor.detach().float().numpy()


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
