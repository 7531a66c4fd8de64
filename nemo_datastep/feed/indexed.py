"""A map-style `DataLoader` as a source: one order and one cursor. Passing a batch loads nothing."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

from torch.utils.data import DataLoader

from nemo_datastep.feed import fetching, fingerprint, migration, past, source
from nemo_datastep.feed.loaders import Loader, is_stateful, length_of
from nemo_datastep.feed.order import Order
from nemo_datastep.feed.randomness import OwnRandomness, mix
from nemo_datastep.feed.source import Fingerprint, Length, Marks, Shard, State, Turn

KIND = "map-style DataLoader"


@dataclass
class Cursor:
    """It is stored as a dict of these fields, so a change needs a new state version."""

    epoch: int = 0
    passed: int = 0  # batches of the epoch's order
    length: int | None = None
    first_mark: int | None = None
    sampler_state: State | None = None
    dataset_state: State | None = None  # the loader's "state", after it "read" so many batches of an epoch
    ahead: list[list[int]] | None = None  # [epoch, batches] that each rank of a migrated state had read
    past_reads: past.Past = field(default_factory=list)


class Indexed:
    plans_steps = False

    def __init__(self, loader: DataLoader[object], name: str, shard: Shard) -> None:
        self.name, self._given, self._shard, self._order = name, loader, shard, Order(loader, shard)
        self._has_state = is_stateful(loader.dataset)
        self.is_own = self.is_sharded = self._order.is_sharded or self._has_state
        self._at = Cursor()
        self._coming: Iterator[tuple[int, object]] | None = None  # numbers and indices, from the cursor on
        self._loader: Loader = None
        self._fetched: Iterator[object] | None = None  # this rank's batches, if the turns go on as `_expected`
        self._expected = Turn(0)
        self._read = 0  # from `_fetched`
        self._failure: Exception | None = None
        self._opened_at: tuple[int, int | None] | None = None  # the epoch, and its mark
        self._compared: list[tuple[int, object]] = []  # the batch whose first sample the ranks compare
        self._missed_epochs = False

    def load(self, positions: State, own: bool) -> None:
        self.close()
        self._at, self._failure, self.is_own, next_epoch = Cursor(), None, own or self.is_sharded, None
        if entry := positions.get(self.name):
            if migration.is_old(entry):
                divided = not self._order.is_sharded
                entry, next_epoch = migration.indexed(entry, self.name, KIND, self._shard, self.is_own, divided)
            self._at = Cursor(**source.position_in(entry, self.name, KIND, self._shard))
            self.is_own |= "ranks" in entry
        self._missed_epochs = bool(entry) and self._opened_at is None
        if next_epoch is not None:
            self.restart(next_epoch, self.is_own)

    def restart(self, epoch: int | None, own: bool) -> None:
        at = self._at
        if at.sampler_state is not None:
            # The next epoch depends on where the sampler stopped, and workers had it run ahead.
            rest = self._order.walk(at.epoch, at.passed, at.sampler_state).rest
            if any(True for _ in rest or ()):
                self._order.walk(at.epoch, at.passed, at.sampler_state)
        self._note_dataset_state()
        epoch = at.epoch + 1 if epoch is None else epoch
        ahead = at.ahead if at.ahead and [epoch, 0] < max(at.ahead) else None
        self._at = Cursor(epoch, dataset_state=at.dataset_state, ahead=ahead)
        if self._order.builds_on_reads:
            self._at.past_reads = past.extended(at.past_reads, at.epoch, at.passed, epoch)
        self.is_own, self._coming, self._fetched = own or self.is_sharded, None, None

    def open(self) -> None:
        at = self._at
        if self._coming is not None:
            return
        if self._missed_epochs:
            self._order.walk_again(past.reads_before(at.past_reads, at.epoch))
        length = self._order.length(at.epoch)
        source.check_unchanged(self.name, "batches an epoch", at.length if at.passed else None, length)
        rest, mark, at.sampler_state = self._order.walk(at.epoch, at.passed, at.sampler_state)
        source.check_same_start(self.name, at.epoch, at.first_mark, mark)
        if rest is None:
            raise source.ended_early(self.name, at.passed)
        at.length, at.first_mark, self._missed_epochs = length, mark, False
        numbered, first = itertools.tee(_not_read_before(enumerate(rest, at.passed), at.epoch, at.ahead))
        if self._opened_at is None:
            self._opened_at, self._compared = (at.epoch, mark), list(itertools.islice(first, 1))
        rank, size = self._lane
        (self._coming,) = itertools.tee((batch for batch in numbered if batch[0] % size == rank), 1)

    def read(self, turn: Turn) -> tuple[str, object] | None:
        is_mine = turn.owner == self._shard.rank
        if self.is_own and not is_mine:
            return None
        if self._failure is not None:
            raise self._failure  # a generator that has raised would now look finished
        if self.is_own:
            turn = Turn(turn.owner, self._shard.size, turn.is_skipped and not self._has_state)
        if turn.is_skipped or turn.owner != self._expected.owner:
            self._fetched = None
        try:
            batch = self._pass(turn, loads=is_mine and not turn.is_skipped)
        except source.NeedsMainThread:
            raise
        except Exception as error:
            self._failure = None if isinstance(error, StopIteration) else error
            raise
        self._expected = Turn((turn.owner + self._expected.stride) % self._shard.size, self._expected.stride)
        return (self.name, batch) if is_mine else None

    def save(self, positions: State) -> None:
        self._note_dataset_state()
        positions[self.name] = source.entry_for(KIND, dict(vars(self._at)), self._shard, self.is_own)

    def length(self, step: int) -> Length | None:
        if (length := self._order.length(self._at.epoch)) is None:
            return None
        if not self.is_own:
            return Length(len(range(self._at.passed, length, self._shard.size)), -(-length // self._shard.size))
        rank, size = self._lane
        whole = len(range(rank, length, size))
        return Length(max(whole - len(range(rank, self._at.passed, size)), 0), whole)

    def marks(self, reads: int) -> Marks:
        if self._opened_at is None or self._order.is_sharded or self._shard.size == 1:
            return {}
        epoch, mark = self._opened_at
        marks: Marks = {(self.name, "order", f"epoch {epoch}"): mark}
        marks[self.name, "dataset", "length"] = length_of(self._given.dataset)
        for number, indices in () if self._has_state else self._compared:
            marks[self.name, "dataset", f"{epoch} {number}"] = fetching.sample_checksum(self._given, indices, reads)
        return marks

    def fingerprints(self, again: bool = False) -> dict[str, Fingerprint]:
        count = length_of(self._given.dataset)
        if count is None or self._has_state:  # Reading a sample would change that state.
            return {}
        of_some = fetching.steady_checksum(self._given, fingerprint.seeded_sample(count))
        dp_rank = self._shard.rank if self.is_sharded else None
        name = self.name if dp_rank is None else f"{self.name} of DP rank {dp_rank}"
        return {name: Fingerprint(count=count, of_some=of_some, of_all=None, dp_rank=dp_rank)}

    def close(self) -> None:
        self._coming = self._loader = self._fetched = None

    @property
    def _lane(self) -> tuple[int, int]:
        """The batches that the cursor stops at: those whose number leaves this remainder by this divisor."""
        return (self._shard.rank, self._shard.size) if self.is_own and not self._order.is_sharded else (0, 1)

    def _pass(self, turn: Turn, loads: bool) -> object:
        assert self._coming is not None
        if loads and self._fetched is None and any(True for _ in copy.copy(self._coming)):
            self._fetch_from_here(turn)
        try:
            number, indices = next(self._coming)
        except StopIteration:
            self._note_dataset_state()
            self._fetched = None
            raise
        if not self._compared or self._compared[0][0] == number:
            self._compared = [] if turn.is_skipped else [(number, indices)]
        batch = None
        if loads and self._fetched is not None:
            seed = _seed(self._shard, self._order.is_sharded, self._at.epoch, number)
            with nullcontext() if self._given.num_workers else OwnRandomness(seed):
                if not (found := list(itertools.islice(self._fetched, 1))):
                    raise RuntimeError(f"'{self.name}' raised StopIteration while making batch {number}.")
            (batch,), self._read = found, self._read + 1
        self._at.passed = number + 1
        return batch

    def _fetch_from_here(self, turn: Turn) -> None:
        """Workers load ahead, so they are given the batches that will be this rank's if the stride holds."""
        assert self._coming is not None
        at, shard, is_sharded, self._read = self._at, self._shard, self._order.is_sharded, 0
        if self._given.num_workers:
            source.main_thread_only()
        if self._loader is None:
            self._loader = fetching.fetcher(self._given)
            if at.dataset_state is not None and self._has_state:
                self._loader.load_state_dict(copy.deepcopy(at.dataset_state["state"]))
                self._read = at.dataset_state["read"]
                if not at.passed:  # the state is the last epoch's
                    self._iterate(iter(()))
                    self._read = 0
        owners = itertools.count(turn.owner, turn.stride)
        mine = (batch for batch in copy.copy(self._coming) if next(owners) % shard.size == shard.rank)
        epoch = at.epoch
        self._iterate((_seed(shard, is_sharded, epoch, number), indices) for number, indices in mine)
        self._expected = turn

    def _iterate(self, requests: Iterator[fetching.Request]) -> None:
        # torchdata resumes by dropping as many requests as it had served.
        self._loader.sampler.pending = itertools.chain(itertools.repeat((0, None), self._read), requests)
        self._loader.generator.manual_seed(mix(_seed(self._shard, True, self._at.epoch, 0), "open"))
        self._fetched = iter(self._loader)

    def _note_dataset_state(self) -> None:
        if self._has_state and self._fetched is not None and self._failure is None:
            self._at.dataset_state = {"state": copy.deepcopy(self._loader.state_dict()), "read": self._read}


def _seed(shard: Shard, is_sharded: bool, epoch: int, number: int) -> int:
    return mix(shard.seed, epoch, number * shard.size + shard.rank if is_sharded else number)


def _not_read_before(
    batches: Iterator[tuple[int, object]], epoch: int, ahead: list[list[int]] | None
) -> Iterator[tuple[int, object]]:
    if ahead is None:
        return batches
    return (batch for batch in batches if [epoch, batch[0] // len(ahead)] >= ahead[batch[0] % len(ahead)])
