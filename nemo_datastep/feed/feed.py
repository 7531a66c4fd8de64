"""The data of a run: which source a step reads, and the state that says where all of them stand."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from nemo_datastep.errors import DataExhausted, ResumeError
from nemo_datastep.feed import migration
from nemo_datastep.feed.building import Builder
from nemo_datastep.feed.fetching import as_is
from nemo_datastep.feed.fingerprint import WHEN_SAVED, are_alike, check_changed_alike, check_same_data
from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.source import (
    START_ANEW,
    Fingerprint,
    Marks,
    PackedStep,
    Shard,
    Source,
    State,
    Turn,
    main_thread_only,
    own_position,
)
from nemo_datastep.step.description import size_of

STATE_VERSION = 3
STAGED = "StagedLoader"

Consumed = dict[str, list[int]]  # samples and tokens, by source


class Stage(NamedTuple):
    name: str
    start_step: int
    loader: Loader
    repeat: bool = False


class Feed:
    """A `StagedLoader`'s stages go by the optimizer step. Any other loader is one stage, read in epochs.

    `step` is the one being read, and `in_step` the microbatches that are behind it. Unless it `may_resume`, it takes
    no fingerprints of its data.
    """

    def __init__(self, kind: str, stages: Sequence[Stage], shard: Shard, may_resume: bool = True) -> None:
        self._may_resume = may_resume
        self.kind, self._stages, self.has_epochs = kind, stages, kind != STAGED
        self._builder = Builder(shard)
        self._current: tuple[Stage, Source] | None = None
        self._is_open: bool = False
        self._turns: int = 0  # of the read that is under way
        self._batches: list[object] = []
        self._rows: list[object] = []  # of a planned step, that `read_one` has yet to hand out
        self._before_rows: State = {}
        self.packed: PackedStep | None = None
        self.start_at(0, shard)

    @property
    def shard(self) -> Shard:
        return self._builder.shard

    def start_at(self, step: int, shard: Shard) -> None:
        """Go to `step`, with every source at its beginning."""
        self._release()
        if shard != self.shard:
            self._builder = Builder(shard)
        self._names = {stage.name: self._builder.introduce(stage.loader, stage.name) for stage in self._stages}
        self.step, self.in_step, self.has_ended, self.repeated_at = step, 0, False, -1
        self.consumed: Consumed = {}
        self._positions: State = {}
        self._planned_for: int | None = None
        self._fingerprints: dict[str, Fingerprint] = {}  # of the sources that have been built
        self._fingerprinted: set[str] = set()  # stages
        self._loaded_fingerprints: dict[str, Fingerprint] = {}  # each waits until its source is opened
        self._is_inside_loaded_epoch = False

    def stage_at(self, step: int) -> Stage:
        return next(stage for stage in reversed(self._stages) if stage.start_step <= step)

    def starts_stage(self, step: int) -> bool:
        return not self.has_epochs and self.stage_at(step).start_step == step

    def must_have(self, step: int) -> bool:
        """Whether `step` is due whatever the data does, so that nothing is built early to find out."""
        return not self.has_epochs and step <= self._stages[-1].start_step

    @property
    def is_in_stage(self) -> bool:
        return self._current is not None and self._current[0] is self.stage_at(self.step)

    @property
    def source(self) -> Source:
        """The current step's, which is built if need be."""
        if self._current is None or not self.is_in_stage:
            main_thread_only()
            self.close()
            stage = self.stage_at(self.step)
            source = self._builder.build(stage.loader, stage.name)
            source.load(self._positions, own=False)
            if self._may_resume and stage.name not in self._fingerprinted:
                self._fingerprints |= source.fingerprints()
                self._fingerprinted.add(stage.name)
            self._current = stage, source
        return self._current[1]

    def begin_epoch(self, epoch: int | None) -> None:
        self.source.restart(epoch, own=False)
        self._drop_unfinished()
        self.has_ended, self.in_step = False, 0
        self._is_inside_loaded_epoch = False

    def open(self) -> None:
        """Get ready to read, which may take long. It refuses a loaded position that the data does not fit."""
        source = self.source
        if self._is_open:
            return
        main_thread_only()
        source.open()
        for name in self._loaded_fingerprints.keys() & self._fingerprints.keys():
            check_same_data(name, self._loaded_fingerprints, self._fingerprints[name])
            when_saved = self._loaded_fingerprints.get(name + WHEN_SAVED)
            if when_saved is not None and self._is_inside_loaded_epoch:
                check_changed_alike(name, when_saved, source.fingerprints(again=True)[name])
            del self._loaded_fingerprints[name]
            self._loaded_fingerprints.pop(name + WHEN_SAVED, None)
        self._is_open = True

    def changed_fingerprints(self) -> dict[str, Fingerprint]:
        """Of the datasets in use that are no longer as they were built. It reads their seeded samples again."""
        sources = self._builder.held_sources if self._current is None else [self._current[1]]
        now = {name: one for source in sources for name, one in source.fingerprints(again=True).items()}
        known = now.keys() & self._fingerprints.keys()
        return {name + WHEN_SAVED: now[name] for name in known if not are_alike(self._fingerprints[name], now[name])}

    def has_the_data_of(self, other: Feed) -> bool:
        """As far as fingerprints tell. It builds the current source."""
        self.source  # noqa: B018
        own, others = self._fingerprints, other._fingerprints
        return own.keys() == others.keys() and all(are_alike(own[name], others[name]) for name in own)

    def read(self, microbatches: int, hold: Callable[[object], object], like: Turn) -> list[object]:
        """This rank's next batches, each passed through `hold`. With none, it raises what their lack means.

        A source that plans steps gives a whole one, which is then at `packed`.
        """
        source, size, self.packed = self.source, self.shard.size, None
        self.open()
        with suppress(StopIteration):
            # After NeedsMainThread it goes on here.
            while self._turns < (1 if source.plans_steps else microbatches * size):
                if found := self._take(source, like._replace(owner=self._turns % size, step=self.step)):
                    self._keep(*found, hold, is_counted=not self.has_epochs and not like.is_skipped)
                self._turns += 1
        batches, self._batches, self._turns = self._batches, [], 0
        if not batches:
            self.has_ended = True
            raise self._lack()
        return batches

    def read_one(self, microbatches: int, accumulates: int) -> object:
        """For a reader that knows no steps. A planned step is read whole, and handed out row by row."""
        if not self.source.plans_steps:
            (batch,) = self.read(1, as_is, Turn(0))
            is_last = self.in_step + 1 >= microbatches
        else:
            if not self._rows:
                before, rows = self._places(), self.read(1, as_is, Turn(0, is_filled=True, accumulates=accumulates))
                assert self.packed is not None
                if self.in_step and self._planned_for != self.packed.mark:
                    raise ResumeError(
                        "The state was saved inside a packed step, which has other rows now. Resume with the same "
                        "layout and settings, or from a state that was saved after a step's last row."
                    )
                self._rows, self._before_rows = rows[self.in_step :], before | {"planned_for": self.packed.mark}
            batch, is_last = self._rows.pop(0), not self._rows
        self.in_step += 1
        if is_last:
            self.finish_step()
        return batch

    def marks(self, reads: int) -> Marks:
        return self._current[1].marks(reads) if self._current else {}

    def finish_step(self) -> None:
        self.step, self.in_step = self.step + 1, 0

    def describe(self, step: int) -> str:
        return f"Step {step} {'of' if self.has_epochs else 'in stage'} '{self.stage_at(step).name}'"

    def announcement(self, consumed: Consumed) -> str:
        later = [stage.start_step - self.step for stage in self._stages if stage.start_step > self.step]
        left = f"{later[0]} steps left" if later else "until its data ends"
        used = "; ".join(f"{name}: {n:,} samples, {t:,} tokens" for name, (n, t) in sorted(consumed.items()))
        return (
            f"Data stage '{self.stage_at(self.step).name}' at step {self.step}, {left}. Consumed: {used or 'nothing'}."
        )

    def state_dict(self) -> State:
        head = {"version": STATE_VERSION, "kind": self.kind, "seed": self.shard.seed, "ended": self.has_ended}
        place = {"step": self.step, "in_step": self.in_step, "stages": self._stages_before(self.step, self.in_step)}
        data = {"fingerprints": self._fingerprints | self._loaded_fingerprints}
        return head | place | data | (self._before_rows if self._rows else self._places())

    def load_state_dict(self, state: State) -> None:
        state = current(state)
        if state["kind"] != self.kind:
            raise ResumeError(f"The state was saved by a {state['kind']}, and this is a {self.kind}. {START_ANEW}")
        if (past := self._stages_before(state["step"], state["in_step"])) != state["stages"]:
            raise ResumeError(
                f"Up to step {state['step']} the stages (name, start_step) were {state['stages']}, and now they "
                f"are {past}. Keep those as they were; later stages may change. {START_ANEW}"
            )
        start = self.stage_at(state["step"]).start_step
        to_come = [name for stage in self._stages if stage.start_step >= start for name in self._names[stage.name]]
        positions = dict(state["positions"])
        for name, entry in positions.items():
            is_own = "ranks" in entry and not migration.may_become_shared(entry)
            if is_own and any(f"{name}/".startswith(f"{one}/") for one in to_come):
                positions[name] = entry | {"ranks": {str(self.shard.rank): own_position(entry, name, self.shard)}}
        self.start_at(state["step"], dataclasses.replace(self.shard, seed=state["seed"]))
        self.in_step, self.has_ended, self._planned_for = state["in_step"], state["ended"], state.get("planned_for")
        self._positions, self.consumed = positions, dict(state["consumed"])
        self._is_inside_loaded_epoch = self.has_epochs
        saved = state["fingerprints"].items()
        self._loaded_fingerprints = {name: one for name, one in saved if one["dp_rank"] in (None, self.shard.rank)}

    def close(self) -> None:
        """Release the current stage's workers and memory. Reading on builds it again."""
        if self._rows:  # back to the start of their step
            self.load_state_dict(self.state_dict())
        self._positions = self._places()["positions"]
        self._release()

    def _places(self) -> State:
        positions = dict(self._positions)
        if self._current is not None:
            self._current[1].save(positions)
        return {"positions": positions, "consumed": dict(self.consumed), "planned_for": self._planned_for}

    def _keep(self, name: str, found: object, hold: Callable[[object], object], is_counted: bool) -> None:
        if isinstance(found, PackedStep):
            self.packed, self._batches = found, list(found.batches)
            pieces = [piece for row in found.pieces for piece in row]
            items = sum(not piece.start and not piece.member for piece in pieces)
            more = items, sum(piece.stop - piece.start for piece in pieces)
        else:
            self._batches.append(hold(found))
            more = size_of(found) if is_counted else (0, 0)
        if is_counted:
            self.consumed[name] = [sum(pair) for pair in zip(self.consumed.get(name, (0, 0)), more, strict=True)]

    def _take(self, source: Source, turn: Turn) -> tuple[str, object] | None:
        try:
            return source.read(turn)
        except StopIteration:
            if not self.stage_at(self.step).repeat:
                raise
        main_thread_only()
        source.restart(None, source.is_own)
        source.open()
        self.repeated_at = self.step
        return source.read(turn)

    def _lack(self) -> Exception:
        stage = self.stage_at(self.step)
        if stage.repeat:
            return DataExhausted(f"Stage '{stage.name}' is to repeat, but gave no batch at step {self.step}.")
        if (following := next((s for s in self._stages if s.start_step > self.step), None)) is None:
            return StopIteration()
        return DataExhausted(
            f"Stage '{stage.name}' ran out of data at step {self.step}, and '{following.name}' starts at step "
            f"{following.start_step}. Start that one sooner, or use DataStage('{stage.name}', ..., repeat=True)."
        )

    def _drop_unfinished(self) -> None:
        self._is_open, self._turns, self._batches, self._rows = False, 0, [], []

    def _release(self) -> None:
        self._drop_unfinished()
        if self._current is not None:
            self._current[1].close()
            self._current = None
            self._builder.free_memory()

    def _stages_before(self, step: int, in_step: int) -> list[list[object]]:
        begun = (stage for stage in self._stages if stage.start_step < step + bool(in_step))
        return [] if self.has_epochs else [[stage.name, stage.start_step] for stage in begun]


def current(state: State) -> State:
    version = state.get("version") if isinstance(state, dict) else None
    if version not in range(1, STATE_VERSION + 1):
        raise ResumeError(
            f"The loader state has version {version!r}, and this nemo_datastep reads versions up to {STATE_VERSION}. "
            "Load it with the release that wrote it, or a later one."
        )
    state = migration.upgraded(state) if version == 1 else state
    return {"fingerprints": {}} | state | {"version": STATE_VERSION}  # Version 2 lacks only those.


def merged(states: Sequence[State]) -> State:
    """One state for all DP ranks, from each one's. Shared positions are in it once."""
    states, positions = [current(state) for state in states], State()
    for name, entry in (item for state in states for item in state["positions"].items()):
        if name not in positions:
            positions[name] = entry | {"ranks": {}} if "ranks" in entry else entry
        if "ranks" in entry:
            positions[name]["ranks"] |= entry["ranks"]
    consumed = total([state["consumed"] for state in states])
    fingerprints = {name: one for state in reversed(states) for name, one in state["fingerprints"].items()}
    return states[0] | {"positions": positions, "consumed": consumed, "fingerprints": fingerprints}


def total(of_ranks: Sequence[Consumed]) -> Consumed:
    names = {name for own in of_ranks for name in own}
    return {name: [sum(own[name][i] for own in of_ranks if name in own) for i in (0, 1)] for name in names}
