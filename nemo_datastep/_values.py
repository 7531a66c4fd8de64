"""What lets a frozen dataclass be one of Lightning's hyperparameters."""

from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=type)


def hyperparameter(cls: T) -> T:
    """Let checkpoints that hold instances open under `weights_only`, and loggers write them.

    Where OmegaConf is installed, Lightning's loggers assign every field of a dataclass its own value.
    """
    refuse: Any = cls.__setattr__

    def set_unless_changed(self: Any, name: str, value: Any) -> None:
        if name not in vars(self) or [vars(self)[name]] != [value]:  # lists try identity before ==
            refuse(self, name, value)

    cls.__setattr__ = set_unless_changed  # type: ignore[assignment]
    torch.serialization.add_safe_globals([cls])
    return cls
