"""`PackedLoader`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.building import MakesSource
from nemo_datastep.feed.feed import Feed, Stage
from nemo_datastep.feed.loaders import Loader, length_of
from nemo_datastep.feed.resumable import Resumable
from nemo_datastep.feed.source import Fingerprint, Shard
from nemo_datastep.feed.steps import Ramp
from nemo_datastep.packing import plan
from nemo_datastep.packing.items import Sizes
from nemo_datastep.packing.measuring import Lengths, lengths_to_keep, measure
from nemo_datastep.packing.source import KIND, Packed

_TOO_LONG = ("error", "split", "truncate")


@dataclass(frozen=True, eq=False)
class Settings(MakesSource):
    dataset: Loader
    sizes: Sizes
    fingerprint: Fingerprint
    max_tokens: int
    step_size: Ramp
    counts_tokens: bool
    truncates: bool
    shuffle: bool
    seed: int | None
    microbatches: int | str
    per_sample: frozenset[str]
    cost: dict[str, Any]
    workers: dict[str, Any]

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        return np.minimum(lengths, self.max_tokens) if self.truncates else lengths

    def source(self, name: str, shard: Shard) -> Packed:
        return Packed(self, name, shard)


class PackedLoader(MakesSource, Resumable):
    """Packs a map-style dataset of ragged samples into rows, and plans each step for this run's layout.

    A step's samples depend on the seed and the step alone. Give one of the two step sizes, as a number or as a
    function of the step. Both count over all DP ranks.

    An item that is a list of samples is a group: it stays in one row, adjacent and in order. The samples of one chat
    stay in one step. Either counts as one towards `samples_per_step`.

    max_tokens: the most in a row before the CP cut, padding included.
    too_long: "error", "split" or "truncate", for samples of more than `max_tokens`.
    lengths: each sample's number of tokens. Without them, the whole dataset is read and checked now.
    seed: of the shuffle, in place of the run's.
    per_sample: keys whose lists or tensors belong to the sample as a whole.
    microbatches, hidden_size, overhead: as for `plan_step`.
    The rest are `DataLoader`'s.
    """

    def __init__(
        self,
        dataset: Loader,
        *,
        max_tokens: int,
        samples_per_step: int | Callable[[int], int] | None = None,
        tokens_per_step: int | Callable[[int], int] | None = None,
        shuffle: bool = True,
        too_long: str = "error",
        lengths: Lengths | None = None,
        seed: int | None = None,
        per_sample: Collection[str] = (),
        microbatches: int | str = "auto",
        hidden_size: int = plan.HIDDEN_SIZE,
        overhead: float = plan.OVERHEAD,
        num_workers: int = 0,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
    ) -> None:
        if (size := tokens_per_step if samples_per_step is None else samples_per_step) is None or (
            None not in (samples_per_step, tokens_per_step)
        ):
            raise ValueError("PackedLoader needs either samples_per_step or tokens_per_step.")
        step_size = Ramp(size, "tokens_per_step" if samples_per_step is None else "samples_per_step")
        step_size.at(0)
        max_tokens = Ramp(operator.index(max_tokens), "max_tokens").at(0)
        plan.check_options(microbatches, hidden_size, overhead)
        if too_long not in _TOO_LONG:
            raise ValueError(f"too_long must be one of {_TOO_LONG}, not {too_long!r}.")
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__") or length_of(dataset) is None:
            raise TypeError(f"PackedLoader needs a dataset with len() and [index], not a {type(dataset).__name__}.")
        if not len(dataset):
            raise BatchError("PackedLoader's dataset is empty.")
        keys = frozenset([per_sample] if isinstance(per_sample, str) else per_sample)
        measured = measure(dataset, lengths, max_tokens, too_long, keys, num_workers)
        self.dataset = dataset
        self.rows_per_step = None if isinstance(microbatches, str) else int(microbatches)
        self._settings = Settings(
            dataset=dataset,
            sizes=measured.sizes,
            fingerprint=measured.fingerprint,
            max_tokens=max_tokens,
            step_size=step_size,
            counts_tokens=samples_per_step is None,
            truncates=too_long == "truncate",
            shuffle=shuffle,
            seed=seed,
            microbatches=microbatches,
            per_sample=keys,
            cost={"hidden_size": hidden_size, "overhead": overhead},
            workers={
                "num_workers": num_workers,
                "pin_memory": pin_memory,
                "persistent_workers": persistent_workers,
                "prefetch_factor": prefetch_factor,
            },
        )

    @functools.cached_property
    def lengths(self) -> Lengths:
        """What a later run may pass as `lengths`."""
        return lengths_to_keep(self._settings.sizes)

    def source(self, name: str, shard: Shard) -> Packed:
        return self._settings.source(name, shard)

    def new_feed(self, shard: Shard) -> Feed:
        # Under the strategy's name for it, so that the shuffle is the same there.
        return Feed(KIND, [Stage("train", 0, self._settings)], shard)
