"""A batch's description as it travels with a rank's share, and the way from a batch back to it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.step import documents, jagged, tree
from nemo_datastep.step.cut import TokenCut
from nemo_datastep.step.description import Description, flat_texts
from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.step.host import host_tensor, on_host, to_device, version
from nemo_datastep.step.keys import Keys, Tensors, keys_in, main_keys
from nemo_datastep.step.layout import Layout
from nemo_datastep.step.rows import Rows, read_rows
from nemo_datastep.step.targets import Targets, moved_left, read_targets
from nemo_datastep.step.tree import Leaves

_ROW_ROLES = ("positions", "mask", "document_numbers", "boundaries")

# For hosts that give a microbatch no scope: what the step decided, by the tensors that it gave.
_by_tensor = WeakIdKeyDictionary()

_CUT_WITHOUT_BOUNDARIES = (
    "The rows hold several documents, but the data step cut them over CP without boundaries, so the documents "
    "would attend to each other. Have default_data_step make the cut."
)
_CUT_BEFORE_THE_SHIFT = (
    "The data step cut unshifted labels over CP, after which they cannot be shifted. Have default_data_step make "
    "the cut, or add 'shift_labels' before it."
)
_CHANGED_AFTER_THE_SHIFT = (
    "'labels' or 'loss_mask' changed after the data step made 'shift_labels', which are the targets, so the change "
    "would be lost. Make it before the step, or change 'shift_labels'."
)
_MARKS_CHANGED_AFTER_THE_SHIFT = (
    "'attention_mask' or the documents changed after the data step made 'shift_labels' from them, so padding or "
    "another document would be trained on. Make the change before the step."
)


@dataclass(frozen=True, eq=False)
class Part:
    """Which slots of a text's rows one rank holds. Without a `layout`, it holds all that `rows` describes.

    is_whole: False where `rows` describes only what is left after a cut that the step did not make.
    fault: why no model can be run on this part.
    """

    rows: Rows
    layout: Layout | None = None
    cp_rank: int = 0
    is_whole: bool = True
    fault: str | None = None

    def cut(self, table: Tensor, fill: float) -> Tensor:
        """The rank's share of a [B, S] table."""
        if self.layout is None:
            return table
        owned = self.layout.owned(self.cp_rank)
        return TokenCut(tuple(table.shape), 1, owned, fill, self.layout.merged_rows).copy(table)

    @functools.cached_property
    def padding(self) -> Tensor | None:
        """On the host: True on the rank's slots that hold no token. `None` if no rank has such a slot."""
        real = self.rows.real()
        if real.all() and not (self.layout and self.layout.is_padded):
            return None
        return self.cut(torch.from_numpy(~real), True)

    @property
    def documents(self) -> documents.Documents | None:
        """The documents that attention keeps apart, with the padding that the step added."""
        if not self.rows.packed or self.rows.documents is None:
            return None
        if self.layout is None or not self.layout.packed:
            return self.rows.documents
        return documents.Documents(self.layout.padded, self.rows.documents.real)


class _Given(NamedTuple):
    """A tensor as the step gave it. The alias shares its memory and its count of changes."""

    alias: Tensor
    version: int
    itself: weakref.ref[Tensor]

    def is_still(self, tensor: Tensor) -> bool:
        alias = self.alias
        if tensor is self.itself():
            return version(tensor) == self.version
        if alias.shape != tensor.shape or version(alias) != self.version:
            return False
        same_memory = (alias.data_ptr(), alias.stride(), alias.dtype) == (
            tensor.data_ptr(),
            tensor.stride(),
            tensor.dtype,
        )
        return same_memory or bool((alias.to(tensor.device) == tensor).all())


class Carried:
    """What is known of one text in a rank's batch. It holds for as long as the tensors behind it do."""

    def __init__(self, part: Part, targets: Targets, tensors: Tensors, made_shift_labels: bool = False) -> None:
        self.part, self.targets, self._shape = part, targets, tensors.shape
        self._made_shift_labels = made_shift_labels
        self._given = {
            role: _Given(tensor.detach(), version(tensor), weakref.ref(tensor))
            for role, tensor in tensors._asdict().items()
            if tensor is not None and tensor.layout is torch.strided
        }

    def holds(self, tensors: Tensors, *roles: str) -> bool:
        pairs = ((self._given.get(role), getattr(tensors, role)) for role in roles)
        return all(given is now if given is None or now is None else given.is_still(now) for given, now in pairs)

    def gave(self, role: str, tensor: Tensor | None) -> bool:
        """Whether this is the very tensor that the step gave in that role, or a view of it."""
        given = self._given.get(role)
        if given is None or tensor is None or version(given.alias) != given.version:
            return False
        return tensor is given.itself() or (given.alias.data_ptr(), given.alias.numel()) == (
            tensor.data_ptr(),
            tensor.numel(),
        )

    def holds_rows(self, tensors: Tensors) -> bool:
        same_shape = None in (self._shape, tensors.shape) or self._shape == tensors.shape
        return same_shape and self.holds(tensors, *_ROW_ROLES)

    def holds_targets(self, tensors: Tensors) -> bool:
        # Weights may be edited freely while they are used as they are. Adding them changes what the names say.
        used_as_they_are = self.targets.shifted and tensors.weights is not None and "weights" in self._given
        return self.holds(tensors, "labels", "shift_labels", *(() if used_as_they_are else ("weights",)))

    def has_stale_targets(self, tensors: Tensors) -> bool:
        """Whether `shift_labels` are still the step's own. Ask when what they were made from has changed."""
        if not self._made_shift_labels or tensors.shift_labels is None or tensors.labels is tensors.shift_labels:
            return False
        return self.holds(tensors, "shift_labels")


def carry(
    descriptions: Iterable[Description],
    layouts: dict[Keys, Layout],
    cp_rank: int,
    values: Leaves,
    added: list[tree.Path],
) -> None:
    """Let the descriptions travel with `values`, the leaves that the step is about to return."""
    scope, new = live.current_scope(), set(added)
    for description in descriptions:
        keys, targets = description.keys, description.targets
        part = Part(description.rows, layouts.get(keys), cp_rank)
        if targets.weights is not None:
            targets = dataclasses.replace(targets, weights=part.cut(targets.weights, 0))
        carried = Carried(part, targets, _flat(keys.pick(values)), keys.shift_labels in new)
        if scope is not None and scope.carried is not None:
            scope.carried.append(carried)
            continue
        for path in (keys.labels, keys.positions, keys.mask, keys.document_numbers):
            if path and isinstance(tensor := values.get(path), Tensor) and not tensor.is_nested:
                if part.layout is None or tensor.ndim != 2:  # the input's own tensor may go to other steps too
                    values[path] = tensor = tensor.view_as(tensor)
                _by_tensor[tensor] = carried


def _flat(tensors: Tensors) -> Tensors:
    if not any(tensor is not None and tensor.is_nested for tensor in tensors):
        return tensors
    return Tensors._make(
        jagged.joined(tensor, role == "positions") if tensor is not None and tensor.is_nested else tensor
        for role, tensor in tensors._asdict().items()
    )


class Share:
    """One text of a batch as a model or a loss gets it.

    What the data step decided on the raw batch holds while the tensors are the ones that it gave. A batch
    that a user's own step made, or that was changed since, is described as it stands, by the same rules.
    """

    def __init__(self, batch: object, choose: Callable[[tuple[Keys, ...]], Keys] = main_keys) -> None:
        self._values = tree.leaves(batch)
        self.keys = choose(keys_in(self._values))
        picked, scope = self.keys.pick(self._values), live.current_scope()
        self.tensors = _flat(picked)
        known = list(scope.carried or ()) if scope is not None else []
        known += [_by_tensor[tensor] for tensor in picked if tensor is not None and tensor in _by_tensor]
        tokens, labels = self.tensors.tokens, self.tensors.labels
        self._known: list[Carried] = sorted(
            known, key=lambda k: not (k.gave("tokens", tokens) or k.gave("labels", labels))
        )
        self._is_cut = live.current_rank().topology.cp > 1

    @functools.cached_property
    def device(self) -> torch.device:
        tensors = (*self.tensors, *documents.boundary_keys(self._values).values())
        default = torch.device(live.current_rank().device or "cpu")
        return next((tensor.device for tensor in tensors if tensor is not None), default)

    @functools.cached_property
    def part(self) -> Part:
        return (
            next((one.part for one in self._known if one.holds_rows(self.tensors)), None) or self._part_as_it_stands()
        )

    @functools.cached_property
    def targets(self) -> Targets:
        if known := next((one for one in self._known if one.holds_targets(self.tensors)), None):
            return known.targets if self._has_same_marks(known) else self._with_new_marks(known)
        if stale := next((one for one in self._known if one.has_stale_targets(self.tensors)), None):
            return dataclasses.replace(stale.targets, objection=_CHANGED_AFTER_THE_SHIFT)
        rows = None if self._is_cut else self._part_as_it_stands().rows
        # A batch that was cut for another rank than the running one is shorter than its boundaries say.
        is_cut = rows is None or self.tensors.shape not in (None, rows.shape)
        if rows is None or is_cut:
            rows = read_rows(self.keys, self.tensors, marks=False)
        targets = read_targets(self.keys, self.tensors, rows, "auto")
        if is_cut and not targets.shifted and self.tensors.labels is not None:
            if self.tensors.shift_labels is None:
                return dataclasses.replace(targets, objection=_CUT_BEFORE_THE_SHIFT)
            # A slot's neighbour in a cut row need not be the token that follows it.
            return dataclasses.replace(targets, weights=None if rows.keep is None else torch.from_numpy(rows.keep))
        return targets

    def _has_same_marks(self, known: Carried) -> bool:
        """Whether padding and documents are still those that the known targets were worked out from."""
        if self.tensors.labels is None or known.holds_rows(self.tensors):
            return True
        mask, before = self.tensors.per_token(self.tensors.mask), known.part
        if mask is not None and not known.holds(self.tensors, "mask"):
            keep = read_rows(self.keys, self.tensors, marks=False).keep
            is_padding = torch.zeros(mask.shape, dtype=torch.bool) if keep is None else torch.from_numpy(~keep)
            was_padding = torch.zeros_like(is_padding) if before.padding is None else before.padding
            if is_padding.shape == was_padding.shape and not torch.equal(is_padding, was_padding):
                return False
        rows = self.part.rows
        is_comparable = before.layout is None and rows.shape == before.rows.shape
        return not is_comparable or not (before.rows.continued() & ~rows.continued()).any()

    def _with_new_marks(self, known: Carried) -> Targets:
        if known.has_stale_targets(self.tensors):
            return dataclasses.replace(known.targets, objection=_MARKS_CHANGED_AFTER_THE_SHIFT)
        reading = "shifted" if known.targets.shifted else "unshifted"
        rows = read_rows(self.keys, self.tensors, marks=False) if self._is_cut else self.part.rows
        if self._is_cut and not known.targets.shifted:  # A slot's neighbour in a cut row need not be the next token.
            weights = None if rows.keep is None else torch.from_numpy(rows.keep)
        else:
            weights = read_targets(self.keys, self.tensors, rows, reading).weights
        return dataclasses.replace(known.targets, weights=weights)

    def _part_as_it_stands(self) -> Part:
        values, tensors = self._values, self.tensors
        if any(isinstance(value, Tensor) and value.is_nested for value in values.values()):
            values = flat_texts(values, {})[0]
            tensors = self.keys.pick(values)
        if not (bounds := list(documents.boundary_keys(values).values())):
            rows = read_rows(self.keys, tensors)
            fault = _CUT_WITHOUT_BOUNDARIES if rows.packed and self._is_cut else None
            return Part(rows, is_whole=not self._is_cut, fault=fault)
        count = len(bounds[0]) if bounds[0].ndim == 2 else 1
        end = max(int(on_host(tensor).max(initial=0)) for tensor in bounds)
        # After a cut the row is shorter than its boundaries, which then cover all of it.
        found = documents.from_boundaries(values, count, max(end, tensors.shape[1] if tensors.shape else 0))
        slots, rank = int(found.lengths.sum()), live.current_rank()
        if tensors.shape and np.prod(tensors.shape) == slots:
            return Part(read_rows(self.keys, tensors, found, marks=False))
        rows = Rows((1, slots), found, True, positioned=tensors.positions is not None)
        layout = Layout("zigzag", rank.topology.cp, found.lengths, found.lengths, packed=True)
        return Part(rows, layout if self._is_cut else None, rank.cp)

    def labels(self) -> Tensor | None:
        """Each position's own target."""
        labels, given = self.tensors.labels, self.tensors.shift_labels
        if labels is None or given is not None:
            return None if labels is None else given
        if self.targets.shifted or self._is_cut:  # then there is an objection
            return labels
        part = self.part
        if part.layout is None:
            return moved_left(labels, part.rows, IGNORE_INDEX)
        # The step has padded the documents without cutting them, as for sequence parallelism.
        has_next = moved_left(torch.ones(part.rows.shape, dtype=torch.bool), part.rows, False)
        return labels.roll(-1, 1).masked_fill(to_device(~part.cut(has_next, False), labels.device), IGNORE_INDEX)

    def weights(self, labels: Tensor | None) -> Tensor | None:
        """What each position's loss weighs. Labels of -100 weigh nothing."""
        weights = self.tensors.weights
        if self.targets.weights is not None and (weights is not None or labels is not None):
            weights = to_device(self.targets.weights, self.device)
        if labels is None or labels.is_floating_point() or (weights is not None and weights.shape != labels.shape):
            return weights
        counted = labels.long() != IGNORE_INDEX
        return counted if weights is None else weights * counted

    @property
    def has_constant_weights(self) -> bool:
        """Whether each token has one, through which no gradient flows."""
        weights = self.tensors.weights if self.targets.weights is None else self.targets.weights
        labels = self.tensors.labels
        if labels is None or labels.is_floating_point():
            return False
        return weights is None or (weights.shape == labels.shape and not weights.requires_grad)

    def targets_on_the_host(self) -> tuple[Tensor, Tensor]:
        """`labels()` and their `weights()`, from the copies that the data step has left on the host."""
        twin = copy.copy(self)
        twin.part, twin.targets, twin.device = self.part, self.targets, torch.device("cpu")
        if self.targets.weights is not None:
            twin.targets = dataclasses.replace(self.targets, weights=host_tensor(self.targets.weights))
        roles = [role for role in ("labels", "shift_labels", "weights") if getattr(self.tensors, role) is not None]
        twin.tensors = self.tensors._replace(**{role: host_tensor(getattr(self.tensors, role)) for role in roles})
        labels = twin.labels()
        weights = twin.weights(labels)
        assert labels is not None and weights is not None
        return labels, weights

    def positions(self) -> Tensor | None:
        """The batch's own, or each token's place in its sample. Padding gets 0, which every table has."""
        part, positions = self.part, self.tensors.positions
        if (positions is None or not part.rows.positioned) and part.is_whole and self.tensors.tokens is not None:
            places = torch.from_numpy(part.rows.positions(counting_padding=False))
            positions = to_device(part.cut(places, 0), self.device)
        if positions is None or part.padding is None or positions.shape[-1] != part.padding.shape[-1]:
            return positions
        return torch.where(to_device(part.padding, positions.device), 0, positions)


def refuse(message: str) -> None:
    """Raise a `BatchError`: now, or inside a pipeline schedule, which one rank must not leave alone, after it."""
    scope = live.current_scope()
    if scope is None or not scope.defers:
        raise BatchError(message)
    scope.refusal = scope.refusal or BatchError(message)


def carry_users(batch: object, raw: Description | None, raw_labels: Tensor | None) -> None:
    """Describe what a user's own step made, helped by the raw batch, which alone is whole on every rank."""
    share, scope = Share(batch), live.current_scope()
    assert scope is not None and scope.carried is not None
    part, targets, tensors, size = share.part, share.targets, share.tensors, scope.rank.topology
    if raw and raw.rows.packed and not part.is_whole and share.keys.hugging_face:
        part = dataclasses.replace(part, fault=_CUT_WITHOUT_BOUNDARIES)
    read_alike = raw and not targets.declared and targets.shifted == raw.targets.shifted
    if raw and read_alike and raw_labels is not None and tensors.labels is not None:
        (rows, length), found = raw.rows.shape, raw.rows.documents if raw.rows.packed else None
        layout = Layout.of(
            found.lengths if found else np.array([length]), size, "zigzag", packed=bool(found), rows=rows
        )
        piece = Part(raw.rows, layout, scope.rank.cp).cut(raw_labels, IGNORE_INDEX)
        if any(np.array_equal(on_host(one), on_host(tensors.labels)) for one in (raw_labels, piece)):
            targets = dataclasses.replace(targets, objection=raw.targets.objection)
    scope.carried.insert(0, Carried(part, targets, tensors))
