"""Find the checkpoint that a run should go on from."""

from __future__ import annotations

import logging
import os
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nemo_datastep.checkpoints import files, reading
from nemo_datastep.checkpoints.reading import Damaged
from nemo_datastep.errors import ResumeError
from nemo_datastep.feed.world import is_first_process

log = logging.getLogger("nemo_datastep")


@dataclass(frozen=True)
class _Candidate:
    """saved: its index, unless that could not be read.
    flaw: why no run can go on from it, if the index already shows that.
    """

    path: Path
    saved_at: float
    saved: reading.Saved | None = None
    flaw: str | None = None


def newest_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """The checkpoint under `folder` that was saved last and is whole, or `None` if there is no `*.ckpt` directory.

    It reads every file of the one that it returns, and logs each newer one that it passes over.

    Raises:
        ResumeError: if there are checkpoints, and each is damaged or holds only weights.

    Example:
        trainer.fit(module, loader, ckpt_path=newest_checkpoint("logs"))
    """
    flaws = []
    for candidate in _newest_first(Path(folder).rglob("*.ckpt")):
        flaw = candidate.flaw or _damage_to_the_shards(candidate.saved)
        if flaw is None:
            return candidate.path
        flaws.append(flaw)
        if is_first_process():
            log.warning("Passing over a checkpoint. %s", flaw)
    if flaws:
        raise ResumeError(f"No checkpoint in {folder} is whole. {flaws[0]}")
    return None


def newest_by_index(folders: Iterable[Path], extension: str) -> Path | None:
    """The newest checkpoint under those folders that a run can go on from, as far as its index shows."""
    paths = {path for folder in folders for path in folder.rglob(f"*{extension}")}
    return next((candidate.path for candidate in _newest_first(paths) if candidate.flaw is None), None)


def _newest_first(paths: Iterable[Path]) -> list[_Candidate]:
    candidates = [_look_at(path) for path in paths if path.is_dir()]
    return sorted(candidates, key=lambda candidate: (candidate.saved_at, candidate.path), reverse=True)


def _look_at(path: Path) -> _Candidate:
    # Copying a checkpoint changes the times of its files, so they count only where the index gives no time.
    changed_at = (files.index_in(path) or path).stat().st_mtime
    try:
        saved = reading.read(path, weights_only=True)
    except Damaged as error:
        return _Candidate(path, changed_at, flaw=str(error))
    except (ResumeError, pickle.UnpicklingError):
        # It is of a later release, or holds classes of the user's. The resume will load it or say why not.
        return _Candidate(path, changed_at)
    flaw = f"{path} holds only weights, so no run can go on from it." if saved.has_only_weights else None
    return _Candidate(path, saved.checkpoint[files.KEY]["saved_at"] or changed_at, saved, flaw)


def _damage_to_the_shards(saved: reading.Saved | None) -> str | None:
    if saved is None:
        return None
    try:
        for name in saved.shard_files():
            saved.check_file(name)
    except Damaged as error:
        return str(error)
    return None
