"""Take a batch apart into leaves by path, and put a new one together with the same types."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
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
_SCALARS = frozenset({int, float, bool, str, bytes, *np.sctypeDict.values()})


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


def leaves(batch: object, *, as_tensors: bool = True, objects: bool = True, movers: list[Path] | None = None) -> Leaves:
    """Every value that is not a container, with numeric NumPy arrays `as_tensors`.

    With `objects`, one that has a `.to` method counts as a container of its attributes. The paths of
    all that has such a method are added to `movers`, outermost first.
    """
    found: Leaves = {}
    if type(batch) is not dict:
        _visit(batch, (), found, as_tensors, objects, movers)
        return found
    for key, value in batch.items():  # the usual batch, without a further call
        if type(value) is Tensor:
            found[key,] = value
        else:
            _visit(value, (key,), found, as_tensors, objects, movers)
    return found


def _visit(node: Any, path: Path, found: Leaves, as_tensors: bool, objects: bool, movers: list[Path] | None) -> None:
    if movers is not None and _moves_itself(node):
        movers.append(path)
    if type(node) is Tensor:
        found[path] = node
    elif as_tensors and isinstance(node, np.ndarray) and node.dtype.kind in "biufc":
        found[path] = _from_numpy(node)
    elif (children := _items(node, objects)) is not None:
        if len(path) > _MAX_DEPTH:
            raise BatchError(f"'{dotted(path[:1])}' contains itself. A batch must be a tree: drop the cycle.")
        for key, child in children:
            _visit(child, (*path, key), found, as_tensors, objects, movers)
    else:
        found[path] = node


def _moves_itself(node: object) -> bool:
    return callable(getattr(type(node), "to", None)) and not isinstance(node, Tensor)


def _is_tensordict(node: object) -> bool:
    module = sys.modules.get("tensordict")
    return module is not None and isinstance(node, module.TensorDictBase)


def is_block_mask(node: object) -> bool:
    return any(base.__name__ == "BlockMask" for base in type(node).__mro__)


def _from_numpy(array: np.ndarray) -> Tensor:
    # torch can share neither read-only memory, negative strides nor a foreign byte order.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))


def _items(node: Any, objects: bool = True) -> Iterable[tuple[Any, Any]] | None:
    if type(node) is dict:
        return node.items()
    if isinstance(node, Mapping):
        # A TensorDict's items() wraps what is no tensor.
        return [(key, node[key]) for key in node.keys()] if _is_tensordict(node) else node.items()  # noqa: SIM118
    if isinstance(node, (list, tuple)):
        if hasattr(node, "_fields"):
            return zip(node._fields, node, strict=True)
        # A list of plain values is one leaf, however long.
        return None if _SCALARS.issuperset(map(type, node)) else enumerate(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    if isinstance(node, SimpleNamespace):
        return vars(node).items()
    if objects and _moves_itself(node) and not is_block_mask(node):
        # What else an object keeps private is its own business, and may well point back at it.
        attributes = getattr(node, "__dict__", {}).items()
        return [(name, v) for name, v in attributes if isinstance(v, Tensor) or not name.startswith("_")] or None
    return None


def rebuild(node: Any, values: Leaves, added: Iterable[Path] = (), path: Path = ()) -> Any:
    """A copy of `node`, which lies at `path`, with `values` as its leaves. `added` are the paths that it lacks.

    A value at the path of a container takes the place of all of it.
    """
    if type(node) is dict and not path and not added and len(values) == len(node):
        try:  # the usual batch, which is flat
            return {key: values[key,] for key in node}
        except KeyError:
            pass
    by_parent: dict[Path, list[Path]] = {}
    for new in added:
        by_parent.setdefault(new[:-1], []).append(new)
    return values[path] if path in values else _rebuild(node, values, by_parent, path)


def _rebuild(node: Any, values: Leaves, added: dict[Path, list[Path]], path: Path) -> Any:
    children = {}
    for key, child in _items(node) or ():
        below = path + (key,)  # noqa: RUF005 (twice as quick as unpacking)
        children[key] = values[below] if below in values else _rebuild(child, values, added, below)
    for new in added.get(path, ()):
        if isinstance(node, tuple) or (dataclasses.is_dataclass(node) and not isinstance(node, Mapping)):
            raise BatchError(
                f"The step needs to add '{dotted(new)}' to the batch, and {type(node).__name__} has no "
                f"such field. Give it a field `{new[-1]}` that is None, or use a dict."
            )
        children[new[-1]] = values[new]
    return children if type(node) is dict else _like(node, children, path)


def node_at(root: Any, path: Path) -> Any:
    for key in path:
        root = root[key] if type(root) in (dict, list, tuple) else dict(_items(root) or ())[key]
    return root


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
    if _is_tensordict(node):
        return _tensordict_like(node, children)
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


def _tensordict_like(node: Any, children: dict[str, Any]) -> Any:
    """With as much of its `batch_size` as its tensors still have in common."""
    tensordict = sys.modules["tensordict"]
    shaped = {key: v for key, v in children.items() if isinstance(v, Tensor) or _is_tensordict(v)}
    size = []
    for axis, before in enumerate(node.batch_size):
        found = {value.size(axis) if axis < value.ndim else None for value in shaped.values()} or {before}
        if len(found) > 1 or None in found:
            break
        size.append(found.pop())
    clone = tensordict.TensorDict(batch_size=size, names=node.names[: len(size)] if any(node.names) else None)
    for key, value in children.items():
        per_row = (
            isinstance(value, list)
            and size[:1] == [len(value)]
            and isinstance(node.get(key), tensordict.NonTensorStack)
        )
        clone[key] = value if key in shaped or per_row else tensordict.NonTensorData(value, batch_size=size)
    return clone
