"""Checks on raw batches: their values on the host, and that the right ranks hold the same ones."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_datastep._values import hyperparameter
from nemo_datastep.errors import BatchError
from nemo_datastep.feed.peers import Peers, on_every_rank
from nemo_datastep.step import field as names
from nemo_datastep.step import tree
from nemo_datastep.topology import Rank

_ID_KEYS = ("tokens", "input_ids", "input", "text", "text_enc", "text_dec", "decoder_input_ids")


@hyperparameter
@dataclass(frozen=True)
class Checks:
    """What is checked on the first `steps` steps of each stage and after a resume, or on every step.

    peers_match: TP, PP and CP peers hold the same batches.
    dp_differs: DP ranks do not, and they deal from one and the same order.
    token_ids: ids and trained-on labels are in the vocabulary. `vocab_size` defaults to the model's.
    finite: floats are finite. Attention masks may hold infinities.
    """

    steps: int = 3
    every_step: bool = False
    peers_match: bool = True
    dp_differs: bool = True
    token_ids: bool = True
    finite: bool = True
    vocab_size: int | None = None

    def check_values(self, batch: Any) -> None:
        """Raise a `BatchError` that names the first key with an impossible value."""
        values = tree.leaves(batch)
        for path, tensor in values.items():
            if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
                continue
            name = tree.name_of(path)
            if tensor.is_floating_point():
                if self.finite:
                    wide = tensor.float() if tensor.element_size() == 1 else tensor
                    bad = wide.isnan() if name in names.MASKS else ~wide.isfinite()
                    _refuse(path, tensor, bad, "is not finite", "finite")
            elif self.token_ids and name in _ID_KEYS + names.LABELS and not tensor.is_complex():
                ids = tensor.long()
                bad = ids < 0 if self.vocab_size is None else (ids < 0) | (ids >= self.vocab_size)
                if name in names.LABELS:
                    bad &= _trained_on(ids, values.get((*path[:-1], "loss_mask")))
                reason = "is negative" if self.vocab_size is None else f"is not in 0..{self.vocab_size - 1}"
                _refuse(path, ids, bad, f"{reason}, so it is no token id", "token_ids")

    def check_step(self, batches: list[Any], order_marks: dict[Any, int], where: str, rank: Rank, peers: Peers) -> None:
        """Check one step's microbatches on all ranks together. Every rank raises the same error."""
        fault, prints = None, []
        try:
            for batch in batches:
                self.check_values(batch)
                prints.append(fingerprints(batch) if rank.topology.world_size > 1 else {})
        except BatchError as error:
            fault = f"on rank {rank}, {error}" if rank.topology.world_size > 1 else str(error)
        reports = peers.gather((fault, rank, prints, order_marks))
        fault = next((report[0] for report in reports if report[0]), None) or self._compare(reports)
        if fault:
            raise on_every_rank(BatchError(f"{where}: {fault}"))

    def _compare(self, reports: list[Any]) -> str | None:
        by_dp: dict[int, tuple[Rank, list[dict[str, int]]]] = {}
        orders: dict[Any, int] = {}
        for _, rank, prints, order_marks in reports:
            first, expected = by_dp.setdefault(rank.dp, (rank, prints))
            if self.peers_match and prints != expected:
                pairs = zip(prints, expected, strict=False)
                key = next((k for a, b in pairs for k in a | b if a.get(k) != b.get(k)), None)
                return (
                    f"{f'{key!r}' if key else 'the number of microbatches'} differs between rank {first} and rank "
                    f"{rank}, which must hold the same batch. Shard the data by DP rank only, and call "
                    "seed_everything before building it. If this is meant: checks=Checks(peers_match=False)."
                )
            for source, mark in order_marks.items():
                if self.dp_differs and orders.setdefault(source, mark) != mark:
                    return (
                        f"the sampler of '{source[0]}' gives each DP rank another order, so dealing its batches "
                        "would lose some and repeat others. Seed it alike everywhere or, if it shards the data "
                        "itself, pass Trainer(use_distributed_sampler=False). If this is meant: "
                        "checks=Checks(dp_differs=False)."
                    )
        seen: dict[str, int] = {}
        for _, rank, prints, order_marks in reports:
            # Ranks that are in different epochs of a repeating source may meet the same sample by right.
            dp, held = rank.dp, repr((prints, list(order_marks)))
            if self.dp_differs and any(prints) and seen.setdefault(held, dp) != dp:
                return (
                    f"DP ranks {seen[held]} and {dp} hold the same {list(prints[0])}. Only a map-style "
                    "DataLoader is dealt to the DP ranks; shard any other by current_rank().dp. For constant "
                    "synthetic data: checks=Checks(dp_differs=False)."
                )
        return None


def fingerprints(batch: Any) -> dict[str, int]:
    """A checksum of each tensor's shape and bytes."""
    prints = {}
    for path, value in tree.leaves(batch).items():
        if isinstance(value, Tensor) and value.layout is torch.strided:
            flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            start = zlib.crc32(repr(value.shape).encode())
            prints[tree.dotted(path)] = zlib.crc32(flat.view(torch.uint8).numpy().data, start) if len(flat) else start
    return prints


def _trained_on(labels: Tensor, loss_mask: Any) -> Tensor:
    if labels.ndim < 2:  # classes or scores of whole rows
        return torch.zeros_like(labels, dtype=torch.bool)
    counted = labels != names.IGNORE_INDEX
    return counted & (loss_mask != 0) if getattr(loss_mask, "shape", None) == labels.shape else counted


def _refuse(path: tree.Path, tensor: Tensor, bad: Tensor, reason: str, switch: str) -> None:
    if bad.any():
        at = bad.nonzero()[0].tolist()
        raise BatchError(
            f"'{tree.dotted(path)}' holds {tensor[tuple(at)].item()} at {at}, which {reason}. "
            f"If this is meant: checks=Checks({switch}=False)."
        )
