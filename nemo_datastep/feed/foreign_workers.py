"""Notice random draws in the workers of a loader that cannot be built again with our collate function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.randomness import HostState


class ForeignWorkers:
    """The workers of each `DataLoader` among `parts`. A loader's state does not hold their global generators."""

    def __init__(self, parts: list[Loader]) -> None:
        self._loaders = [part for part in parts if isinstance(part, DataLoader) and part.num_workers]
        self._drew = torch.tensor(False, device="cpu").share_memory_() if self._loaders else None

    @property
    def drew(self) -> bool:
        return self._drew is not None and bool(self._drew)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Workers that start inside this report their draws. Afterwards the loaders are as they were."""
        with ExitStack() as stack:
            for loader in self._loaders:
                assert self._drew is not None
                watch = _Watch(loader.worker_init_fn, loader.collate_fn, self._drew)
                stack.enter_context(patch.multiple(loader, worker_init_fn=watch.start, collate_fn=watch.collate))
            yield


class _Watch:
    """Each worker gets a copy, in which `drew` is memory that all share."""

    def __init__(self, start: Callable[[int], None] | None, collate: Callable[[Any], object], drew: Tensor) -> None:
        self._start = start
        self._collate = collate
        self._drew = drew
        self._at_start: HostState | None = None

    def start(self, worker: int) -> None:
        if self._start is not None:
            self._start(worker)
        self._at_start = HostState()

    def collate(self, samples: object) -> object:
        batch = self._collate(samples)
        if self._at_start is not None and not self._at_start.same_as(HostState()):
            self._drew.fill_(True)
        return batch
