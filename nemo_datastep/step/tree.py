"""Take a batch apart into leaves by path, and put a new one together with the same types."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.errors import BatchError

Path = tuple[Any, ...]
Leaves = dict[Path, Any]

_MAX_DEPTH = 32
_SCALARS = frozenset({int, float, bool, str, bytes})


def dotted(path: Path) -> str:
    """The path as messages show it and `fields` accept it: `0.input`."""
    return ".".join(map(str, path)) or "batch"


@functools.lru_cache(maxsize=1024)
def name_of(path: Path) -> str:
    """A leaf's own name. Items of a list go by the name of the list."""
    for key in reversed(path):
        if isinstance(key, str):
            return key
    return ""


def leaves(batch: Any, as_tensors: bool = True) -> Leaves:
    """Every value that is not a container, with numeric NumPy arrays `as_tensors`."""
    found: Leaves = {}
    if (items := _items(batch)) is None:
        return {(): leaves({"": batch}, as_tensors)[("",)]}
    _collect(items, (), found, as_tensors)
    return found


def _collect(items: Iterable[tuple[Any, Any]], parent: Path, found: Leaves, as_tensors: bool) -> None:
    if len(parent) > _MAX_DEPTH:
        raise BatchError(f"'{dotted(parent[:1])}' contains itself. A batch must be a tree: drop the cycle.")
    for key, value in items:
        path = parent + (key,)  # noqa: RUF005 (twice as quick as unpacking)
        if type(value) is Tensor:
            found[path] = value
        elif as_tensors and isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            found[path] = _from_numpy(value)
        elif (children := _items(value)) is not None:
            _collect(children, path, found, as_tensors)
        else:
            found[path] = value


def _from_numpy(array: np.ndarray) -> Tensor:
    # torch can share neither read-only memory, negative strides nor a foreign byte order.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))


def _items(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if type(node) is dict or isinstance(node, Mapping):
        return node.items()
    if isinstance(node, (list, tuple)):
        if hasattr(node, "_fields"):
            return zip(node._fields, node, strict=True)
        # A list of plain values is one leaf, however long.
        return None if _SCALARS.issuperset(map(type, node)) else enumerate(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return vars(node).items() if isinstance(node, SimpleNamespace) else None


def rebuild(node: Any, values: Leaves, added: Iterable[Path] = (), path: Path = ()) -> Any:
    """A copy of `node` with `values` as its leaves. `added` are the paths that `node` lacks."""
    if path in values:
        return values[path]
    children = {}
    for key, child in _items(node) or ():
        below = path + (key,)  # noqa: RUF005 (twice as quick as unpacking)
        children[key] = values[below] if below in values else rebuild(child, values, added, below)
    for new in added:
        if new[:-1] == path:
            if not isinstance(node, (Mapping, SimpleNamespace)):
                raise BatchError(
                    f"The cut needs to add '{dotted(new)}' to the batch, and {type(node).__name__} has no "
                    f"such field. Give it a field `{new[-1]}` that is None, or use a dict."
                )
            children[new[-1]] = values[new]
    return children if type(node) is dict else _like(node, children, path)


def _like(node: Any, children: dict[Any, Any], path: Path) -> Any:
    if isinstance(node, (list, tuple)):
        return type(node)(*children.values()) if hasattr(node, "_fields") else type(node)(children.values())
    if isinstance(node, (dict, UserDict)):
        # A copy keeps what a constructor would lose, such as a tokenizer's encodings.
        clone = copy.copy(node)
        if getattr(node, "__dict__", None) is node:
            clone.__dict__ = clone  # type: ignore[assignment]
        for key, value in children.items():
            clone[key] = value
        return clone
    if isinstance(node, Mapping):
        try:
            return type(node)(children)  # type: ignore[call-arg]
        except TypeError as error:
            raise BatchError(
                f"'{dotted(path)}' is a {type(node).__name__}, which cannot be built from a dict. "
                "Return a dict from the collate function."
            ) from error
    clone = copy.copy(node)
    for key, value in children.items():
        object.__setattr__(clone, key, value)
    return clone
