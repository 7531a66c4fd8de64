"""What the runner needs of whatever runs the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nemo_datastep.feed.world import World
from nemo_datastep.running.microbatches import Forward, Microbatch, Prepared
from nemo_datastep.topology import Rank

Finish = Callable[[object, Microbatch], Tensor]  # from the last stage's output to the sum to derive


class Filler(Protocol):
    """It runs a chunk again on the last `microbatch`. Before the first, it needs one of a DP peer's, and its calls."""

    microbatch: Microbatch | None
    lender: int | None
    borrowers: list[int]


class Backend(Protocol):
    """It has a rank for each of this process's chunks, and a filler if it repeats its own calls."""

    world: World
    device: torch.device
    ranks: list[Rank]
    vocab_size: int | None

    @property
    def fillers(self) -> Sequence[Filler]: ...

    def seed(self, step: int) -> None:
        """Dropout as a function of the step, so that a resumed run needs no saved generator."""

    def proposal(self, prepared: Prepared) -> list[int]:
        """Numbers whose maxima over all ranks `run` wants."""

    def run(self, prepared: Prepared, counts: list[int], maxima: list[int], forward: Forward, finish: Finish) -> None:
        """Unless gradients are off, replace them with those of the sum over all ranks. `counts` are the DP ranks'."""

    def gradients(self) -> Iterable[Tensor | None]:
        """This rank's part, as `run` leaves them."""

    def scale_gradients(self, scale: Tensor) -> None: ...

    def gradients_for_the_update(self) -> Iterable[Tensor | None]:
        """This rank's part, as the optimizer would now take them."""
