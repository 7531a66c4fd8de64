"""What every kind of data offers to the feed, and how it stores its position.

A step is a row of turns, one for each microbatch and DP rank, and turn i is rank i mod DP's. Every rank walks all
of them. So a source that can pass a batch without loading it has one position, the same on all ranks. Any other
answers only this rank's turns, and its position is the rank's own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypedDict

from nemo_datastep.errors import ResumeError
from nemo_datastep.topology import Topology

START_ANEW = "To begin the data anew, pass resume_data=False to the strategy."

State = dict[str, Any]  # what goes into a checkpoint
Marks = dict[tuple[str, str, str], int | None]  # checksums by source, "order" or "dataset", and place

this_thread = threading.local()


@dataclass(frozen=True)
class Shard:
    """Which of `size` DP ranks this is. `divides=False` leaves all sharding to the loaders.

    keeps_order: packed samples are not shuffled, since their outputs are wanted in input order.
    """

    rank: int = 0
    topology: Topology = Topology()  # noqa: RUF009
    seed: int = 0
    divides: bool = True
    keeps_order: bool = False

    @property
    def size(self) -> int:
        return self.topology.dp


class Fingerprint(TypedDict):
    """What a dataset holds: its number of samples, and checksums of a seeded few and of all, where those are known.

    dp_rank: of the rank whose own the dataset is, if it is sharded already.
    """

    count: int
    of_some: int | None
    of_all: int | None
    dp_rank: int | None


class Turn(NamedTuple):
    """`stride` is how many turns on the source expects its next. In a skipped one, the batch is not needed.

    The rest is for sources that plan steps: whether the reader needs a row in every slot, and how many it
    accumulates.
    """

    owner: int
    stride: int = 1
    is_skipped: bool = False
    step: int = 0
    is_filled: bool = False
    accumulates: int = 1


class Piece(NamedTuple):
    """The tokens of a sample that are one document of a packed row.

    sample: the index of the dataset's item.
    member: which of the item's samples it is, unless the item is a sample itself.
    """

    sample: int
    start: int
    stop: int
    member: int | None = None


@dataclass(frozen=True)
class PackedStep:
    """This rank's rows of a planned step, what each holds, and figures and a checksum of the whole plan."""

    batches: list[object]
    pieces: list[list[Piece]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    mark: int = 0


class Length(NamedTuple):
    """Batches on the rank that gets the most: those left in this epoch, and those of a whole one.

    A source that plans steps counts those, and says how many a later epoch has, given it and its first step.
    """

    left: int
    whole: int
    steps_of: Callable[[int, int], int] | None = None


class Source(Protocol):
    """is_sharded: by its kind, it gives each rank other batches. is_own: its position is this rank's own.

    `own` asks for such a position, as a source needs that takes turns with a sharded one.
    """

    name: str
    is_sharded: bool
    is_own: bool
    plans_steps: bool  # then a turn is a whole step, and its batch a `PackedStep`

    def load(self, positions: State, own: bool) -> None:
        """Go to the position stored under this name, or to the beginning. Nothing is read."""

    def restart(self, epoch: int | None, own: bool) -> None:
        """Go to the beginning of the given epoch, or of the next."""

    def open(self) -> None:
        """Get ready to read, in the main thread. It may take long."""

    def read(self, turn: Turn) -> tuple[str, object] | None:
        """The batch and its source's name, if the turn is this rank's. Raises `StopIteration` at the epoch's end."""

    def save(self, positions: State) -> None: ...

    def length(self, step: int) -> Length | None: ...

    def marks(self, reads: int) -> Marks:
        """What all DP ranks must have alike. A sample has no checksum if it changes within `reads` reads."""

    def fingerprints(self, again: bool = False) -> dict[str, Fingerprint]:
        """By name, of the datasets in it that can be read by index. It may read samples, in the main thread.

        With `again`, it does so even if it knows what they were when the loader was made.
        """

    def close(self) -> None:
        """Let go of workers and buffers."""


class NeedsMainThread(Exception):
    """Reading ahead reached something that has to wait for the main thread. Nothing was lost."""


def main_thread_only() -> None:
    """Call before building or opening a loader, which may fork workers or run collectives."""
    if getattr(this_thread, "reads_ahead", False):
        raise NeedsMainThread


def entry_for(kind: str, position: State, shard: Shard, own: bool) -> State:
    return {"kind": kind} | ({"dp": shard.size, "ranks": {str(shard.rank): position}} if own else {"shared": position})


def position_in(entry: State, name: str, kind: str, shard: Shard) -> State:
    if entry["kind"] != kind:
        raise ResumeError(f"'{name}' was saved as a {entry['kind']}, and is a {kind} now. {START_ANEW}")
    return entry["shared"] if "shared" in entry else own_position(entry, name, shard)


def own_position(entry: State, name: str, shard: Shard) -> State:
    if entry["dp"] != shard.size:
        raise ResumeError(
            f"'{name}' was saved at dp={entry['dp']} and this run has dp={shard.size}. Its position is each DP rank's "
            "own, as that of a stream or of a sampler that shards itself is, and cannot be divided anew. Resume at "
            f"dp={entry['dp']}; tp, pp, cp and microbatches may change. {START_ANEW}"
        )
    if str(shard.rank) not in entry["ranks"]:
        raise ResumeError(
            f"This is DP rank {shard.rank}, and the state is rank {min(entry['ranks'])}'s. '{name}' has a position "
            "on each rank, so save a state for each."
        )
    return entry["ranks"][str(shard.rank)]


def check_unchanged(name: str, what: str, saved: int | None, now: int | None) -> None:
    if saved is not None and now != saved:
        raise ResumeError(
            f"'{name}' had {saved} {what} when it was saved and has {now} now, so the saved position means other "
            f"samples. Restore the loader as it was. {START_ANEW}"
        )


def check_same_start(name: str, epoch: int, saved: int | None, now: int | None) -> None:
    if saved is not None and now != saved:
        raise ResumeError(
            f"'{name}' begins epoch {epoch} with other samples than it did before, so going on from its position "
            "would repeat some and lose others. Restore its data and batch size, and seed it or give it state_dict "
            f"and load_state_dict. {START_ANEW}"
        )


def ended_early(name: str, read: int) -> ResumeError:
    return ResumeError(f"'{name}' ended before its saved position, batch {read}: the data has changed. {START_ANEW}")
