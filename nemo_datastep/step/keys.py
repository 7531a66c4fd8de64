"""Which keys of a batch make up one text: its tokens, targets, weights and marks."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.step.names import Entry, Signature
from nemo_datastep.step.tree import Leaves, Path, dotted, name_of

_Named = dict[str, Entry]


class Tensors(NamedTuple):
    """What a batch holds in each role."""

    tokens: Tensor | None
    labels: Tensor | None
    shift_labels: Tensor | None
    weights: Tensor | None
    positions: Tensor | None
    mask: Tensor | None
    padding_mask: Tensor | None
    document_numbers: Tensor | None
    boundaries: Tensor | None

    @property
    def shape(self) -> tuple[int, int] | None:
        """Rows and length, unless this is a stage that got nothing per token."""
        if self.tokens is not None and self.tokens.ndim > 1:
            return self.tokens.shape[0], self.tokens.shape[1]
        tables = (self.labels, self.weights, self.mask, self.document_numbers, self.positions)
        return next(((t.shape[0], t.shape[1]) for t in tables if t is not None and t.ndim == 2), None)

    def per_token(self, tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is not None and tensor.shape == self.shape else None


@dataclass(frozen=True)
class Keys:
    """Where one text's tensors lie. Keys that the step may add have a path even while they are absent.

    shifted: by the names alone, `labels[i]` is the target at position i. Otherwise that is `labels[i + 1]`.
    """

    parent: Path = ()
    prefix: str = ""
    sequence: str = ""
    hugging_face: bool = False
    shifted: bool = True
    tokens: Path | None = None
    labels: Path | None = None
    shift_labels: Path | None = None
    weights: Path | None = None
    positions: Path | None = None
    mask: Path | None = None
    padding_mask: Path | None = None
    document_numbers: Path | None = None
    boundaries: Path | None = None
    media: Path | None = None

    @property
    def is_decoder(self) -> bool:
        """An encoder-decoder model gets its decoder's inputs already moved one to the right."""
        return self.prefix == names.DECODER

    @property
    def has_ids(self) -> bool:
        return self.tokens is not None and name_of(self.tokens) in names.GPT_INPUTS

    @functools.cached_property
    def paths(self) -> tuple[Path | None, ...]:
        return tuple(getattr(self, role) for role in Tensors._fields)

    def pick(self, values: Leaves) -> Tensors:
        found = [values.get(path) if path else None for path in self.paths]
        return Tensors._make([value if value is None or isinstance(value, Tensor) else None for value in found])


def keys_in(values: Leaves) -> tuple[Keys, ...]:
    """The texts of a batch by the conventional names, outermost first."""
    return _conventional_keys(names.signature(values))


@functools.lru_cache(maxsize=64)
def _conventional_keys(leaves: Signature) -> tuple[Keys, ...]:
    return keys_of(names.entries_of(leaves, {}))


def keys_of(entries: Iterable[Entry]) -> tuple[Keys, ...]:
    """One `Keys` for each container and prefix that has tokens or targets, outermost first.

    A key that is `None` counts, since a stage keeps the keys that it does not need.
    """
    places: dict[tuple[Path, str], _Named] = {}
    boundaries = None
    media: dict[tuple[Path, str], Path] = {}
    for entry in entries:
        if entry.is_tensor and entry.name in names.BOUNDARIES and not entry.prefix:
            boundaries = boundaries or entry.path
        if entry.is_tensor or entry.is_none:
            # Media often come as a list or a dict of tensors, which goes by its own name.
            at = next((at for at, key in enumerate(entry.path) if key in names.MEDIA), len(entry.path) - 1)
            if entry.path and isinstance(key := entry.path[at], str):
                name = entry.name if at == len(entry.path) - 1 else key
                places.setdefault((entry.path[:at], entry.prefix), {}).setdefault(name, entry)
                for depth in range(at + 1) if name in names.MEDIA and entry.is_tensor else ():
                    media.setdefault((entry.path[:depth], entry.prefix), entry.path)
    order = sorted(places, key=lambda place: (len(place[0]), bool(place[1])))
    _lend_targets([places[place] for place in order if not place[1]])
    texts = [place for place in order if _first(places[place], names.INPUTS + names.TARGETS)]
    return tuple(_keys(*place, places[place], boundaries, media.get(place)) for place in texts)


def _first(named: _Named, candidates: Iterable[str]) -> Entry | None:
    found = [named[name] for name in candidates if name in named]
    return min(found, key=lambda entry: not entry.is_tensor, default=None)


def _lend_targets(texts: list[_Named]) -> None:
    """Targets in a container without tokens, as in a pair of inputs and targets, are the main text's."""
    main = next((named for named in texts if _first(named, names.INPUTS)), None)
    if main is None or ("labels" in main and _first(main, names.HUGGING_FACE_INPUTS)):
        return
    for name in names.TARGETS:
        loose = [named for named in texts if name in named and not _first(named, names.INPUTS)]
        depths = [len(named[name].path) for named in loose]
        if name not in main and loose and depths.count(depths[0]) == 1:
            main[name] = loose[0].pop(name)


def _keys(parent: Path, prefix: str, named: _Named, boundaries: Path | None, media: Path | None) -> Keys:
    tokens = _first(named, names.INPUTS)
    sequence = (tokens or _first(named, names.TARGETS) or next(iter(named.values()))).field.sequence
    own = {name: entry for name, entry in named.items() if entry.field.sequence == sequence}

    def path(name: str) -> Path | None:
        return own[name].path if name in own else None

    def path_to_add(name: str, beside: Path) -> Path | None:
        return path(name) if name in named else (*beside, prefix + name)

    labels, weighted = path("labels"), names.WEIGHTS in own and own[names.WEIGHTS].is_tensor
    hugging_face = tokens is not None and (
        tokens.name in names.HUGGING_FACE_INPUTS or (not weighted and names.HUGGING_FACE_IDS in own)
    )
    return Keys(
        parent,
        prefix,
        sequence,
        hugging_face,
        shifted=not hugging_face or weighted or prefix == names.DECODER,
        tokens=tokens.path if tokens else None,
        labels=labels,
        shift_labels=path_to_add("shift_labels", labels[:-1]) if labels else path("shift_labels"),
        weights=path(names.WEIGHTS),
        positions=path_to_add("position_ids", parent),
        mask=path("attention_mask"),
        padding_mask=path("padding_mask"),
        document_numbers=path_to_add(names.DOCUMENT_NUMBERS, parent),
        boundaries=None if sequence else boundaries,
        media=media,
    )


def main_keys(texts: tuple[Keys, ...]) -> Keys:
    """The text that a model reads: the outermost one with tokens."""
    return next((keys for keys in texts if keys.tokens), texts[0] if texts else Keys())


def loss_keys(texts: tuple[Keys, ...]) -> Keys:
    """The text that says which tokens count: the outermost one with plain `labels` or a plain `loss_mask`."""
    paths = [(keys, path) for keys in texts if (path := keys.weights or keys.labels) and name_of(path) in names.TARGETS]
    paths.sort(key=lambda pair: len(pair[1]))
    if len(paths) > 1 and len(paths[0][1]) == len(paths[1][1]):
        raise BatchError(
            f"Both '{dotted(paths[0][1])}' and '{dotted(paths[1][1])}' could weigh the loss. Return (sum, count)."
        )
    return paths[0][0] if paths else Keys()


def checked_leaves(values: Leaves) -> list[tuple[Path, str, Path | None]]:
    """Each tensor's path, whether it holds "ids", "labels" or a "mask", and the path of its labels' weights."""
    return _checked_leaves(names.signature(values))


@functools.lru_cache(maxsize=64)
def _checked_leaves(leaves: Signature) -> list[tuple[Path, str, Path | None]]:
    entries = names.entries_of(leaves, {})
    roles = dict.fromkeys(names.IDS, "ids") | dict.fromkeys(names.LABELS, "labels") | dict.fromkeys(names.MASKS, "mask")
    weights = {path: keys.weights for keys in keys_of(entries) for path in (keys.labels, keys.shift_labels)}
    return [(e.path, roles.get(e.name, ""), weights.get(e.path)) for e in entries if e.is_tensor]
