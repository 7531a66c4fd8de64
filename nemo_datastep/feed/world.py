"""This process among all ranks, and their agreements. Those are made on the host, so they never wait for a GPU."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nemo_datastep import errors
from nemo_datastep.topology import Rank

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_HOST = torch.device("cpu")
_SHARED_ERRORS = (errors.BatchError, errors.DataExhausted, errors.LayoutError, errors.ResumeError, OSError)
_SECONDS_BETWEEN_HEARTBEATS = 0.5
_gloo_groups: dict[object, dist.ProcessGroup] = {}
_arrivals: Counter[str] = Counter()
_patient: ContextVar[World | None] = ContextVar("nemo_datastep_patient", default=None)


class World:
    """Every rank must build this, and make the same calls."""

    def __init__(self, rank: Rank, timeout: timedelta | None = None) -> None:
        self.rank, self._group, self._heartbeat_at = rank, _host_group(timeout), 0.0
        self.speaks_for_replica = rank.tp == rank.cp == rank.pp == 0
        self.is_first = self.speaks_for_replica and rank.dp == 0
        self._dp_peers: list[int] = []

    def largest(self, *numbers: int) -> list[int]:
        if self._group is None:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * (self._group.size() if self._group else 1)
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        if self._group is None:
            return [value]
        values = [value] * self._group.size() if self._group.rank() == 0 else None
        dist.gather_object(value, values, 0, self._group)
        return values or []

    def send(self, value: object, process: int) -> None:
        dist.send_object_list([value], process, self._group, device=_HOST)

    def receive(self, process: int) -> Any:
        received: list[Any] = [None]
        dist.recv_object_list(received, process, self._group, device=_HOST)
        return received[0]

    def send_numbers(self, numbers: Sequence[int], process: int, tag: int) -> dist.Work:
        """It returns at once. Wait for the result before dropping it."""
        sending = dist.isend(torch.tensor(numbers, dtype=torch.int64, device="cpu"), process, self._group, tag)
        assert sending is not None
        return sending

    def receive_numbers(self, count: int, process: int, tag: int) -> list[int]:
        numbers = torch.empty(count, dtype=torch.int64, device="cpu")
        dist.recv(numbers, process, self._group, tag)
        return numbers.tolist()

    def dp_peers(self) -> list[int]:
        """The processes that differ from this one in their DP rank alone, in its order. All ranks must call."""
        if not self._dp_peers:
            own = self.rank.tp, self.rank.pp, self.rank.cp
            places = enumerate(self.gather((own, self.rank.dp)))
            by_dp = {dp: process for process, (place, dp) in places if place == own}
            self._dp_peers = [by_dp[dp] for dp in sorted(by_dp)]
        return self._dp_peers

    def agree(self, error: Exception | None, *numbers: int) -> list[int]:
        """The largest of each number. If any rank has an error, every rank raises instead."""
        failed, *largest = self.largest(error is not None, *numbers)
        if not failed:
            return largest
        kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
        text = str(error) if kind is not RuntimeError else f"{type(error).__name__}: {error}"
        reports = self.gather(None if error is None else (kind, text))
        if error is None:
            rank, (kind, text) = next((rank, report) for rank, report in enumerate(reports) if report)
            error = kind(f"Rank {rank} failed: {text}")
        raise on_every_rank(error)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body fails on any rank, every rank raises."""
        error = None
        try:
            yield
        except Exception as raised:
            error = raised
        self.agree(error)

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Wait for every rank to leave the body, past the timeout for as long as one calls `heartbeat`."""
        token, self._heartbeat_at = _patient.set(self), time.monotonic()
        try:
            yield
        finally:
            _patient.reset(token)
        while self.largest(False)[0]:
            pass

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Whether every rank gets to this place in time. No collective is used: others may wait in another one."""
        if self._group is None:
            return True
        store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + seconds
        _arrivals[place] += 1
        key = f"nemo_datastep/{place}/{_arrivals[place]}"
        try:
            store.add(key, 1)
            while (arrived := store.add(key, 0)) < self._group.size() and time.monotonic() < deadline:
                time.sleep(0.05)
            # The first rank to stop waiting decides for all.
            return store.compare_set(f"{key}/all", "", str(arrived == self._group.size())) == b"True"
        except RuntimeError:  # the rank that held the store is gone
            return False


def heartbeat() -> None:
    """Tell the ranks that wait patiently, if any do, that this one is getting on."""
    if (world := _patient.get()) and time.monotonic() - world._heartbeat_at > _SECONDS_BETWEEN_HEARTBEATS:
        world.largest(True)
        world._heartbeat_at = time.monotonic()


def is_first_process() -> bool:
    """For what is shown once. Before the ranks have joined, their launcher's variables tell."""
    if dist.is_initialized():
        return dist.get_rank() == 0
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))


def on_every_rank(error: E) -> E:
    """Mark an error that all ranks raise together, so that none of them has to be stopped."""
    vars(error)["raised_on_every_rank"] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    return getattr(error, "raised_on_every_rank", False)


def _host_group(timeout: timedelta | None) -> dist.ProcessGroup | None:
    # Under the fake backend, which `capture` uses, this is the only process.
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return None
    if (world := dist.group.WORLD) is None or dist.get_backend() == "gloo":
        return world
    if world not in _gloo_groups:
        _gloo_groups.clear()
        _gloo_groups[world] = dist.new_group(backend="gloo", timeout=timeout)
    return _gloo_groups[world]
