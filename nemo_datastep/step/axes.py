"""Decide from names and shapes alone which axis of each tensor is the sequence, or say why not."""

from __future__ import annotations

from collections import Counter

from nemo_datastep.errors import BatchError
from nemo_datastep.step import names
from nemo_datastep.step.names import UNKNOWN, Entry, NoTensor, fix
from nemo_datastep.step.tree import Path, dotted


def reference(entries: list[Entry]) -> Entry | None:
    """The tensor that gives B and S: tokens, else a declared sequence, else the first likely one."""
    candidates = [entry for entry in entries if entry.field.seq_dim is not None]
    tokens = [entry for entry in candidates if entry.name in names.TOKENS]
    declared = [entry for entry in candidates if entry.sizes_a_sequence]
    likely = [entry for entry in candidates if len(entry.shape) in (2, 3)]
    # [3, B, S] positions would be read as three rows, so they come last.
    likely.sort(key=lambda entry: entry.name in names.POSITIONS and len(entry.shape) == 3)
    return next(iter(tokens + declared + likely), None)


def sequence_dim(main: Entry) -> int:
    return 1 if main.field.seq_dim == "auto" else _declared_dim(main)


def leading_shape(entry: Entry) -> tuple[int, ...]:
    """What a per-token tensor's shape starts with: (B, S), or (S,) where the tokens come first."""
    dim = sequence_dim(entry)
    if dim == 0:
        return entry.shape[:1]
    return entry.shape[dim - 1 if entry.name in names.POSITIONS else 0], entry.shape[dim]


def extent(entry: Entry) -> tuple[int, int]:
    """Rows and length, for the tensor that gives a sequence its size."""
    *rows, length = leading_shape(entry)
    return rows[0] if rows else 1, length


def find_sequence_dims(entries: list[Entry], main: Entry) -> None:
    """Set `dim` on the entries that share `main`'s sequence."""
    lead = leading_shape(main)
    if main.is_jagged:
        raise BatchError(f"{main} is read as documents only beside jagged tokens. Name those 'input_ids' or 'tokens'.")
    if 0 in main.shape:
        raise BatchError(f"{main} is empty. Drop empty batches in the loader.")
    for entry in entries:
        if entry.prefix and entry.name in names.TOKENS and len(entry.shape) > 2 and not entry.declared:
            raise BatchError(
                f"{entry} is a sequence of its own, but not [B, S]. Reshape it, or say which axis to cut: "
                f"{fix(entry.path, f'seq_dim=-1, sequence={entry.prefix[:-1]!r}')}, with seq_dim=None for none."
            )
        if entry.field.seq_dim == "auto":
            entry.dim = _guess_dim(entry, main, lead)
        elif entry.field.seq_dim is not None:
            entry.dim = _declared_dim(entry)
            wrong_rows = entry.name in names.TOKENS and entry.dim == 1 and entry.shape[0] != lead[0]
            if entry.shape[entry.dim] != lead[-1] or wrong_rows:
                raise _length_mismatch(entry, main)
    _check_weights(entries, main)
    # default_collate turns each sample's list of S numbers into S tensors of B.
    columns = [e.path for e in entries if e.field is UNKNOWN and e.name and e.shape == lead[:-1]]
    columns += [
        e.path for e in entries if e.name in names.TARGETS + names.MASKS and not e.shape and lead[0] != lead[-1]
    ]
    for parent, count in Counter(path[:-1] for path in columns if isinstance(path[-1], int)).items():
        if count == lead[-1]:
            raise _not_a_tensor(parent)


def _declared_dim(entry: Entry) -> int:
    dim, ndim = int(entry.field.seq_dim or 0), len(entry.shape)
    if -ndim <= dim < ndim:
        return dim % ndim
    if entry.path and isinstance(entry.path[-1], int) and entry.name:
        raise _not_a_tensor(entry.path[:-1])
    raise BatchError(
        f"{entry} has no axis {dim} to cut. Collate it as [B, S], or say which axis is the sequence: "
        f"{fix(entry.path, 'seq_dim=0')}, with seq_dim=None for none."
    )


def _guess_dim(entry: Entry, main: Entry, lead: tuple[int, ...]) -> int | None:
    shape, length = entry.shape, lead[-1]
    if entry.name in names.MASKS and len(shape) >= 2:
        if shape[-1] == length and len(shape) == 2:
            return 1
        if shape[-1] == length and shape[-2] in (length, 1):
            return len(shape) - 2 if shape[-2] == length else None
        if all(size == 1 for size in shape[1:]):  # a placeholder
            return None
        raise _length_mismatch(entry, main)
    if shape[: len(lead)] == lead:
        return len(lead) - 1
    if entry.name in names.TARGETS + names.MASKS:
        if isinstance(entry.path[-1], int) and shape:
            raise _not_a_tensor(entry.path[:-1])
        if shape[:1] == lead[:1]:  # one value, or a few, for each row
            return None
    if length not in shape:
        return None
    dim = shape.index(length)
    raise BatchError(
        f"{entry} has an axis of the sequence's length {length}, but does not start with {list(lead)} as "
        f"{main} does, so it is unclear whether to cut it. To cut it: {fix(entry.path, f'seq_dim={dim}')}. "
        f"To keep it whole: {fix(entry.path, 'seq_dim=None')}."
    )


def _check_weights(entries: list[Entry], main: Entry) -> None:
    cut_labels = {e.path[:-1] for e in entries if e.name in names.LABELS and e.dim is not None}
    for entry in entries:
        whole = entry.dim is None and entry.field.seq_dim == "auto" and any(n > 1 for n in entry.shape[1:])
        if entry.name == names.WEIGHTS and whole and entry.path[:-1] in cut_labels:
            raise _length_mismatch(entry, main)


def check_other_value(entry: Entry, kind: NoTensor, main: Entry | None) -> None:
    """Refuse what should be cut and is no tensor, since passing it on whole would be silently wrong."""
    path, field = entry.path, entry.field
    if kind.is_block_mask:
        raise BatchError(
            f"'{dotted(path)}' is a BlockMask over the whole sequence, which does not fit a cut batch. Build "
            "it after the cut in post_dataloading_process, as examples/flex_attention_step.py does."
        )
    nested = bool(path) and isinstance(path[-1], int)
    rows, length = extent(main) if main else (0, 0)
    per_token = kind.numbers != rows and kind.numbers in (length, rows * length)
    cut = field is not UNKNOWN and field.seq_dim is not None and (field.seq_dim != "auto" or nested or per_token)
    if kind.numbers and (cut or entry.name in names.BOUNDARIES):
        raise _not_a_tensor(path[:-1] if nested else path)


def _not_a_tensor(path: Path) -> BatchError:
    return BatchError(
        f"'{dotted(path)}' is a list, perhaps a ragged one, and only a tensor can be cut. Pad or pack its "
        "rows into one [B, S] tensor in the collate function (a tokenizer: padding=True, return_tensors='pt')."
    )


def _length_mismatch(entry: Entry, main: Entry) -> BatchError:
    own = fix(entry.path, "seq_dim=1, sequence='other'")
    return BatchError(
        f"{entry} does not match {main}: per-token tensors must have the same rows and length. "
        f"If it is a sequence of its own: {own}. To keep it whole: {fix(entry.path, 'seq_dim=None')}."
    )
