"""Objects and containers with a `.to(device)` of their own, which Lightning would call."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress

import torch

from nemo_datastep.errors import BatchError
from nemo_datastep.step import tree
from nemo_datastep.step.move import Piece
from nemo_datastep.step.names import UNKNOWN, Entry
from nemo_datastep.step.tree import Leaves, Path


def _containers(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(len(path))]


def divide(
    movers: list[Path], entries: list[Entry], pieces: list[Piece], dropped_or_added: list[Path]
) -> tuple[list[Path], list[Piece]]:
    """The movers that hold nothing to cut or route, and the pieces that are left for the step to move.

    Known per-token keys stay with the step, which sends them together and can still read them on the host.
    """
    changed = [*dropped_or_added, *(piece.path for piece in pieces if piece.cut or piece.host)]
    opened = {container for path in changed for container in _containers(path)}
    closed = {path for path in movers if path not in opened}
    outermost = [path for path in movers if path in closed and closed.isdisjoint(_containers(path))]
    known = {entry.path for entry in entries if entry.field is not UNKNOWN and entry.field.seq_dim is not None}
    return outermost, [p for p in pieces if p.path in known or closed.isdisjoint(_containers(p.path))]


def runs_users_code(batch: object) -> bool:
    """Whether moving the batch calls a method that may touch tensors which the step cannot see."""
    movers: list[Path] = []
    tree.leaves(batch, movers=movers)
    return not all(isinstance(tree.node_at(batch, path), Mapping) for path in movers)


def moved(raw: object, path: Path, values: Leaves, device: str | None) -> object:
    node = tree.node_at(raw, path)
    with suppress(BatchError):  # a container that cannot be rebuilt can still move itself
        node = tree.rebuild(node, values, path=path)
    if device is None:
        return node
    node = copy.copy(node)  # many such methods work in place
    result = node.to(torch.device(device))
    return node if result is None else result
