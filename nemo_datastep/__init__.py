"""One data step for PyTorch Lightning and megatron-core.

Names load on first use, so that the command line and the pytest plugin start without torch.
"""

from typing import TYPE_CHECKING

from nemo_datastep._lazy import loader

if TYPE_CHECKING:
    from nemo_datastep._core import *  # noqa: F403
    from nemo_datastep.checkpoints.finding import newest_checkpoint as newest_checkpoint
    from nemo_datastep.lightning.fsdp import FSDP2Strategy as FSDP2Strategy
    from nemo_datastep.lightning.strategy import MegatronStrategy as MegatronStrategy
    from nemo_datastep.megatron.parallel import MegatronParallel as MegatronParallel

_HEAVY = {
    "FSDP2Strategy": "lightning.fsdp",
    "MegatronParallel": "megatron.parallel",
    "MegatronStrategy": "lightning.strategy",
    "newest_checkpoint": "checkpoints.finding",
}

__all__ = [  # noqa: F405
    "BatchError",
    "Checks",
    "DataExhausted",
    "DataStage",
    "DataStep",
    "FSDP2Strategy",
    "Field",
    "LayoutError",
    "MegatronParallel",
    "MegatronStrategy",
    "PackedLoader",
    "Rank",
    "ResumeError",
    "RoundRobin",
    "StagedLoader",
    "Topology",
    "current_rank",
    "default_data_step",
    "document_sums",
    "gather_sequence",
    "newest_checkpoint",
    "next_batch",
    "packed_seq_params",
    "plan_step",
    "presets",
    "split_sequence",
    "use_mesh",
]

__getattr__ = loader(__name__, dict.fromkeys(__all__, "_core") | _HEAVY, first="_core")
