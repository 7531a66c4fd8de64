"""Recognise the data that a position was saved in, by its contents and never by where it lies.

Stored states hold these numbers, so what goes into them must not change without a new state version.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.randomness import mix
from nemo_datastep.feed.source import START_ANEW, Fingerprint
from nemo_datastep.step import names, tree

WHEN_SAVED = " when saved"  # It ends the name of a second fingerprint, of a dataset that has changed in the run.

_SAMPLES_READ = 32
_TEXT_NAMES = (*names.IDS, *names.LABELS)
_MOST_AXES = 2  # More make an image, which another machine may decode to slightly other numbers.


def seeded_sample(count: int) -> list[int]:
    """Which of `count` samples stand for all: one from each of as many equal stretches, or all of a small dataset."""
    if count <= _SAMPLES_READ:
        return list(range(count))
    bounds = [count * stretch // _SAMPLES_READ for stretch in range(_SAMPLES_READ + 1)]
    return [start + mix("fingerprint", start) % (stop - start) for start, stop in itertools.pairwise(bounds)]


def checksum_of(sample: object) -> int:
    """Of its ids and labels or, if it has none by name, of all its whole numbers and texts."""
    leaves = tree.leaves(sample, objects=False)
    paths = [path for path in leaves if tree.name_of(path) in _TEXT_NAMES] or leaves
    crc = 0
    for path in sorted(paths, key=tree.dotted):
        crc = zlib.crc32(_as_bytes(leaves[path]), crc)
    return crc


def are_alike(saved: Fingerprint, now: Fingerprint) -> bool:
    """By the checksums that both have. Samples that change from read to read have none."""
    has_other_samples = _differ(saved["of_all"], now["of_all"]) or _differ(saved["of_some"], now["of_some"])
    return saved["count"] == now["count"] and not has_other_samples


def check_same_data(name: str, saved: Mapping[str, Fingerprint], now: Fingerprint) -> None:
    """A run may change its dataset as it goes, and its resume may build it as it was at first or as it was last."""
    if any(are_alike(saved[key], now) for key in (name, name + WHEN_SAVED) if key in saved):
        return
    found = "holds other samples than it did when its position was saved"
    if saved[name]["count"] != now["count"]:
        found = f"had {saved[name]['count']} samples when its position was saved, and has {now['count']} now"
    raise ResumeError(
        f"'{name}' {found}. Restore the data as it was. {START_ANEW} If you have only mended some samples in place: "
        "checks=Checks(same_data=False)."
    )


def check_changed_alike(name: str, when_saved: Fingerprint, now: Fingerprint) -> None:
    """The rest of an epoch must come from the dataset as the run had changed it."""
    if not are_alike(when_saved, now):
        raise ResumeError(
            f"The run had changed '{name}' by the time that it was saved, inside an epoch, and it is not changed "
            "so now. Lightning does not call on_train_epoch_start again there, so make the change in on_train_start "
            f"too. {START_ANEW}"
        )


def of_own_data(fingerprints: Mapping[str, Fingerprint]) -> dict[str, Fingerprint]:
    """Those of data that is sharded already, and so is each DP rank's own."""
    return {name: one for name, one in fingerprints.items() if one["dp_rank"] is not None}


def _differ(saved: int | None, now: int | None) -> bool:
    return saved is not None and now is not None and saved != now


def _as_bytes(value: object) -> bytes:
    """Floats are left out, since preprocessing may round them differently on another machine."""
    if isinstance(value, str):
        is_path = "/" in value and value.isascii() and len(value.split()) == 1
        return b"" if is_path else value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return value
    if isinstance(value, Tensor):
        is_plain = not (value.is_floating_point() or value.is_nested or value.is_sparse)
        value = value.cpu().numpy() if is_plain and value.ndim <= _MOST_AXES else None
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], str):
        return b"".join(map(_as_bytes, value))
    if not isinstance(value, (int, np.integer, np.ndarray, list, tuple)):
        return b""
    numbers = np.asarray(value)
    return numbers.astype("<i8").tobytes() if numbers.dtype.kind in "biu" else b""
