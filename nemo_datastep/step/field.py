"""`Field`: how one key of a batch is routed, cut and padded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nemo_datastep._values import hyperparameter
from nemo_datastep.topology import Rank

IGNORE_INDEX = -100
_PLACES = ("first", "last", "mtp", "all")


@hyperparameter
@dataclass(frozen=True)
class Field:
    """How one key is routed, cut and padded.

    on: the stages that need it: "first", "last", "mtp", "all", or a tuple of them. Others get `None`.
    seq_dim: the axis to cut under CP. `None` never cuts; "auto" goes by the key's name and shape.
    host: stay on the CPU.
    pad: the value for padding. By default labels get -100, positions keep counting, the rest gets 0.
    sequence: keys with the same name here share a length. An encoder's keys can have their own.
    """

    on: Any = "all"  # OmegaConf, which writes Lightning's hyperparameters, fails on a union with a tuple
    seq_dim: int | str | None = None
    host: bool = False
    pad: bool | int | float | None = None
    sequence: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.on, str):
            object.__setattr__(self, "on", tuple(self.on))  # YAML gives tuples back as lists
        if not self._places or any(place not in _PLACES for place in self._places):
            raise ValueError(f"Field(on={self.on!r}): use one of {_PLACES}, or a tuple of them.")
        if self.seq_dim not in (None, "auto") and type(self.seq_dim) is not int:
            raise ValueError(f"Field(seq_dim={self.seq_dim!r}): use an axis number, 'auto' or None.")

    @property
    def _places(self) -> tuple[str, ...]:
        return (self.on,) if isinstance(self.on, str) else self.on

    def needed_on(self, rank: Rank) -> bool:
        places = self._places
        at_an_end = ("first" in places and rank.is_first) or ("last" in places and rank.is_last)
        return at_an_end or "all" in places or ("mtp" in places and rank.has_mtp)
