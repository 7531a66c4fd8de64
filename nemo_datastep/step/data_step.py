"""`DataStep` and `default_data_step`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_datastep import live
from nemo_datastep._values import hyperparameter
from nemo_datastep.errors import BatchError
from nemo_datastep.step import jagged, own_move, tree
from nemo_datastep.step.field import Field
from nemo_datastep.step.layout import SPLITS
from nemo_datastep.step.move import Piece, deliver
from nemo_datastep.step.names import NONE, Signature, signature
from nemo_datastep.step.plan import Plan
from nemo_datastep.step.share import carry
from nemo_datastep.step.targets import READINGS
from nemo_datastep.topology import Rank

PROFILER_RANGE = "nemo_datastep.data_step"
_CACHED_PLANS = 256
# Asking costs a tenth of a call. A mock that a user's test puts in its place is asked every time.
_ASKED_ONCE = {torch.cuda.is_available: functools.cache(torch.cuda.is_available)}


class _Last(NamedTuple):
    """The last flat batch whose names and shapes decided everything. The next is nearly always like it.

    Its pieces go by key and not by path, so that a copy of the batch can stand for its leaves.
    """

    rank: Rank
    tensors: list[object]
    pieces: list[Piece]
    unneeded: dict[object, None]


def _plain_tensors(batch: dict[object, object]) -> list[object]:
    return [(k, v.shape, v.dtype) if type(v) is Tensor and not v.is_nested else None for k, v in batch.items()]


def unwrap(item: Any) -> Any:
    """The batch inside Lightning's `(batch, batch_idx, dataloader_idx)`, or `item` itself."""
    match item:
        # Lists, named tuples and (x, True, False) match such a pattern too, and they are batches.
        case tuple((batch, int(), int())) if type(item) is tuple and bool not in map(type, item[1:]):
            return batch
        case _:
            return item


def next_batch(dataloader_iter: Iterator[Any]) -> Any:
    """Take one batch from the iterator and unwrap it. `StopIteration` passes through."""
    if (batch := unwrap(next(dataloader_iter))) is None:
        raise BatchError(
            "The loader gave None in place of a batch. Iteration should end with StopIteration: "
            "return from the generator, and have the collate function return every batch."
        )
    return batch


@hyperparameter
@dataclass(frozen=True)
class DataStep:
    """Takes the next batch and gives one rank its share, on its device.

    fields: add to and override the conventional names, by key or by dotted path. Each is a `Field`, or
        a dict of its arguments.
    split: "zigzag" (Megatron's layout), "contiguous", or `None` when the model cuts for itself.
    pad: whether to pad to the length that the layout needs. If not, such a batch is refused.
    required: keys that every batch must have; "a|b" means either.
    labels: "shifted" if `labels[i]` is the target at position i, "unshifted" if that is `labels[i + 1]`.
        "auto" goes by the names, and refuses values that plainly say otherwise.
    """

    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    split: str | None = "zigzag"
    pad: bool = True
    required: tuple[str, ...] = ()
    labels: str = dataclasses.field(default="auto", kw_only=True)  # subclasses have positional fields after it

    _is_built_in = True  # each class says so for itself

    def __post_init__(self) -> None:
        if self.split is not None and self.split not in SPLITS:
            raise ValueError(f"DataStep(split={self.split!r}): use one of {SPLITS}, or None.")
        if self.labels not in READINGS:
            raise ValueError(f"DataStep(labels={self.labels!r}): use one of {READINGS}.")
        fields = {str(key): _as_field(key, value) for key, value in self.fields.items()}
        required = (self.required,) if isinstance(self.required, str) else tuple(self.required)
        object.__setattr__(self, "fields", fields)
        object.__setattr__(self, "required", required)

    def __call__(
        self,
        dataloader_iter: Iterator[Any],
        *,
        rank: Rank | None = None,
        device: torch.device | str | None = None,
    ) -> Any:
        """One `next()`, then `post_dataloading_process`. `rank` defaults to this process's own."""
        rank = rank or live.current_rank()
        if device is None and rank.device is None and hasattr(dataloader_iter, "data_fetcher"):
            device = live.lightning().device_of(dataloader_iter)
        if device is not None:
            rank = dataclasses.replace(rank, device=str(device))
        if not torch.autograd._profiler_enabled():  # a range costs as much as the rest of the call
            return self.post_dataloading_process(next_batch(dataloader_iter), rank)
        with torch.profiler.record_function(PROFILER_RANGE):
            return self.post_dataloading_process(next_batch(dataloader_iter), rank)

    def post_dataloading_process(self, raw: Any, rank: Rank) -> Any:
        """All that follows the fetch: describe, pad, route, cut and move. The one method to override.

        Returns a batch with the structure and types of `raw`, which is left unchanged. Whatever an
        override returns reaches the forward step as it is.

        Inputs for the first stage (tokens) are `None` on later stages, which get activations from the
        pipeline in their place; labels are `None` before the last. Keyword arguments for all stages
        (masks, positions, boundaries) do not travel through the pipeline, so every stage makes its
        own. Derive those from `raw`, which is whole on every rank, or from keys with `on="all"`.
        """
        has_cuda = _ASKED_ONCE.get(torch.cuda.is_available, torch.cuda.is_available)
        device, scope = rank.device or ("cuda" if has_cuda() else None), live.current_scope()
        last = vars(self).get("_last")
        if last and last.rank is rank and scope is None and type(raw) is dict and last.tensors == _plain_tensors(raw):
            deliver(batch := raw | last.unneeded, last.pieces, device)
            return batch
        movers: list[tree.Path] = []
        values, added = tree.leaves(raw, movers=movers), []
        plan = self._plan(signature(values), rank)
        if plan.flattens:
            flat = jagged.flattened(values, plan.entries, plan.texts)
            added = [path for path in flat if path not in values]
            values |= flat
            plan = self._plan(signature(values), rank)
        travels = scope is not None and scope.carried is not None
        pieces, unneeded, new, layouts, descriptions = plan.work(values, travels)
        added += new
        for path in unneeded:
            values[path] = None
        if plan.is_static and scope is None and type(raw) is dict and None not in (tensors := _plain_tensors(raw)):
            by_key = [piece._replace(path=piece.path[0]) for piece in pieces]
            vars(self)["_last"] = _Last(rank, tensors, by_key, {key: None for (key,) in unneeded})
        if movers:
            movers, pieces = own_move.divide(movers, plan.entries, pieces, unneeded + added)
        deliver(values, pieces, device)
        if scope is not None:
            scope.layout = layouts.get("")
        if descriptions:
            carry(descriptions, plan.by_text(layouts), rank.cp, values, added)
        for path in movers:
            values[path] = own_move.moved(raw, path, values, device)
        return tree.rebuild(raw, values, added)

    def extend(self, fields: Mapping[str, Field] | None = None, **changes: Any) -> DataStep:
        """This step with more fields, or with other settings: `presets.gpt.extend({"w": Field()})`."""
        return dataclasses.replace(self, fields={**self.fields, **(fields or {})}, **changes)

    @functools.cached_property
    def _plan(self) -> Callable[[Signature, Rank], Plan]:
        @functools.lru_cache(maxsize=_CACHED_PLANS)
        def plan(leaves: Signature, rank: Rank) -> Plan:
            self._check_required(leaves)
            return Plan(self.fields, self.split, self.pad, self.labels, leaves, rank)

        return plan

    def _check_required(self, leaves: Signature) -> None:
        paths = [path for path, _, kind in leaves if kind != NONE]
        present = {key for path in paths for key in (*path, tree.dotted(path))}
        if missing := [key for key in self.required if present.isdisjoint(key.split("|"))]:
            lacks = ", ".join(" or ".join(map(repr, key.split("|"))) for key in missing)
            raise BatchError(
                f"The batch lacks {lacks}, which this step requires; it has "
                f"{[tree.dotted(path) for path in paths]}. Rename the key in the collate function, or "
                "use step.extend(required=(...))."
            )

    def __hash__(self) -> int:
        return hash((frozenset(self.fields.items()), self.split, self.pad, self.required, self.labels))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_plan", "_last")}

    def __init_subclass__(cls) -> None:
        torch.serialization.add_safe_globals([cls])


def is_pure(data_step: object) -> bool:
    """Whether the step holds no user code, and so may run early and in another thread."""
    return "_is_built_in" in vars(type(data_step))


def cuts(data_step: object) -> bool:
    """Whether the model gets a CP rank's tokens only. A step of the user's is taken to cut."""
    return getattr(data_step, "split", "zigzag") is not None


def _as_field(key: str, value: Field | Mapping[str, Any]) -> Field:
    if isinstance(value, Mapping):  # from a config file, where YAML reads the key `on` as True
        return Field(**{"on" if name is True else name: setting for name, setting in value.items()})
    if not isinstance(value, Field):
        raise TypeError(f"fields[{key!r}] must be a Field, such as Field(on='last', seq_dim=1), not {value!r}.")
    return value


# An instance, not a function, so that it is not bound as a method when it is a class attribute.
default_data_step = DataStep()
