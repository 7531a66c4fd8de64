"""The conventional names, and what each key of a batch is by its name or declaration."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_datastep.step.field import Field
from nemo_datastep.step.tree import Leaves, Path, dotted, is_block_mask, name_of

HUGGING_FACE_IDS = "input_ids"
HUGGING_FACE_INPUTS = (HUGGING_FACE_IDS, "inputs_embeds")
GPT_INPUTS = ("tokens", HUGGING_FACE_IDS)
INPUTS = ("tokens", *HUGGING_FACE_INPUTS, "input", "text")
TOKENS = (*INPUTS, "token_type_ids", "types")
IDS = ("tokens", "input_ids", "input", "text", "text_enc", "text_dec")
POSITIONS = ("position_ids", "positions")
LABELS = ("labels", "shift_labels")
WEIGHTS = "loss_mask"
TARGETS = (*LABELS, WEIGHTS)
MASKS = ("attention_mask", "padding_mask")
DOCUMENT_NUMBERS = "seq_idx"
DECODER = "decoder_"

# Boundaries of packed rows. The plain names count padding unless a padded name is there to do so.
PLAIN_BOUNDARIES = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv", "cu_seq_lens_q", "cu_seq_lens_k")
PADDED_BOUNDARIES = ("cu_seqlens_padded", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
UNPADDED_BOUNDARIES = "cu_seqlens_unpadded"
BOUNDARIES = (*PLAIN_BOUNDARIES, *PADDED_BOUNDARIES, UNPADDED_BOUNDARIES)
MAXIMA = ("max_seqlen", "max_seqlen_q", "max_seqlen_kv", "max_length_q", "max_length_k")
ARGMINS = ("cu_seqlens_argmin", "cu_seqlens_unpadded_argmin")
SUMMARIES = (*MAXIMA, *ARGMINS)

MEDIA = (
    *("image", "images", "imgs", "media", "pixel_values", "pixel_values_videos", "pixel_mask"),
    *("pixel_attention_mask", "image_grid_thw", "video_grid_thw", "second_per_grid_ts", "image_sizes"),
    *("num_tiles", "num_image_tiles", "num_media_tiles", "aspect_ratio_ids", "aspect_ratio_mask"),
    *("audio", "audios", "audio_signal", "audio_signal_length", "audio_lengths", "audio_values"),
    *("input_features", "input_features_mask", "input_values", "feature_attention_mask"),
)

UNKNOWN = Field(seq_dim="auto")
CONVENTIONS: dict[str, Field] = {
    **dict.fromkeys(TOKENS, Field(on=("first", "mtp"), seq_dim=1)),
    **dict.fromkeys(POSITIONS, Field(seq_dim=-1)),
    **dict.fromkeys(LABELS, Field(on="last", seq_dim="auto")),
    WEIGHTS: Field(on=("last", "mtp"), seq_dim="auto"),
    **dict.fromkeys(MASKS, Field(seq_dim="auto")),
    **dict.fromkeys(BOUNDARIES + MEDIA, Field()),
    **dict.fromkeys(SUMMARIES, Field(host=True)),
}

# What can follow a further sequence's prefix, as in `chosen_attention_mask`.
_COMPANIONS = frozenset((*POSITIONS, *TARGETS, *MASKS, *BOUNDARIES, *MEDIA, "token_type_ids", DOCUMENT_NUMBERS))

JAGGED = -1  # stands for the length of a nested tensor's rows


class NoTensor(NamedTuple):
    """A leaf that is no tensor. `numbers` is the length of a list of numbers, or of lists."""

    is_none: bool = False
    numbers: int = 0
    is_block_mask: bool = False


NONE, _OTHER = NoTensor(is_none=True), NoTensor()

# Per leaf: its path, then a tensor's shape and dtype, or () and what it is instead.
Signature = tuple[tuple[Path, tuple[int, ...], torch.dtype | NoTensor], ...]


def signature(values: Leaves) -> Signature:
    """All that the step's decisions depend on, short of the values themselves."""
    try:
        return tuple([(p, v.shape, v.dtype) if type(v) is Tensor else _leaf(p, v) for p, v in values.items()])
    except RuntimeError:  # a strided nested tensor has no shape, and asking each tensor first would slow every step
        return tuple(_leaf(path, value) for path, value in values.items())


def _leaf(path: Path, value: object) -> tuple[Path, tuple[int, ...], torch.dtype | NoTensor]:
    if not isinstance(value, Tensor):
        return path, (), _no_tensor(value)
    return path, (value.size(0), JAGGED) if value.is_nested else value.shape, value.dtype


def _no_tensor(value: object) -> NoTensor:
    if value is None:
        return NONE
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0):
        numeric = len(value) and isinstance(value[0], (Number, np.bool_, list, np.ndarray))
        return NoTensor(numbers=len(value)) if numeric else _OTHER
    return NoTensor(is_block_mask=True) if is_block_mask(value) else _OTHER


@dataclass(eq=False)
class Entry:
    """One leaf of a batch. `dim` is its sequence axis, or `None` if it stays whole.

    `name` is the conventional one: `chosen_labels` has the name `labels` and the prefix `chosen_`.
    """

    path: Path
    name: str
    field: Field
    shape: tuple[int, ...]
    dtype: torch.dtype | NoTensor
    declared: bool = False
    prefix: str = ""
    dim: int | None = None

    @classmethod
    def of(
        cls, path: Path, shape: tuple[int, ...], dtype: torch.dtype | NoTensor, fields: Mapping[str, Field]
    ) -> Entry:
        name = name_of(path)
        keys = (dotted(path), name, *reversed(path[:-1])) if fields else ()
        if declared := next((fields[key] for key in keys if key in fields), None):
            return cls(path, name, declared, tuple(shape), dtype, declared=True)
        field = CONVENTIONS.get(name) or next((CONVENTIONS[outer] for outer in path if outer in MEDIA), UNKNOWN)
        return cls(path, name, field, tuple(shape), dtype)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.dtype, torch.dtype)

    @property
    def is_none(self) -> bool:
        return self.dtype == NONE

    @property
    def is_jagged(self) -> bool:
        return JAGGED in self.shape

    @property
    def is_attention_matrix(self) -> bool:
        """Whether the last axis lists the keys, which stay whole under CP but grow with padding."""
        return self.name in MASKS and len(self.shape) > 2 and self.field.seq_dim is not None

    @property
    def sizes_a_sequence(self) -> bool:
        """Whether it is known, not guessed, to have one value for each token."""
        return self.is_tensor and self.field.seq_dim not in (None, "auto") and self.name not in POSITIONS

    def __str__(self) -> str:
        return f"'{dotted(self.path)}' {'(jagged)' if self.is_jagged else list(self.shape)}"


def entries_of(leaves: Signature, fields: Mapping[str, Field]) -> list[Entry]:
    """Every leaf with its rule. A key that ends in `_input_ids` begins a further sequence."""
    entries = [Entry.of(*leaf, fields) for leaf in leaves]
    further = [entry for entry in entries if entry.is_tensor and _key(entry).endswith("_input_ids")]
    if not further:
        return entries
    # Keys of unknown names follow the main sequence, so there always is one.
    has_main = any(entry.sizes_a_sequence and not entry.field.sequence for entry in entries)
    main = None if has_main else further[0].name
    for entry in further:
        entry.prefix = entry.name.removesuffix("input_ids")
        if not entry.declared:
            entry.field = Field(seq_dim=1, sequence="" if entry.name == main else entry.prefix[:-1] or "_")
        entry.name = "input_ids"
    owners = {(entry.path[:-1], entry.prefix): entry for entry in further}
    for entry in entries:
        if not entry.prefix and (owner := _owner(entry, owners)):
            _join(entry, owner)
    return entries


def _key(entry: Entry) -> str:
    return entry.name if entry.path[-1:] == (entry.name,) else ""


def _owner(entry: Entry, owners: dict[tuple[Path, str], Entry]) -> Entry | None:
    key, parent = _key(entry), entry.path[:-1]
    if key in CONVENTIONS:
        return owners.get((parent, DECODER)) if key in TARGETS else None
    prefixes = (key[: end + 1] for end in reversed(range(len(key))) if key[end] == "_")
    return next((owners[parent, prefix] for prefix in prefixes if (parent, prefix) in owners), None)


def _join(entry: Entry, owner: Entry) -> None:
    name = entry.name.removeprefix(owner.prefix)
    if name not in _COMPANIONS and entry.shape[:2] != owner.shape[:2]:
        return
    rule = CONVENTIONS.get(name, UNKNOWN) if name in _COMPANIONS else UNKNOWN
    if not entry.declared:
        # Nothing says on which stage a model reads a further sequence, so its keys go to all of them.
        seq_dim = None if owner.field.seq_dim is None else rule.seq_dim
        entry.field = dataclasses.replace(entry.field, seq_dim=seq_dim, sequence=owner.field.sequence)
    if name in _COMPANIONS:
        entry.name, entry.prefix = name, owner.prefix


def fix(path: Path, arguments: str) -> str:
    """The declaration that a message offers."""
    return f'DataStep(fields={{"{dotted(path)}": Field({arguments})}})'
