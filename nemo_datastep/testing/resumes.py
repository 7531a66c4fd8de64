"""Check that a loader resumes exactly."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nemo_datastep.step import tree


def assert_resumes(make_loader: Callable[[], Any], *, batches: int = 100) -> None:
    """Save a loader's state at every position, load it into a new loader, and compare all that follows.

    `make_loader` builds a loader with `state_dict` and `load_state_dict`. At most `batches` are read.
    """
    loader = make_loader()
    if not hasattr(loader, "state_dict") or not hasattr(loader, "load_state_dict"):
        raise TypeError(
            f"{type(loader).__name__} has no state_dict and load_state_dict. To test it as it is read in "
            "training, wrap it: StagedLoader([DataStage('data', 0, loader)])."
        )
    # A state is pickled at once, as a checkpoint would do, since the loader may go on changing it.
    states, expected = [pickle.dumps(loader.state_dict())], []
    for batch in itertools.islice(loader, batches):
        expected.append(snapshot(batch))
        states.append(pickle.dumps(loader.state_dict()))
    if not expected:
        raise AssertionError("The loader gave no batch, so there is nothing to resume.")
    for position, state in enumerate(states):
        resumed = make_loader()
        resumed.load_state_dict(pickle.loads(state))
        rest = [snapshot(batch) for batch in itertools.islice(resumed, batches - position)]
        for number, (found, wanted) in enumerate(zip(rest, expected[position:], strict=False), position):
            if key := first_difference(found, wanted):
                raise AssertionError(f"Resumed after {position} batches, batch {number} differs in '{key}'.")
        if position + len(rest) != len(expected):
            raise AssertionError(
                f"Resumed after {position} batches, the loader gave {len(rest)} more, not {len(expected) - position}."
            )


def snapshot(batch: object) -> tree.Leaves:
    """The leaves as they are now, safe from whoever changes their tensors later."""
    return {path: v.detach().clone() if isinstance(v, torch.Tensor) else v for path, v in tree.leaves(batch).items()}


def first_difference(found: tree.Leaves, wanted: tree.Leaves) -> str | None:
    for path in found | wanted:
        if path not in found or path not in wanted or not same(found[path], wanted[path]):
            return tree.dotted(path)
    return None


def same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    return a is b or (type(a) is type(b) and bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b))
