"""What saving a model of transformers will need, noted while it can still be had."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from nemo_datastep.checkpoints.files import plain_name
from nemo_datastep.feed.world import is_first_process

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("nemo_datastep")

_ATTRIBUTE = "_nemo_datastep_origin"


@dataclass
class Origin:
    """settings: the files beside the source's weights, such as the tokenizer's.
    compute_dtypes: what training computed each parameter in. It is empty until training begins.
    """

    settings: dict[Path, bytes]
    compute_dtypes: dict[str, torch.dtype] = field(default_factory=dict)


def origin_of(model: PreTrainedModel, may_fetch: bool = True) -> Origin:
    """The first call reads the model's source, which may be gone or out of reach once training has ended."""
    if not hasattr(model, _ATTRIBUTE):
        setattr(model, _ATTRIBUTE, Origin(_settings_of(model.name_or_path, may_fetch)))
    return getattr(model, _ATTRIBUTE)


def note_training(module: nn.Module, compute_dtypes: Mapping[str, torch.dtype]) -> None:
    """For each of transformers' models that `module` is or holds. The dtypes go by the names of its parameters."""
    by_plain_name = {plain_name(name): dtype for name, dtype in compute_dtypes.items()}
    for prefix, model in _models_in(module):
        own = {name.removeprefix(prefix): dtype for name, dtype in by_plain_name.items() if name.startswith(prefix)}
        origin_of(model).compute_dtypes = own


def noted_dtypes(module: nn.Module) -> dict[str, torch.dtype]:
    """What `note_training` was told of the models in `module`, in the form that it takes."""
    return {
        prefix + name: dtype
        for prefix, model in _models_in(module)
        if hasattr(model, _ATTRIBUTE)
        for name, dtype in origin_of(model).compute_dtypes.items()
    }


def _models_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, PreTrainedModel]]:
    """The outermost ones, each with what the names of its parameters begin with."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return
    if isinstance(module, library.PreTrainedModel):
        yield plain_name(prefix), module
        return
    for name, child in module.named_children():
        yield from _models_in(child, f"{prefix}{name}.")


def _settings_of(name_or_folder: str, may_fetch: bool) -> dict[Path, bytes]:
    from nemo_datastep.transformers import folder as folders  # It needs safetensors, which comes with transformers.

    if not name_or_folder:  # It was built from a config. As a path, this would be the working directory.
        return {}
    try:
        return folders.read_settings(folders.settings_folder(name_or_folder, may_fetch))
    except OSError as error:
        if is_first_process():
            log.warning(
                "%s cannot be read, so the model will be saved without its tokenizer: %s", name_or_folder, error
            )
        return {}
