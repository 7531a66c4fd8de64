"""A model's folder, as transformers reads it."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open

from nemo_datastep.feed.world import World

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
# All that a model needs beside its weights. No code is among it.
_SETTINGS = (
    *(CONFIG, "generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*"),
    *("merges.txt", "*.model", "chat_template.*", "additional_chat_templates/*"),
)


def local_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    return Path(snapshot_download(str(name_or_folder), allow_patterns=[*_SETTINGS, "model*.safetensors", INDEX]))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}. Save the model as safetensors.")
    return [folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]


def stored_dtypes(folder: Path) -> dict[str, torch.dtype]:
    dtypes: dict[str, torch.dtype] = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            names = file.keys()
            dtypes |= {name: file.get_slice(name)[:0].dtype for name in names if file.get_slice(name).get_shape()}
    return dtypes


def check_replaceable(folder: Path) -> None:
    """Call before training, too: a save would come too late to find out."""
    if folder.exists() and not (folder.is_dir() and ((folder / CONFIG).is_file() or not _model_files(folder))):
        raise FileExistsError(f"{folder} exists and is no model's folder. Choose another one.")


@contextmanager
def replacing(folder: Path, source: Path, world: World) -> Iterator[Path]:
    """All ranks write weights into the draft that this yields. It gets the source's settings, and then moves in.

    The config goes first and comes last, so a folder that is left half done does not load.
    """
    draft = folder / ".saving"
    with world.together():
        if world.is_first:
            check_replaceable(folder) if not draft.exists() else shutil.rmtree(draft)
            draft.mkdir(parents=True)
            for path in (path for pattern in _SETTINGS for path in source.glob(pattern) if path.is_file()):
                (copy := draft / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    with world.together():
        yield draft
    with world.together():
        if world.is_first:
            for old in sorted(_model_files(folder), key=lambda path: path.name != CONFIG):
                old.unlink()
            for new in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG):
                new.replace(folder / new.name)
            draft.rmdir()


def _model_files(folder: Path) -> set[Path]:
    return {
        path for pattern in (*_SETTINGS, "model*.safetensors", INDEX) for path in folder.glob(pattern) if path.is_file()
    }
