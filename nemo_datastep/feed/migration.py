"""Open loader states of version 1, in which every DP rank had a position of its own.

That version does not say what kind a source was. So its positions are kept as they are until the source is built.
"""

from __future__ import annotations

from nemo_datastep.feed.source import Shard, State, entry_for, own_position


def upgraded(state: State) -> State:
    rank, size = state["dp"]
    positions = state["positions"].items()
    return {
        "version": 2,
        **{key: state.get(key, 0) for key in ("kind", "seed", "step", "in_step")},
        "stages": state.get("stages", []),
        "ended": state.get("ended", False),
        "positions": {name: {"version": 1, "dp": size, "ranks": {str(rank): at}} for name, at in positions},
        "consumed": {name: [at["samples"], at["tokens"]] for name, at in positions if "samples" in at},
    }


def is_old(entry: State) -> bool:
    return entry.get("version") == 1


def may_become_shared(entry: State) -> bool:
    return is_old(entry) and len(entry["ranks"]) == entry["dp"]


def rotation(entry: State, name: str, kind: str, shard: Shard, own: bool) -> State:
    ranks = list(entry["ranks"].values())
    if "members" not in ranks[0]:
        return {"kind": "loader"}
    if own or not may_become_shared(entry):
        return entry_for(kind, own_position(entry, name, shard), shard, own=True)
    # A member that has ended on all ranks leaves again at its next turn.
    return entry_for(kind, {**entry["ranks"]["0"], "left": []}, shard, own=False)


def indexed(entry: State, name: str, kind: str, shard: Shard, own: bool, divided: bool) -> tuple[State, int | None]:
    """The entry, and the epoch that is about to begin, if one is. Rank r had read batches r, r + DP, and so on."""
    if "members" in next(iter(entry["ranks"].values())):
        return {"kind": "RoundRobin"}, None
    if own or not may_become_shared(entry):
        at = own_position(entry, name, shard)
        cursor = _cursor(at, _passed(at["read"], shard.rank, shard.size) if divided else at["read"])
        if at["loader_state"] is not None:
            cursor["dataset_state"] = {"state": at["loader_state"], "read": at["loader_state_at"]}
        return entry_for(kind, cursor | {"length": None if divided else at["length"]}, shard, True), at["next_epoch"]
    size = entry["dp"]
    ranks = [entry["ranks"][str(rank)] for rank in range(size)]
    ahead = [[at["epoch"], at["read"]] if at["next_epoch"] is None else [at["next_epoch"], 0] for at in ranks]
    # A rank that got no batch at all only counted epochs.
    behind = min(range(size), key=lambda rank: (ranks[rank]["length"] == 0, ahead[rank]))
    at, lengths = ranks[behind], [at["length"] for at in ranks if at["epoch"] == ranks[behind]["epoch"]]
    cursor = _cursor(at, _passed(at["read"], behind, size))
    cursor["length"] = sum(lengths) if len(lengths) == size and None not in lengths else None
    places = [_passed(read, rank, size) for rank, (_, read) in enumerate(ahead)]
    has_no_gap = all(one["epoch"] == at["epoch"] and one["next_epoch"] == at["next_epoch"] for one in ranks)
    if has_no_gap and max(places) == sum(read for _, read in ahead):
        cursor["passed"] = sum(one["read"] for one in ranks)
    else:
        cursor["ahead"] = ahead
    return entry_for(kind, cursor, shard, own=False), at["next_epoch"]


def stream(entry: State, name: str, kind: str, shard: Shard) -> tuple[State, int | None]:
    if "members" in (at := own_position(entry, name, shard)):
        return {"kind": "RoundRobin"}, None
    position = {key: at[key] for key in ("epoch", "read", "ended", "length", "first_mark")}
    position["seeded_by_batch_before"] = at["epoch"] + bool(at["read"] or at["ended"])
    if (state := at["loader_state"]) is not None:
        position["snapshot"] = {"state": state, "read": at["loader_state_at"], "collated": []}
        if isinstance(state, dict) and "_snapshot" in state:  # torchdata's, with workers
            position["workers"] = len(state["_snapshot"]["_worker_snapshots"])
        elif isinstance(state, dict) and "_num_yielded" in state:
            position["workers"] = 0
    return entry_for(kind, position, shard, own=True), at["next_epoch"]


def _passed(read: int, rank: int, size: int) -> int:
    return read and (read - 1) * size + rank + 1


def _cursor(at: State, passed: int) -> State:
    return {"passed": passed, **{key: at[key] for key in ("epoch", "first_mark", "sampler_state")}}
