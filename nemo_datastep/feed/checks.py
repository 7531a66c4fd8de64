"""Checks on raw batches: their values on the host, and that the right ranks hold the same ones."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_datastep._values import hyperparameter
from nemo_datastep.errors import BatchError
from nemo_datastep.feed.source import Marks
from nemo_datastep.feed.world import World, on_every_rank
from nemo_datastep.step import tree
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.host import on_host
from nemo_datastep.step.keys import checked_leaves
from nemo_datastep.topology import Rank

_READS_OF_A_SAMPLE_IN_DOUBT = 8  # to tell another dataset from a random augmentation


class BadValue(BatchError):
    """`at` is its index in the tensor at `path`, and `switch` the field of `Checks` that refused it."""

    path: tree.Path
    shape: tuple[int, ...]
    at: list[int]
    switch: str


@hyperparameter
@dataclass(frozen=True)
class Checks:
    """Values are checked at every step. Ranks are compared on the first `steps` of each stage and after a
    resume, or on every step. `steps=0` checks nothing.

    peers_match: TP, PP and CP peers hold the same batches.
    dp_differs: DP ranks do not, and they divide one and the same order and dataset.
    token_ids: ids and trained-on labels are in the vocabulary. `vocab_size` defaults to the model's.
    finite: floats are finite. Attention masks may hold infinities.
    same_data: a resumed run has the samples that its position was saved in, by their fingerprint.
    """

    steps: int = 3
    every_step: bool = False
    peers_match: bool = True
    dp_differs: bool = True
    token_ids: bool = True
    finite: bool = True
    vocab_size: int | None = None
    same_data: bool = True

    def check_values(self, batch: object) -> None:
        """Raise a `BatchError` that names the first key with an impossible value."""
        values = tree.leaves(batch)
        for path, role, weights in checked_leaves(values):
            tensor = values[path]
            if tensor.is_floating_point():
                if self.finite:
                    _check_finite(path, tensor, may_be_infinite=role == "mask")
            elif self.token_ids and role in ("ids", "labels") and not tensor.is_complex():
                self._check_ids(path, tensor, role == "labels", values[weights] if weights else None)

    def _check_ids(self, path: tree.Path, tensor: Tensor, are_labels: bool, weights: Tensor | None) -> None:
        if are_labels and tensor.ndim < 2:  # classes or scores of whole rows
            return
        ids, limit = on_host(_dense(tensor)), self.vocab_size or np.inf
        if not ids.size or (ids.min() >= 0 and ids.max() < limit):
            return
        bad = (ids < 0) | (ids >= limit)
        if are_labels:
            bad &= ids != IGNORE_INDEX
            if weights is not None and (weights := _dense(weights)).shape == ids.shape and bad.any():
                bad &= on_host(weights) != 0
        reason = "is negative" if self.vocab_size is None else f"is not in 0..{self.vocab_size - 1}"
        _refuse(path, ids, bad, f"{reason}, so it is no token id", "token_ids")

    def bad_value(self, batches: Sequence[object], rank: Rank) -> str | None:
        """What is wrong with the values of one rank's microbatches, if anything."""
        try:
            for batch in batches if self.steps or self.every_step else ():
                self.check_values(batch)
        except BatchError as error:
            return f"on rank {rank}, {error}" if rank.topology.world_size > 1 else str(error)
        return None

    def compare_ranks(self, batches: Sequence[object], may_be_equal: bool, where: str, world: World) -> None:
        """Compare one step's microbatches between all ranks. Every rank raises the same error."""
        if world.rank.topology.world_size > 1:
            reports = world.gather((world.rank, [fingerprints(batch) for batch in batches], may_be_equal))
            if fault := self._compare(reports):
                raise on_every_rank(BatchError(f"{where}: {fault}"))

    def _compare(self, reports: list[tuple[Rank, list[dict[str, int]], bool]]) -> str | None:
        by_dp: dict[int, tuple[Rank, list[dict[str, int]]]] = {}
        for rank, prints, _ in reports:
            first, expected = by_dp.setdefault(rank.dp, (rank, prints))
            if self.peers_match and prints != expected:
                pairs = zip(prints, expected, strict=False)
                key = next((k for a, b in pairs for k in a | b if a.get(k) != b.get(k)), None)
                return (
                    f"{f'{key!r}' if key else 'the number of microbatches'} differs between rank {first} and rank "
                    f"{rank}, which must hold the same batch. Shard the data by DP rank only, and call "
                    "seed_everything before building it. If this is meant: checks=Checks(peers_match=False)."
                )
        seen: dict[str, int] = {}
        for rank, prints, may_be_equal in reports if self.dp_differs else ():
            if any(prints) and not may_be_equal and seen.setdefault(repr(prints), rank.dp) != rank.dp:
                return (
                    f"DP ranks {seen[repr(prints)]} and {rank.dp} hold the same {list(prints[0])}. Only a plain "
                    "map-style DataLoader or a PackedLoader is divided among the DP ranks; shard any other by "
                    "current_rank().dp. For constant synthetic data: checks=Checks(dp_differs=False)."
                )
        return None


def compare_marks(marks: Callable[[int], Marks], where: str, world: World) -> None:
    """Check that the DP ranks divide one and the same order of one and the same dataset."""
    if world.rank.topology.dp == 1:
        return
    for reads in (1, _READS_OF_A_SAMPLE_IN_DOUBT):
        own: Marks = {}
        with world.together():
            own = marks(reads) if world.speaks_for_replica else {}
        found: dict[tuple[str, str, str], set[int | None]] = {}
        for key, mark in (item for of_rank in world.gather(own) for item in of_rank.items()):
            found.setdefault(key, set()).add(mark)
        if not (differing := [key for key, values in found.items() if len(values) > 1 and None not in values]):
            return
    name, what, _ = max(differing, key=lambda key: key[1] == "order")
    raise on_every_rank(
        BatchError(
            f"{where}: '{name}' has another {what} on each DP rank, so dividing its batches among them would lose "
            "samples. Build and seed it alike everywhere. If it is sharded already, tell the strategy with "
            "Trainer(use_distributed_sampler=False), or give a stage `lambda: iter(loader)`. If this is meant: "
            "checks=Checks(dp_differs=False)."
        )
    )


def fingerprints(batch: object) -> dict[str, int]:
    """A checksum of each tensor's shape and bytes."""
    prints = {}
    for path, value in tree.leaves(batch).items():
        if isinstance(value, Tensor) and (value.is_nested or value.layout is torch.strided):
            value = _dense(value)
            flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            start = zlib.crc32(repr(value.shape).encode())
            prints[tree.dotted(path)] = zlib.crc32(flat.view(torch.uint8).numpy().data, start) if len(flat) else start
    return prints


def _dense(tensor: Tensor) -> Tensor:
    return torch.cat([row.reshape(-1) for row in tensor.unbind()])[None] if tensor.is_nested else tensor


def _check_finite(path: tree.Path, tensor: Tensor, may_be_infinite: bool) -> None:
    tensor = _dense(tensor).detach()
    if tensor.layout is not torch.strided or tensor.is_meta or not tensor.numel():
        return
    # One pass that makes no copy: a NaN or an infinity anywhere shows in the extremes.
    low, high = map(float, (tensor.float() if tensor.element_size() == 1 else tensor).aminmax())
    if math.isnan(low) if may_be_infinite else not (math.isfinite(low) and math.isfinite(high)):
        numbers = on_host(tensor)
        _refuse(
            path, numbers, np.isnan(numbers) if may_be_infinite else ~np.isfinite(numbers), "is not finite", "finite"
        )


def _refuse(path: tree.Path, numbers: np.ndarray, bad: np.ndarray, reason: str, switch: str) -> None:
    if bad.any():
        at = np.argwhere(bad)[0].tolist()
        error = BadValue(
            f"'{tree.dotted(path)}' holds {numbers[tuple(at)].item()} at {at}, which {reason}. "
            f"If this is meant: checks=Checks({switch}=False)."
        )
        error.path, error.shape, error.at, error.switch = path, numbers.shape, at, switch
        raise error
