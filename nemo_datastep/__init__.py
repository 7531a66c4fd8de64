"""One data step for PyTorch Lightning and megatron-core.

Names load on first use, so that the command line and the pytest plugin start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_datastep._core import *  # noqa: F403
    from nemo_datastep.lightning.strategy import MegatronStrategy as MegatronStrategy
    from nemo_datastep.megatron.parallel import MegatronParallel as MegatronParallel

_HEAVY = {"MegatronParallel": "megatron.parallel", "MegatronStrategy": "lightning.strategy"}

__all__ = [  # noqa: F405
    "BatchError",
    "Checks",
    "DataExhausted",
    "DataStage",
    "DataStep",
    "Field",
    "LayoutError",
    "MegatronParallel",
    "MegatronStrategy",
    "Rank",
    "ResumeError",
    "RoundRobin",
    "StagedLoader",
    "Topology",
    "current_rank",
    "default_data_step",
    "gather_sequence",
    "next_batch",
    "packed_seq_params",
    "presets",
    "split_sequence",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(f"{__name__}._core")
    module = importlib.import_module(f"{__name__}.{_HEAVY.get(name, '_core')}")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
