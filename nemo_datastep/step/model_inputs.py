"""What a model works out from the whole row, and so must be worked out before the cut."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step.description import Description
from nemo_datastep.step.field import IGNORE_INDEX, Field
from nemo_datastep.step.names import Entry
from nemo_datastep.step.reshaping import can_hold
from nemo_datastep.step.targets import shift_labels
from nemo_datastep.step.tree import Leaves, Path, dotted


def model_inputs(
    description: Description,
    values: Leaves,
    entries: Mapping[Path | None, Entry],
    fields: Mapping[str, Field],
    cut: bool,
) -> dict[Entry, Tensor]:
    """The `shift_labels` and `position_ids` that a text lacks. `cut` says that it will be cut over CP."""
    keys, rows, targets = description.keys, description.rows, description.targets
    tokens, labels = entries.get(keys.tokens), entries.get(keys.labels)
    lacks_positions = cut and keys.hugging_face and not keys.prefix and not rows.positioned
    if lacks_positions and keys.media and tokens and tokens.dim is not None:
        raise BatchError(
            f"The batch has '{dotted(keys.media)}' and no 'position_ids'. Such a model works its positions out from "
            "the whole row, which it would not see after the cut. Add them in the collate function or, if the "
            "model cuts for itself, use presets.vlm or DataStep(split=None)."
        )
    if labels is None or keys.is_decoder:
        return {}
    if cut and keys.hugging_face and targets.objection and keys.shift_labels not in entries:
        raise BatchError(targets.objection)
    if not _needs_shift_labels(description, labels, cut):
        return {}
    new = {}
    if keys.shift_labels and keys.shift_labels not in entries:
        if not can_hold(labels, IGNORE_INDEX):
            raise BatchError(f"{labels} is {labels.dtype}, which cannot hold -100. Use torch.int64.")
        field = dataclasses.replace(labels.field, pad=None)
        entry = dataclasses.replace(labels, path=keys.shift_labels, name="shift_labels", field=field)
        new[entry] = shift_labels(keys.pick(values), rows, targets.shifted)
    if lacks_positions and keys.positions and labels.shape == rows.shape:
        entry = Entry.of(keys.positions, rows.shape, torch.int64, fields)
        entry.field, entry.dim = Field(on=entry.field.on, seq_dim=1, sequence=keys.sequence), 1
        new[entry] = torch.from_numpy(rows.positions(counting_padding=True))
    return new


def _needs_shift_labels(description: Description, labels: Entry, cut: bool) -> bool:
    keys, targets = description.keys, description.targets
    if not targets.declared:
        return cut and not targets.shifted and labels.dim == 1 and len(labels.shape) == 2
    if labels.shape == description.rows.shape and labels.field.seq_dim != 0:
        return keys.hugging_face or not targets.shifted  # a Hugging Face model would shift `labels` itself
    if not targets.shifted and keys.tokens:
        raise BatchError(f'DataStep(labels="unshifted") shifts [B, S] labels, one for each token, and got {labels}.')
    return False
