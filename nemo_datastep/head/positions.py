"""The positions of a microbatch whose loss is wanted. They are found on the host, so nothing waits for the device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step.host import on_host, to_device
from nemo_datastep.step.share import Share, refuse


@dataclass(frozen=True, eq=False)
class Positions:
    """shape: of the rank's labels, [B, S].
    index: the positions among those B x S slots.
    labels: each position's target.
    weights: what each weighs, if their weighted sum is wanted.
    trained: how many weigh something. They come first.
    """

    shape: tuple[int, ...]
    index: Tensor
    labels: Tensor
    weights: Tensor | None
    trained: int

    @property
    def slots(self) -> int:
        return int(np.prod(self.shape))

    def select(self, values: Tensor) -> Tensor:
        """From [B, S, width] to [positions, width]."""
        rows = values.flatten(0, 1)
        if len(rows) != self.slots:
            raise BatchError(f"'labels' are {list(self.shape)}, and the model has run on {list(values.shape[:2])}.")
        return rows if self.trained == self.slots else rows.index_select(0, self.index)

    def spread(self, losses: Tensor) -> Tensor:
        """From [positions] to [B, S], with 0 in all other slots."""
        return losses.new_zeros(self.slots).index_copy(0, self.index, losses).view(self.shape)


def positions_of(share: Share, vocabulary: int, *, only_trained: bool, summed: bool) -> Positions:
    """Those that have a target or, with `only_trained`, those of them that weigh something."""
    labels, of_labels = share.targets_on_the_host()
    targets = on_host(labels).astype(np.int64).ravel()
    weights = on_host(of_labels).ravel()
    is_token = (targets >= 0) & (targets < vocabulary)
    is_trained = weights != 0
    if (is_trained & ~is_token).any():
        refuse(f"'labels' holds {targets[is_trained & ~is_token][0]}, and the vocabulary has {vocabulary} tokens.")

    trained = np.flatnonzero(is_token & is_trained)
    index = trained if only_trained else np.concatenate([trained, np.flatnonzero(is_token & ~is_trained)])
    return Positions(
        shape=tuple(labels.shape),
        index=to_device(index, share.device),
        labels=to_device(targets[index], share.device),
        weights=to_device(weights[index].astype(np.float32), share.device) if summed else None,
        trained=len(trained),
    )
