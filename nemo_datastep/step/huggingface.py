"""What a Hugging Face model works out from the whole row, and so must be worked out before the cut."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step.documents import Documents, from_positions
from nemo_datastep.step.field import IGNORE_INDEX


def shifted(labels: Tensor, documents: Documents | None) -> Tensor:
    """Each token's next label. The last token of a row or document has none."""
    result = labels.new_full(labels.shape, IGNORE_INDEX)
    result[:, :-1] = labels[:, 1:]
    if documents is not None:
        ends = torch.from_numpy(documents.lengths.cumsum() - 1).to(labels.device, non_blocking=True)
        result.view(-1).index_fill_(0, ends, IGNORE_INDEX)
    return result


def positions(shape: tuple[int, ...], documents: Documents | None) -> Tensor:
    """The positions that the model would assume: from 0 in each row or document, padding included."""
    rows, length = shape
    if documents is None:
        return torch.arange(length).repeat(rows, 1)
    starts = documents.lengths.cumsum() - documents.lengths
    return torch.from_numpy(np.arange(rows * length) - starts.repeat(documents.lengths)).view(shape)


def check_restarts(position_ids: Tensor, documents: Documents) -> None:
    restarts = from_positions(position_ids)
    if restarts is None:
        return
    inside = np.setdiff1d(restarts.lengths.cumsum(), documents.lengths.cumsum(), assume_unique=True)
    if len(inside):
        raise BatchError(
            f"'position_ids' restart at token {inside[0]}, where 'cu_seq_lens_q' has no boundary. "
            "Build both from the same documents."
        )
