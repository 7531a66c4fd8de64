"""What builds on megatron-core: its schedules, a loss, CP attention, process groups and the CPU stand-in."""

import warnings
from typing import TYPE_CHECKING

from nemo_datastep._lazy import loader

if TYPE_CHECKING:
    from nemo_datastep.megatron.attention import ContextParallelAttention, gpt_layer_spec
    from nemo_datastep.megatron.chunks import ModelChunks, init_weights, transformer_config
    from nemo_datastep.megatron.frozen import Frozen
    from nemo_datastep.megatron.gpt import gpt_forward_step
    from nemo_datastep.megatron.pretrained import load_pretrained, save_pretrained
    from nemo_datastep.megatron.run import parallel_run
    from nemo_datastep.megatron.state import rank_of
    from nemo_datastep.running.loss import masked_sum, token_loss

# megatron-core says this from a dozen modules on every rank. The strategy says it once, where it matters.
warnings.filterwarnings("ignore", message=r".*(Apex|Transformer ?Engine|absl).* not ", module=r"megatron\.")
warnings.filterwarnings("ignore", message="full scope is deprecated", module=r"megatron\.")  # its own default
warnings.filterwarnings(
    "ignore", r".*(reduce_scatter|all_gather_into)_tensor` is deprecated", FutureWarning
)  # its calls

__all__ = [
    "ContextParallelAttention",
    "Frozen",
    "ModelChunks",
    "gpt_forward_step",
    "gpt_layer_spec",
    "init_weights",
    "load_pretrained",
    "masked_sum",
    "parallel_run",
    "rank_of",
    "save_pretrained",
    "token_loss",
    "transformer_config",
]
__getattr__ = loader(
    __name__,
    {
        **dict.fromkeys(("ContextParallelAttention", "gpt_layer_spec"), "attention"),
        **dict.fromkeys(("ModelChunks", "init_weights", "transformer_config"), "chunks"),
        **dict.fromkeys(("masked_sum", "token_loss"), "..running.loss"),
        **dict.fromkeys(("load_pretrained", "save_pretrained"), "pretrained"),
        "Frozen": "frozen",
        "gpt_forward_step": "gpt",
        "parallel_run": "run",
        "rank_of": "state",
    },
)
