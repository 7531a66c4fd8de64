"""What a mocked callable returns: a model that has no weights to load."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class _Output(MagicMock):
    """So is all that is computed from it. Its backward pass stops the script, as a real one does."""

    def backward(self, *_: object, **__: object) -> None:
        torch.autograd.backward([])


class Placeholder(nn.Module):
    """Enough of a model for an optimizer and `.to(...)`. Any other public attribute is a mock."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, *_: object, **__: object) -> MagicMock:
        return _Output()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Libraries probe for `module`, `hf_device_map` and the like, and must not find them.
            if name.startswith(("_", "hf_", "is_")) or name in ("module", "weight"):
                raise
            return MagicMock()


class AllOnMeta(TorchFunctionMode):
    """Beside `torch.device("meta")`, for tensors that name their device, as megatron-core's parameters do."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return func(*args, **{name: "meta" if name == "device" else value for name, value in (kwargs or {}).items()})


def stand_in_for(original: object) -> Callable[..., nn.Module]:
    owner = getattr(original, "__self__", None)
    builds_hf_model = hasattr(owner, "from_config") or hasattr(owner, "_from_config")
    if getattr(original, "__name__", "") == "from_pretrained" and builds_hf_model:
        return lambda name, *_, **options: on_meta_device(owner, name, options)
    return Placeholder


def on_meta_device(owner: Any, name: str, options: dict[str, Any]) -> nn.Module:
    """The real class, since transformers' Trainer drops the keys that the model's `forward` does not name."""
    from transformers import AutoConfig

    hub = {key: options[key] for key in ("revision", "cache_dir", "token", "trust_remote_code") if key in options}
    config = options.get("config") or AutoConfig.from_pretrained(name, **hub)
    with torch.device("meta"):
        model = (getattr(owner, "from_config", None) or owner._from_config)(config)
    model._apply = lambda *_, **__: model  # there is nothing to move
    return model
