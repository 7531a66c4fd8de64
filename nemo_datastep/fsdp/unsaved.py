"""What a sharded module needs and a checkpoint does not bring: tensors that only building it can fill, and settings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nemo_datastep.checkpoints.files import plain_name
from nemo_datastep.checkpoints.matching import Settings

# Settings of a transformers config under which tensors of the same shapes mean something else.
_CONFIG_SETTINGS = ("model_type", "num_attention_heads", "num_key_value_heads", "hidden_act")
_HOW_TO_FILL = (
    "In configure_model, after fully_shard, call model.to_empty(device=self.device) and then initialise it: "
    "model.init_weights() for a model of transformers."
)

_sums_as_built: WeakKeyDictionary[nn.Module, dict[str, float]] = WeakKeyDictionary()


def check_meta_tensors(module: nn.Module, is_resumed: bool) -> None:
    """If any tensor is on the meta device, Lightning empties all of them, and calls every `reset_parameters`."""
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    on_meta = [name for name, tensor in tensors.items() if tensor.is_meta]
    if not on_meta:
        return
    from_checkpoint = module.state_dict().keys() if is_resumed else set()
    for name, tensor in tensors.items():
        owner = module.get_submodule(name.rpartition(".")[0])
        is_drawn_anew = tensor.is_meta and callable(getattr(owner, "reset_parameters", None))
        if not is_drawn_anew and name not in from_checkpoint:
            raise ValueError(
                f"'{on_meta[0]}' is still on the meta device, so '{name}' would be left as uninitialised memory. "
                f"{_HOW_TO_FILL}"
            )


def settings_of(module: nn.Module) -> Settings:
    """Call before the module first runs, and whenever they are needed.

    Buffers that are not saved, such as RoPE's frequencies, stand in it by their sums. So a resume notices one that
    `to_empty` left as it found it.
    """
    settings: dict[str, str | int | float | None] = {}
    for prefix, child in module.named_modules():
        if child not in _sums_as_built:
            _sums_as_built[child] = {name: _sum(buffer) for name, buffer in _unsaved_buffers(child)}
        for name, total in _sums_as_built[child].items():
            settings[f"the sum of the buffer '{plain_name(f'{prefix}.{name}')}'"] = total
    for name, child in module.named_children():
        for setting in _CONFIG_SETTINGS:
            if isinstance(value := getattr(getattr(child, "config", None), setting, None), (str, int)):
                settings[f"{name}.config.{setting}"] = value
    return settings


def _unsaved_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module.named_buffers(recurse=False):
        if name in module._non_persistent_buffers_set and type(buffer) is Tensor and not buffer.is_meta:
            yield name, buffer


def _sum(buffer: Tensor) -> float:
    magnitudes = buffer.abs() if buffer.dtype.is_signed else buffer
    return magnitudes.sum(dtype=torch.float64).item()
