"""`document_sums`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.step.host import to_device
from nemo_datastep.step.sequence import all_gather
from nemo_datastep.step.share import Share


def document_sums(values: Tensor, batch: object) -> Tensor:
    """[documents]: the sum of this rank's per-token `values` over each document or row, without its padding.

    All CP ranks must call, and each gets the whole sums. It is differentiable.
    """
    part, cp_size = Share(batch).part, live.current_rank().topology.cp
    rows, found = part.rows, part.rows.documents
    if part.fault or (cp_size > 1 and part.layout is None):
        raise BatchError(part.fault or "Under CP, document_sums needs a batch that default_data_step cut.")
    lengths = np.full(rows.shape[0], rows.shape[1]) if found is None else found.lengths
    is_document = np.ones(len(lengths), dtype=bool) if found is None else found.real > 0  # not a row's left padding
    count = int(is_document.sum())
    numbers = np.where(rows.real(), (is_document.cumsum() - 1).repeat(lengths).reshape(rows.shape), count)
    own = to_device(part.cut(torch.from_numpy(numbers), count), values.device)
    if values.ndim != 2 or values.numel() != own.numel():
        raise BatchError(f"document_sums needs a value for each token, {list(own.shape)}, not {list(values.shape)}.")
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = values.new_zeros(count + 1).index_add(0, own.flatten(), values.flatten())[:count]
    return sums if cp_size == 1 else all_gather(sums[None], 0, live.cp_group()).sum(0)
