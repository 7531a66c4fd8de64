"""`RoundRobin`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nemo_datastep.feed.building import InTurn, check_loader
from nemo_datastep.feed.feed import Feed, Stage
from nemo_datastep.feed.resumable import Resumable
from nemo_datastep.feed.source import Shard


class RoundRobin(InTurn, Resumable):
    """Reads one batch from each loader in turn. One that ends leaves the rotation.

    `loaders` is a list, or a dict whose keys name them in the log. Each is an iterable of batches or a
    function that builds one. Iteration goes on where it stopped, and begins a new epoch after the end.
    """

    def __init__(self, loaders: list[Any] | dict[str, Any]) -> None:
        if not isinstance(loaders, (list, tuple, Mapping)) or not loaders:
            raise ValueError("RoundRobin needs a list of at least one loader: RoundRobin([first, second]).")
        named = loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders)
        super().__init__({str(name): loader for name, loader in named})
        for name, loader in self.loaders.items():
            check_loader(loader, f"RoundRobin's loader {name}")

    def new_feed(self, shard: Shard) -> Feed:
        # Not `self`: in a reference cycle, workers would stay until a collection, and then stall it.
        return Feed("RoundRobin", [Stage("rotation", 0, InTurn(self.loaders))], shard)
