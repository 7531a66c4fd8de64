"""A model's folder, as transformers reads it."""

from __future__ import annotations

import fnmatch
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from nemo_datastep.feed.world import World
from nemo_datastep.transformers.stopping import stop_at_the_end_of_a_turn

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
_DRAFT = ".saving"
_MOST_FILE_BYTES = 2**30
# All that a model needs beside its weights, by exact names, since a save replaces them. No code is among it.
_SETTINGS_BY_NAME = (
    *(CONFIG, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json"),
)
_FURTHER_TEMPLATES = "additional_chat_templates/*.jinja"
_SETTINGS = (*_SETTINGS_BY_NAME, _FURTHER_TEMPLATES)
_WEIGHTS = (SINGLE, INDEX, "model-[0-9]*.safetensors")


def settings_folder(name_or_folder: str | os.PathLike[str], may_fetch: bool = True) -> Path:
    """A local folder with all of a model but, perhaps, its weights. Files go by name, since a mirror may list none."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id
    from transformers.utils import cached_file

    if Path(name_or_folder).is_dir():
        return Path(name_or_folder).resolve()
    try:
        validate_repo_id(name := str(name_or_folder))
    except HFValidationError as error:
        raise FileNotFoundError(f"{name_or_folder} is neither a folder nor a model's name.") from error
    if (config := cached_file(name, CONFIG, local_files_only=not may_fetch)) is None:
        raise FileNotFoundError(f"{name} has no {CONFIG}.")
    for file in (*_SETTINGS_BY_NAME, *_further_templates(name)) if may_fetch else ():
        _fetch_if_there(name, file)
    return Path(config).parent


def local_folder(name_or_folder: str | os.PathLike[str]) -> Path:
    """With the weights."""
    from transformers.utils import cached_file

    folder, name = settings_folder(name_or_folder), str(name_or_folder)
    if not Path(name).is_dir() and not _fetch_if_there(name, SINGLE) and _fetch_if_there(name, INDEX):
        for path in weight_files(folder):
            cached_file(name, path.relative_to(folder).as_posix())
    return folder


def _fetch_if_there(name: str, file: str) -> bool:
    from transformers.utils import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False) is not None


def _further_templates(name: str) -> list[str]:
    """Only a listing names these. Where there is none, transformers does without them too."""
    from huggingface_hub import list_repo_files

    try:
        return fnmatch.filter(list_repo_files(name), _FURTHER_TEMPLATES)
    except Exception:  # Each release of the Hub's client has its own errors for a server that does not answer.
        return []


def with_dtype(settings: dict[Path, bytes], dtype: torch.dtype) -> dict[Path, bytes]:
    """The settings, with a config that names `dtype`, also under the key that older releases read."""
    config = json.loads(settings[Path(CONFIG)])
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    return settings | {Path(CONFIG): (json.dumps(config, indent=2) + "\n").encode()}


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(f"dtype={dtype!r} is no dtype for a model's weights. Pass one such as torch.bfloat16.")


def read_settings(folder: Path) -> dict[Path, bytes]:
    paths = (path for pattern in _SETTINGS for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def check_finite(tensors: dict[str, torch.Tensor]) -> None:
    for name, values in tensors.items():
        if not values.isfinite().all():
            raise ValueError(f"{name} is not finite as {values.dtype}, so the model is not saved.")


def bytes_of_a_file(total: int) -> int:
    """A save holds one file's tensors at a time."""
    return min(_MOST_FILE_BYTES, total // 16)


def write_index(folder: Path, files: dict[str, str], total: int) -> None:
    """`files` has the file of each tensor, and `total` is the bytes of them all."""
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}. Save the model as safetensors.")
    return [folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))]


class Stored(NamedTuple):
    path: Path
    name: str
    shape: list[int]
    dtype: torch.dtype


def stored_tensors(files: Iterable[Path]) -> dict[str, Stored]:
    stored = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    shape = (part := file.get_slice(name)).get_shape()
                    stored[name] = Stored(path, name, shape, (part[:0] if shape else file.get_tensor(name)).dtype)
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
    """All ranks write weights into the draft that this yields. It gets the settings, and then moves in."""
    draft = folder / _DRAFT
    was_half_done = draft.exists()  # The draft then marks the folder as ours to replace.
    with world.together():
        if world.is_first:
            check_replaceable(folder)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
    try:
        with world.together():
            for path, content in settings.items() if world.is_first else ():
                (draft / path).parent.mkdir(exist_ok=True)
                (draft / path).write_bytes(content)
        with world.together():
            yield draft
        with world.together():
            if world.is_first:
                stop_at_the_end_of_a_turn(draft)
    except Exception:
        if world.is_first:  # The draft may be what fills the disk.
            shutil.rmtree(draft, ignore_errors=True)
            if was_half_done:
                draft.mkdir()
        raise
    with world.together():
        if world.is_first:
            _move_in(draft, folder)


def _move_in(draft: Path, folder: Path) -> None:
    """One rename turns the old weights into the new ones, so a kill leaves one model or the other.

    That holds when a run saves again. Other settings do not fit the old weights, so then the config goes first and
    comes last, and a folder that is left half done does not load.
    """
    for path in draft.glob("*.safetensors"):  # Their writer lets only the owner read them.
        shutil.copymode(draft / CONFIG, path)
    _rename_shards_that_clash(draft, folder)
    new_files = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
    old_files = {path.relative_to(folder) for path in _model_files(folder)}

    if read_settings(draft) != read_settings(folder):
        (folder / CONFIG).unlink(missing_ok=True)
    # transformers takes the single file where there is one, and else the files that the index names.
    deciding = [Path(name) for name in (INDEX, SINGLE) if Path(name) in new_files]
    for file in (*sorted(new_files - {*deciding, Path(CONFIG)}), *deciding):
        (folder / file).parent.mkdir(exist_ok=True)
        (draft / file).replace(folder / file)
    for file in old_files - new_files:
        (folder / file).unlink()
    (draft / CONFIG).replace(folder / CONFIG)
    shutil.rmtree(draft)


def _rename_shards_that_clash(draft: Path, folder: Path) -> None:
    """The old index still names the old files while the new ones move in."""
    if not (draft / INDEX).is_file():
        return
    index = json.loads((draft / INDEX).read_bytes())
    free_names = {}
    for name in set(index["weight_map"].values()):
        numbered = (f"{Path(name).stem}-{number}.safetensors" for number in itertools.count(1))
        free_names[name] = next(one for one in itertools.chain([name], numbered) if not (folder / one).exists())
        (draft / name).rename(draft / free_names[name])
    index["weight_map"] = {tensor: free_names[name] for tensor, name in index["weight_map"].items()}
    (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _model_files(folder: Path) -> set[Path]:
    return {path for pattern in (*_SETTINGS, *_WEIGHTS) for path in folder.glob(pattern) if path.is_file()}
