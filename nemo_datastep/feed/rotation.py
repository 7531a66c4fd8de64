"""The source behind a `RoundRobin`: each member takes a turn."""

from __future__ import annotations

import logging

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed import migration, source
from nemo_datastep.feed.source import Fingerprint, Marks, Shard, Source, State, Turn

KIND = "RoundRobin"
log = logging.getLogger("nemo_datastep")


class Rotation:
    """Only its rank sees a sharded member end. So with one of those, each rank has a rotation of its own."""

    def __init__(self, members: list[Source], name: str, shard: Shard) -> None:
        self.name, self._members, self._shard = name, members, shard
        self.is_own = self.is_sharded = any(member.is_sharded for member in members)
        self.plans_steps = members[0].plans_steps
        if any(member.plans_steps != self.plans_steps for member in members):
            raise ValueError(
                f"'{name}' mixes PackedLoaders, which take turns by whole steps, with other loaders. Pack all of its "
                "datasets, or give the others a stage of their own."
            )
        self._turn = 0
        self._left: list[int] = []

    def load(self, positions: State, own: bool) -> None:
        names = [member.name for member in self._members]
        saved: State = {"members": names, "turn": 0, "left": []}
        self.is_own = own or self.is_sharded
        if entry := positions.get(self.name):
            if migration.is_old(entry):
                entry = migration.rotation(entry, self.name, KIND, self._shard, self.is_own)
            saved = source.position_in(entry, self.name, KIND, self._shard) if entry["kind"] == KIND else {}
            self.is_own |= "ranks" in entry
        if saved.get("members") != names:
            raise ResumeError(
                f"'{self.name}' was saved with the sources {saved.get('members', [self.name])} and now has "
                f"{names}. Keep them as they were, and bring in new sources with a later stage."
            )
        self._turn, self._left = saved["turn"], list(saved["left"])
        for member in self._members:
            member.load(positions, self.is_own)
        if not self.is_own and any(member.is_own for member in self._members):  # it became so in an earlier stage
            self.load(positions, own=True)

    def restart(self, epoch: int | None, own: bool) -> None:
        self._turn, self._left, self.is_own = 0, [], own or self.is_sharded
        for member in self._members:
            member.restart(epoch, self.is_own)

    def open(self) -> None:
        for member in self._members:
            member.open()

    def read(self, turn: Turn) -> tuple[str, object] | None:
        if self.is_own and turn.owner != self._shard.rank:
            return None
        while taking_part := len(self._members) - len(self._left):
            at, following = self._turn, (self._turn + 1) % len(self._members)
            try:
                if at not in self._left:
                    found = self._members[at].read(turn._replace(stride=turn.stride * taking_part))
                    self._turn = following
                    return found
            except StopIteration:
                self._left.append(at)
                log.info("Source '%s' has ended and leaves the rotation.", self._members[at].name)
            self._turn = following
        raise StopIteration

    def save(self, positions: State) -> None:
        position = {"members": [member.name for member in self._members], "turn": self._turn, "left": list(self._left)}
        positions[self.name] = source.entry_for(KIND, position, self._shard, self.is_own)
        for member in self._members:
            member.save(positions)

    def length(self, step: int) -> None:
        return None

    def marks(self, reads: int) -> Marks:
        return {key: mark for member in self._members for key, mark in member.marks(reads).items()}

    def fingerprints(self, again: bool = False) -> dict[str, Fingerprint]:
        return {name: one for member in self._members for name, one in member.fingerprints(again).items()}

    def close(self) -> None:
        for member in self._members:
            member.close()
