"""megatron-core's `PackedSeqParams` from a batch in any dialect."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.step import documents, tree
from nemo_datastep.step import field as names
from nemo_datastep.step.documents import Documents


def documents_of(batch: Any) -> tuple[Documents, torch.device] | None:
    """The documents of a batch, before or after the step, and the device that holds them."""
    values = tree.leaves(batch)
    by_name = {tree.name_of(path): value for path, value in reversed(values.items())}
    if keys := documents.boundary_keys(values):
        bounds = list(keys.values())
        return documents.from_boundaries(values, *_uncut_shape(by_name, bounds)), bounds[0].device
    # Stages that need no tokens or labels still have their keys.
    is_hf = "input_ids" in by_name and "labels" in by_name and "loss_mask" not in by_name
    positions = by_name.get("position_ids")
    if is_hf and by_name.get("attention_mask") is None and isinstance(positions, Tensor):
        found = documents.from_positions(positions) if positions.shape[:-1] == (1,) else None
        return (found, positions.device) if found else None
    return None


def _uncut_shape(by_name: dict[str, Any], bounds: list[Tensor]) -> tuple[int, int]:
    rows = len(bounds[0]) if bounds[0].ndim == 2 else 1
    end = max(int(documents.on_host(tensor).max(initial=0)) for tensor in bounds)
    for name in names.POSITIONS + names.TOKENS + names.TARGETS:
        tensor = by_name.get(name)
        if isinstance(tensor, Tensor) and tensor.ndim >= 2 and (name not in names.TARGETS or len(tensor) == rows):
            # After a cut the row is shorter than its boundaries, which then cover all of it.
            return rows, max(end, tensor.shape[-1 if name in names.POSITIONS else 1])
    return rows, end


def packed_seq_params(batch: Any) -> Any:
    """The `PackedSeqParams` of a packed batch, with real and padded boundaries; `None` for a dense one.

    Several rows count as one long row, so give the model its tensors reshaped to [1, B * S].
    """
    packed = documents_of(batch)
    return packed and params_for(*packed)


def params_for(found: Documents, device: torch.device) -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    real, padded = (_boundaries(lengths, device) for lengths in (found.real, found.lengths))
    longest = int(found.lengths.max())
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def _boundaries(lengths: np.ndarray, device: torch.device) -> Tensor:
    bounds = torch.from_numpy(documents.cumulative(lengths).astype(np.int32))
    return bounds.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else bounds.to(device)
