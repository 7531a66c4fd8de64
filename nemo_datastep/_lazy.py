"""Package attributes that are imported on first use."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def loader(package: str, homes: dict[str, str], first: str | None = None) -> Callable[[str], Any]:
    """A module `__getattr__` that finds each name in its home module, importing `first` before any."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if first is not None:
            importlib.import_module(f"{package}.{first}")
        home = homes[name]
        value = getattr(importlib.import_module(home if home.startswith(".") else f".{home}", package), name)
        setattr(sys.modules[package], name, value)
        return value

    return load
