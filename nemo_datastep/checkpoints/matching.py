"""Refuse a checkpoint of another model. torch would load the tensors that fit, and say nothing of the others."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from torch.distributed.checkpoint import Metadata, TensorStorageMetadata

from nemo_datastep.errors import ResumeError

# By name. A size of `None` may differ, as that of a vocabulary does that is padded for the layout.
Shapes = Mapping[str, tuple[int | None, ...]]
# What decides the meaning of the weights and is not among them, by name.
Settings = Mapping[str, str | int | float | None]

_NAMES_SHOWN = 3
_ROUNDING = 1e-5  # A setting that is computed may differ by this much between machines.
_IF_MEANT = "To load the weights that fit all the same, set `strict_loading = False` on the module."


def shapes_in(metadata: Metadata) -> dict[str, tuple[int, ...]]:
    items = metadata.state_dict_metadata.items()
    return {name: tuple(item.size) for name, item in items if isinstance(item, TensorStorageMetadata)}


def check_shapes(path: Path, saved: Shapes, wanted: Shapes, strict: bool) -> None:
    for name in sorted(saved.keys() & wanted.keys()):
        sizes = zip(saved[name], wanted[name], strict=False)
        if len(saved[name]) != len(wanted[name]) or any(size not in (None, stored) for stored, size in sizes):
            shapes = f"'{name}' is {list(saved[name])} there, and {list(wanted[name])} here"
            raise ResumeError(f"{path} holds another model: {shapes}. Build the model that was saved.")
    if strict and (unused := saved.keys() - wanted.keys()):
        raise ResumeError(f"{path} holds another model: this one has no {_listed(unused)}. {_IF_MEANT}")
    if strict and (missing := wanted.keys() - saved.keys()):
        raise ResumeError(f"{path} holds another model: it has no {_listed(missing)}. {_IF_MEANT}")


def check_settings(path: Path, saved: Settings, now: Settings) -> None:
    for name in sorted(saved.keys() & now.keys()):
        if not _are_alike(saved[name], now[name]):
            raise ResumeError(
                f"{path} holds another model: {name} is {saved[name]} there, and {now[name]} here. Build and "
                f"initialise the model as the run that saved it did. {_IF_MEANT}"
            )


def check_groups(saved: Sequence[Collection[str]], now: Sequence[Collection[str]]) -> None:
    """Of the optimizer, by the names of their parameters. Settings and schedules are stored by a group's number."""
    if len(saved) != len(now):
        raise ResumeError(f"The checkpoint has {len(saved)} parameter groups, and the optimizer {len(now)}.")
    in_any_group = set().union(*saved)
    for number, (before, names) in enumerate(zip(saved, now, strict=True)):
        in_other_groups = in_any_group - set(before)
        if moved := in_other_groups.intersection(names):
            raise ResumeError(
                f"'{min(moved)}' is in parameter group {number}, and was saved in another, so it would get that one's "
                "learning rate. Give the optimizer its groups as they were."
            )


def _are_alike(saved: object, now: object) -> bool:
    if isinstance(saved, float) and isinstance(now, float):
        return math.isclose(saved, now, rel_tol=_ROUNDING) or (math.isnan(saved) and math.isnan(now))
    return saved == now


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in sorted(names)[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
