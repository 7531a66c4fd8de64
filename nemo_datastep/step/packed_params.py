"""megatron-core's `PackedSeqParams` from a batch in any dialect."""

from __future__ import annotations

import functools
import importlib.metadata
from typing import TYPE_CHECKING

import numpy as np
import torch

from nemo_datastep.step.documents import Documents, cumulative
from nemo_datastep.step.host import remember, to_device
from nemo_datastep.step.share import Share

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams


def packed_seq_params(batch: object, *, causal: bool = False) -> PackedSeqParams | None:
    """The `PackedSeqParams` of a packed batch, with real and padded boundaries; `None` for a dense one.

    Several rows count as one long row, so give the model its tensors reshaped to [1, B * S].
    Causal attention never sees the padding that ends a document, so with `causal` it counts as part of it.
    That suits more attention kernels, and multi-token prediction in megatron-core 0.16 needs it.
    """
    share = Share(batch)
    found = share.part.documents
    return None if found is None else params_for(found, share.device, causal)


def params_for(found: Documents, device: torch.device, causal: bool) -> PackedSeqParams:
    from megatron.core.packed_seq_params import PackedSeqParams

    slots, tokens = found.lengths, found.real
    is_padded = not causal and not np.array_equal(slots, tokens)
    if is_padded and np.array_equal(slots[:-1], tokens[:-1]) and _overlooks_last_boundary():
        slots, tokens = np.append(slots, 0), np.append(tokens, 0)
    padded = _boundaries(slots, device)
    # Transformer Engine takes two tensors for a sign of padding, whatever their values.
    real = _boundaries(tokens, device) if is_padded else padded
    longest = int(slots.max())
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


def _boundaries(lengths: np.ndarray, device: torch.device) -> torch.Tensor:
    moved = to_device(on_host := torch.from_numpy(cumulative(lengths).astype(np.int32)), device)
    if moved is not on_host:
        remember(moved, on_host)  # for our attention, which plans on the host
    return moved


@functools.cache
def _overlooks_last_boundary() -> bool:
    """Up to 2.17, Transformer Engine looks for padding in all boundaries but the last."""
    try:
        major, minor = importlib.metadata.version("transformer_engine").split(".")[:2]
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) < (2, 18)
