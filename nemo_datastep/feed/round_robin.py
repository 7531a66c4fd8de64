"""`RoundRobin`, and the readers that stand behind any loader."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.dealing import Shard
from nemo_datastep.feed.randomness import OwnRandomness, mix
from nemo_datastep.feed.source import Positions, Source
from nemo_datastep.feed.state import live_shard, reader_is_one_ahead, seal, unseal

log = logging.getLogger("nemo_datastep")


def check_loader(loader: Any, owner: str) -> None:
    readable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__") or callable(loader)
    if not readable or isinstance(loader, (Mapping, str)):
        raise TypeError(f"{owner} needs an iterable of batches or a function that builds one, not {loader!r}.")


class RoundRobin:
    """Reads one batch from each loader in turn. One that ends leaves the rotation.

    `loaders` is a list, or a dict whose keys name them in the log. Each is an iterable of batches or a
    function that builds one. Iteration goes on where it stopped, and begins a new epoch after the end.
    """

    def __init__(self, loaders: list[Any] | dict[str, Any]) -> None:
        if not isinstance(loaders, (list, tuple, Mapping)) or not loaders:
            raise ValueError("RoundRobin needs a list of at least one loader: RoundRobin([first, second]).")
        named = loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders)
        self.loaders = {str(name): loader for name, loader in named}
        for name, loader in self.loaders.items():
            check_loader(loader, f"RoundRobin's loader {name}")
        self._shard: Shard | None = None
        self._reader: Reader | None = None
        self._positions: Positions = {}
        self._ended = False
        self._trained_state: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._trained_state is not None:
            self.load_state_dict(self._trained_state)
        if self._reader is None:
            self._shard = self._shard or live_shard()
            self._reader = Readers(self._shard).open(self, "rotation")
            self._reader.load(self._positions)
        if self._ended:
            self._reader.restart()
            self._ended = False
        one_ahead = reader_is_one_ahead()
        while True:
            self._trained_state = self._position() if one_ahead else None
            try:
                yield next(self._reader)
            except StopIteration:
                self._ended, self._trained_state = True, None
                return

    def state_dict(self) -> dict[str, Any]:
        return self._trained_state or self._position()

    def _position(self) -> dict[str, Any]:
        positions = dict(self._positions)
        if self._reader is not None:
            self._reader.save(positions)
        return seal("RoundRobin", self._shard or live_shard(), positions=positions, ended=self._ended)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shard = unseal(state, "RoundRobin", live_shard())
        self._positions, self._ended, self._trained_state = state["positions"], state["ended"], None
        if self._reader is not None and shard == self._shard:
            self._reader.load(self._positions)
        else:
            self._shard, self._reader = shard, None


class Rotation:
    """The reader behind a `RoundRobin`."""

    def __init__(self, name: str, members: list[Reader]) -> None:
        self.name, self._members = name, members
        self._turn = 0
        self._left: list[int] = []

    def __next__(self) -> Any:
        while len(self._left) < len(self._members):
            turn = self._turn
            try:
                found = [] if turn in self._left else [next(self._members[turn])]
            except StopIteration:
                found = []
                self._left.append(turn)
                log.info("Source '%s' has ended and leaves the rotation.", self._members[turn].name)
            self._turn = (turn + 1) % len(self._members)
            if found:
                return found[0]
        raise StopIteration

    def length(self) -> None:
        return None

    def order_marks(self) -> dict[tuple[str, int], int]:
        return {key: mark for member in self._members for key, mark in member.order_marks().items()}

    def restart(self, epoch: int | None = None) -> None:
        self._turn, self._left = 0, []
        for member in self._members:
            member.restart(epoch)

    def save(self, positions: Positions) -> None:
        positions[self.name] = {"members": self._names(), "turn": self._turn, "left": list(self._left)}
        for member in self._members:
            member.save(positions)

    def load(self, positions: Positions) -> None:
        saved = positions.get(self.name, {"members": self._names(), "turn": 0, "left": []})
        if saved.get("members") != self._names():
            raise ResumeError(
                f"'{self.name}' was saved with the sources {saved.get('members', [self.name])} and now has "
                f"{self._names()}. Keep them as they were, and bring in new sources with a later stage."
            )
        self._turn, self._left = saved["turn"], list(saved["left"])
        for member in self._members:
            member.load(positions)

    def close(self) -> None:
        for member in self._members:
            member.close()

    def _names(self) -> list[str]:
        return [member.name for member in self._members]


Reader = Source | Rotation


class Readers:
    """Opens loaders as readers. A loader keeps the name of its first use, and with it its position."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._names: dict[Any, str] = {}
        self._kept: dict[str, Source] = {}

    def introduce(self, loader: Any, name: str) -> None:
        """Name a loader that the user holds, and its members, without building anything."""
        name = self._names.setdefault(_identity(loader), name)
        if isinstance(loader, RoundRobin):
            for key, member in loader.loaders.items():
                self.introduce(member, f"{name}/{key}")

    def open(self, loader: Any, name: str) -> Reader:
        held = _identity(loader) in self._names
        name = self._names.get(_identity(loader), name)
        if isinstance(loader, RoundRobin):
            return Rotation(name, [self.open(one, f"{name}/{key}") for key, one in loader.loaders.items()])
        if not _is_factory(loader):
            source = self._kept.get(name) or Source(loader, name, self.shard)
            if held:  # it remembers how far an iterator has gone
                self._kept[name] = source
            return source

        def build() -> Any:
            with OwnRandomness(mix(self.shard.seed, name), watched=False):
                built = loader()
            check_loader(built, f"What the function for '{name}' returned")
            return built

        built = build()
        if isinstance(built, RoundRobin) or _identity(built) in self._names:
            return self.open(built, name)
        return Source(built, name, self.shard, rebuild=build)


def _is_factory(loader: Any) -> bool:
    return isinstance(loader, type) or (callable(loader) and not isinstance(loader, Iterable))


def _identity(loader: Any) -> Any:
    # `self.make_loader` is a new object at every mention, but all of them are equal.
    return (id(loader.__self__), loader.__name__) if hasattr(loader, "__self__") else id(loader)
