"""One loader, read with an exact position."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.background import main_thread_only
from nemo_datastep.feed.checks import fingerprints
from nemo_datastep.feed.dealing import Dealer, Shard, is_stateful, sampler_chain
from nemo_datastep.feed.randomness import OwnRandomness, mix
from nemo_datastep.feed.state import START_ANEW
from nemo_datastep.feed.twin import twin_of
from nemo_datastep.step import tree
from nemo_datastep.step.description import size_of

Positions = dict[str, dict[str, Any]]


@dataclass
class Position:
    """Where a source stands. It is saved as a dict of these fields, so a change needs a new state version."""

    epoch: int = 0
    read: int = 0
    ended: bool = False
    next_epoch: int | None = None  # a restart that has not begun yet
    length: int | None = None
    first_mark: int | None = None  # a checksum of the epoch's first batch, or of its indices
    loader_state: Any = None
    loader_state_at: int = 0  # `read` when `loader_state` was taken
    sampler_state: Any = None
    samples: int = 0
    tokens: int = 0


class Source:
    """Reads one epoch of a loader at a time, and can go back to any position that it saved.

    A map-style `DataLoader` skips by index, a loader with `state_dict` loads its state, and any other
    is read again up to the position. `rebuild` makes a new loader once a generator is used up.
    """

    def __init__(self, loader: Any, name: str, shard: Shard, rebuild: Callable[[], Any] | None = None) -> None:
        self.name = name
        self._given, self._rebuild = loader, rebuild
        self._shard = dataclasses.replace(shard, seed=mix(shard.seed, name))  # no two sources draw alike
        self._at = Position()
        self._loader: Any = None
        self._dealer: Dealer | None = None
        self._iterator: Iterator[Any] | None = None
        self._failure: Exception | None = None
        self._in_step = True  # whether the loader itself is known to stand at `_at`
        self._taken = 0  # from a one-shot iterator, which cannot go back
        self._untouched_state: Any = None
        self._was_opened = self._missed_epochs = False

    def length(self) -> int | None:
        """This rank's batches in an epoch, where that is known for sure."""
        self._build()
        if isinstance(getattr(self._loader, "dataset", None), IterableDataset):
            return None  # its length is wrong as soon as several workers each end with a partial batch
        sized = self._loader if self._dealer is None else self._dealer
        try:
            return len(sized) if isinstance(sized, Sized) else None
        except (TypeError, NotImplementedError):
            return None

    def order_marks(self) -> dict[tuple[str, int], int]:
        """A fingerprint of the order being dealt, which all DP ranks must share."""
        mark = self._dealer.order_mark if self._dealer is not None and self._dealer.deals else None
        return {} if mark is None else {(self.name, self._at.epoch): mark}

    def __next__(self) -> Any:
        if self._failure is not None:
            raise self._failure  # a generator that has raised would now look finished
        if self._at.next_epoch is not None:
            self._begin(self._at.next_epoch)
        if self._at.ended:
            raise StopIteration
        if self._iterator is None:
            self._open()
        try:
            batch = self._pull()
        except StopIteration:
            self._at.ended, self._iterator = True, None
            raise
        except Exception as error:
            self._failure = error
            raise
        if self._at.read == 1:
            self._snapshot()  # an epoch may end before anyone asks for its state
        samples, tokens = size_of(batch)
        self._at.samples += samples
        self._at.tokens += tokens
        return batch

    def restart(self, epoch: int | None = None) -> None:
        """Begin another epoch at the next read: the given one, or the one that follows."""
        self._at.next_epoch = self._at.epoch + 1 if epoch is None else epoch

    def save(self, positions: Positions) -> None:
        if self._iterator is not None and self._failure is None and self._at.read > self._at.loader_state_at:
            self._snapshot()
        positions[self.name] = dict(vars(self._at))

    def load(self, positions: Positions) -> None:
        saved = positions.get(self.name, {})
        if "members" in saved:
            raise ResumeError(f"'{self.name}' was saved as a RoundRobin of {saved['members']}, and is one loader now.")
        self.close()
        self._at = Position(**saved)
        self._failure, self._missed_epochs = None, bool(saved) and not self._was_opened

    def close(self) -> None:
        """Let go of workers and buffers. The next read opens the loader again."""
        self._loader = self._dealer = self._iterator = None
        self._in_step = False

    def _build(self) -> None:
        if self._loader is None:
            self._loader, self._dealer = twin_of(self._given, self._shard)

    def _begin(self, epoch: int) -> None:
        main_thread_only()
        self._build()
        at = self._at
        if not self._in_step and (at.loader_state is not None or at.sampler_state is not None):
            # The new epoch may depend on how the old one ended, so take the loader through that end.
            self._open()
            if at.ended and self._iterator is not None:
                next(self._iterator, None)
        if isinstance(self._given, Iterator):
            if not at.ended or self._rebuild is None:
                self._at = dataclasses.replace(at, next_epoch=None)  # it has no start to go back to
                return
            if self._taken:
                self._given, self._loader, self._taken = self._rebuild(), None, 0
        self._at = Position(epoch=epoch, samples=at.samples, tokens=at.tokens)
        self._iterator, self._in_step = None, True

    def _open(self) -> None:
        main_thread_only()
        self._build()
        at, target = self._at, self._at.read
        if self._missed_epochs and not is_stateful(self._loader) and not isinstance(self._given, Iterator):
            self._rehearse_epochs()
        self._was_opened, self._missed_epochs = True, False
        self._set_epoch(at.epoch)
        length = self.length()
        if target and at.length is not None and length != at.length:
            raise ResumeError(
                f"'{self.name}' had {at.length} batches an epoch on this rank when it was saved and has "
                f"{length} now, so the saved position means other samples. Restore the dataset and batch size, "
                "or begin the data anew with MegatronStrategy(resume_data=False)."
            )
        at.length = length
        start = self._restore()
        if start > target:
            raise ResumeError(f"'{self.name}' is an iterator that has gone past batch {target}. Pass a new one.")
        self._iterator = self._iterate(at.epoch)
        at.read, self._in_step = start, True
        try:
            while at.read < target:
                self._pull()
        except StopIteration:
            raise ResumeError(
                f"'{self.name}' ended after {at.read} batches, but its saved position is {target}: "
                "the data has changed."
            ) from None

    def _set_epoch(self, epoch: int) -> None:
        dataset = getattr(self._given, "dataset", None)
        for part in (self._given, *sampler_chain(self._given), dataset if self._dealer is None else None):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def _iterate(self, epoch: int) -> Iterator[Any]:
        seed = mix(self._shard.batch_seed(epoch, 0), "open")
        if self._loader is not self._given:
            self._loader.generator.manual_seed(seed)  # the workers' seeds
        with OwnRandomness(seed, watched=False):
            return iter(self._loader)

    def _rehearse_epochs(self) -> None:
        """Begin each past epoch once: one that shuffles in place, or with its own generator, builds on the last."""
        for epoch in range(self._at.epoch):
            self._set_epoch(epoch)
            if self._dealer is not None:
                self._dealer.rehearse(epoch)
            elif not getattr(self._loader, "num_workers", 0):  # workers begin each epoch from a new copy
                batches = self._iterate(epoch)
                with OwnRandomness(self._shard.batch_seed(epoch, 0), watched=False):
                    next(batches, None)

    def _restore(self) -> int:
        """Bring the loader as close to the position as it can come without reading, and say where."""
        at, start = self._at, self._taken
        if at.loader_state is not None:
            if not is_stateful(self._loader):
                raise ResumeError(f"'{self.name}' was saved with a state_dict, and this loader cannot load one.")
            self._loader.load_state_dict(copy.deepcopy(at.loader_state))
            start = at.loader_state_at
        elif self._loader is self._given and is_stateful(self._loader) and not at.epoch:
            if self._untouched_state is None:
                self._untouched_state = copy.deepcopy(self._loader.state_dict())
            elif not self._in_step:  # back to before the first read
                self._loader.load_state_dict(copy.deepcopy(self._untouched_state))
                start = 0
        if (dealer := self._dealer) is not None:
            dealer.epoch, dealer.first = at.epoch, at.sampler_state
            dealer.skip = 0 if is_stateful(self._loader) else at.read
            start = max(start, dealer.skip)
        return start

    def _pull(self) -> Any:
        at = self._at
        try:
            with OwnRandomness(self._shard.batch_seed(at.epoch, at.read)):
                batch = next(self._iterator)  # type: ignore[arg-type]
        except StopIteration as stop:
            if self._dealer is not None and self._dealer.dealt > at.read:
                raise RuntimeError(f"'{self.name}' raised StopIteration while making batch {at.read}.") from stop
            raise
        if self._dealer is not None or not at.read:
            self._check_start(self._dealer.order_mark if self._dealer is not None else _checksum(batch))
        at.read += 1
        if isinstance(self._given, Iterator):
            self._taken = at.read
        return batch

    def _check_start(self, mark: int | None) -> None:
        if self._at.first_mark not in (None, mark):
            raise ResumeError(
                f"'{self.name}' begins epoch {self._at.epoch} with other samples than it did before, so going on "
                "from its position would repeat some and lose others. Restore its data and batch size, and seed it or "
                f"give it state_dict and load_state_dict. {START_ANEW}"
            )
        self._at.first_mark = mark

    def _snapshot(self) -> None:
        if self._dealer is not None:
            self._at.sampler_state = self._dealer.first
        if is_stateful(self._loader):
            self._at.loader_state = copy.deepcopy(self._loader.state_dict())
            self._at.loader_state_at = self._at.read


def _checksum(batch: Any) -> int:
    # Floats are left out, since preprocessing may round them differently on another machine.
    # Stored states hold this number, so what goes into it must not change: no objects, no nested tensors.
    values = (value for value in tree.leaves(batch, objects=False).values() if isinstance(value, Tensor))
    whole = [value for value in values if not value.is_floating_point() and not value.is_nested]
    return mix(*fingerprints(whole).values())
