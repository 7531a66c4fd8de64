"""A model's folder, as transformers reads it."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from nemo_datastep.feed.world import World

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
_DRAFT = ".saving"
# All that a model needs beside its weights, by exact names, since a save replaces them. No code is among it.
_SETTINGS = (
    *(CONFIG, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_WEIGHTS = (SINGLE, INDEX, "model-[0-9]*.safetensors")


def local_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    if Path(name_or_folder).is_dir():
        return Path(name_or_folder).resolve()
    try:
        return Path(snapshot_download(str(name_or_folder), allow_patterns=[*_SETTINGS, "model*.safetensors", INDEX]))
    except HFValidationError as error:
        raise FileNotFoundError(f"{name_or_folder} is neither a folder nor a model's name.") from error


def read_settings(folder: Path) -> dict[Path, bytes]:
    paths = (path for pattern in _SETTINGS for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def check_finite(tensors: dict[str, torch.Tensor]) -> None:
    for name, values in tensors.items():
        if not values.isfinite().all():
            raise ValueError(f"{name} is not finite as {values.dtype}, so the model is not saved.")


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}. Save the model as safetensors.")
    return [folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]


class Stored(NamedTuple):
    path: Path
    shape: list[int]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def stored_tensors(folder: Path) -> dict[str, Stored]:
    stored = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    shape = (part := file.get_slice(name)).get_shape()
                    stored[name] = Stored(path, shape, (part[:0] if shape else file.get_tensor(name)).dtype)
        except SafetensorError as error:
            raise OSError(f"{path} is damaged or incomplete: {error}") from error
    return stored


def check_replaceable(folder: Path) -> None:
    """Call before training, too: a save would come too late to find out."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OSError(f"{folder} cannot be written: {nearest} is no folder, or is read-only.")
    found = {path.name for path in _model_files(folder)}
    is_a_model = CONFIG in found and not found.isdisjoint((SINGLE, INDEX))
    if found and not is_a_model and not (folder / _DRAFT).exists():
        raise FileExistsError(f"{folder} is no model's folder, and a save would replace its {min(found)}.")


@contextmanager
def replacing(folder: Path, settings: dict[Path, bytes], world: World) -> Iterator[Path]:
    """All ranks write weights into the draft that this yields. It gets the settings, and then moves in.

    The config goes first and comes last, so a folder that is left half done does not load.
    """
    draft = folder / _DRAFT
    with world.together():
        if world.is_first:
            check_replaceable(folder)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            for path, content in settings.items():
                (draft / path).parent.mkdir(exist_ok=True)
                (draft / path).write_bytes(content)
    with world.together():
        yield draft
    with world.together():
        if world.is_first:
            for path in draft.glob("*.safetensors"):  # their writer lets only the owner read them
                shutil.copymode(draft / CONFIG, path)
            for old in sorted(_model_files(folder), key=lambda path: path.name != CONFIG):
                old.unlink()
            for new in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path.name == CONFIG):
                (place := folder / new.relative_to(draft)).parent.mkdir(exist_ok=True)
                new.replace(place)
            shutil.rmtree(draft)


def _model_files(folder: Path) -> set[Path]:
    return {path for pattern in (*_SETTINGS, *_WEIGHTS) for path in folder.glob(pattern) if path.is_file()}
