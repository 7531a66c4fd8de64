"""Build this process's part of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch import nn

from nemo_datastep import live
from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.randomness import OwnRandomness, mix, run_seed
from nemo_datastep.megatron import compat, state
from nemo_datastep.topology import Rank

UNEVEN_STAGES = (
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


# megatron-core has no type for a model chunk, and what one must have depends on its config.
Chunk = Any


def has_standalone_mtp(config: TransformerConfig) -> bool:
    """Whether multi-token prediction runs on another process than the last."""
    return bool(getattr(config, "mtp_standalone", False))


def running_rank() -> Rank:
    if (rank := state.process_rank()) is None:
        raise LayoutError(
            "megatron-core's groups do not exist yet. Build the model in LightningModule.configure_model(), "
            "or inside `with parallel_run(...)`."
        )
    return rank


@contextmanager
def seeded_for_building() -> Iterator[None]:
    """Stages get different weights, and replicas of a stage the same ones.

    The host's generators are put back, or each stage would shuffle its data in another order.
    """
    seed = mix(run_seed(), "weights", running_rank().pp) >> 1
    with OwnRandomness(seed, watched=False):
        model_parallel_cuda_manual_seed(seed)
        torch.default_generator.manual_seed(seed)  # on the CPU, the line above has reseeded it by TP rank
        yield


def transformer_config(config_class: type[TransformerConfig] = TransformerConfig, **settings: Any) -> TransformerConfig:
    """A `TransformerConfig` with this run's layout and precision filled in, checked against the model's size.

    The precision is torch's default dtype, which the strategy sets from `Trainer(precision=...)`.
    """
    size, vp = running_rank().topology, state.virtual_size()
    layers, heads = settings.get("num_layers", 0), settings.get("num_attention_heads", 0)
    if layers % (size.pp * vp) and not any(settings.get(name) for name in UNEVEN_STAGES):
        stages = f"pp={size.pp}" + (f" x vp={vp}" if vp > 1 else "")
        raise LayoutError(f"The model's {layers} layers do not divide over {stages}. Change one of them.")
    if heads % size.tp:
        raise LayoutError(f"The model's {heads} attention heads do not divide over tp={size.tp}. Change one of them.")
    if (width := settings.get("ffn_hidden_size") or 0) % size.tp:
        raise LayoutError(f"The model's MLP width of {width} does not divide over tp={size.tp}. Change one of them.")
    dtype = torch.bfloat16 if settings.get("bf16") else settings.get("params_dtype", torch.get_default_dtype())
    layout: dict[str, object] = {
        "tensor_model_parallel_size": size.tp,
        "pipeline_model_parallel_size": size.pp,
        "context_parallel_size": size.cp,
        "virtual_pipeline_model_parallel_size": vp if vp > 1 else None,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype is torch.bfloat16,
    }
    if (ep := state.expert_size()) > 1:
        if (settings.get("num_moe_experts") or 1) % ep:
            experts = settings.get("num_moe_experts") or "no"
            raise LayoutError(f"The model has {experts} experts, which do not divide over ep={ep}. Change one of them.")
        layout |= {"expert_model_parallel_size": ep, "moe_token_dispatcher_type": "alltoall"}
    return config_class(**layout | settings)


class ModelChunks(nn.ModuleList):
    """This process's chunks of a model, one for each virtual stage. A call runs the chunk whose turn it is.

    `build(pre_process=..., post_process=..., vp_stage=...)` makes one chunk, as in Megatron-LM.
    """

    trained_in: torch.dtype | None = None  # The strategy sets it, as it trains the model or loads a checkpoint.

    def __init__(self, build: Callable[..., nn.Module]) -> None:
        rank, vp_size = running_rank(), state.virtual_size()
        with seeded_for_building(), compat.leaving_standalone_mtp_untied():
            super().__init__(
                build(
                    pre_process=rank.is_first and vp == 0,
                    post_process=rank.is_last and vp == vp_size - 1,
                    vp_stage=vp if vp_size > 1 else None,
                )
                for vp in range(vp_size)
            )

    def forward(self, *args: object, **kwargs: object) -> Any:
        return running_chunk(self)(*args, **kwargs)


def running_chunk(model: nn.Module) -> Chunk:
    return model[live.current_rank().vp] if isinstance(model, ModelChunks) else model


def as_list(model: nn.Module | Sequence[nn.Module]) -> list[Chunk]:
    return list(model) if isinstance(model, (nn.ModuleList, list, tuple)) else [model]


def buffers_of(ddp: Sequence[DistributedDataParallel]) -> list[Any]:
    """Where the chunks' gradients lie, the experts' too."""
    return [buffer for replica in ddp for buffer in (*replica.buffers, *replica.expert_parallel_buffers)]


def sharded_state(chunk: Chunk) -> dict[str, Any]:
    if not hasattr(chunk, "sharded_state_dict"):
        raise TypeError(f"{type(chunk).__name__} has no sharded_state_dict(). Derive it from MegatronModule.")
    return chunk.sharded_state_dict(metadata={"dp_cp_group": state.dp_cp_group()})


@torch.no_grad()
def init_weights(model: nn.Module, seed: int = 0) -> None:
    """Draw every matrix anew from its global name, so that the weights are the same at every layout.

    It uses the config's init methods. Biases become 0, and vectors of one value, such as a norm's, stay.
    """
    for chunk in as_list(model):
        if any(parameter.is_meta for parameter in chunk.parameters()):
            continue
        config, shards = chunk.config, sharded_state(chunk)
        for name, parameter in chunk.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
        drawn = [p for p in chunk.parameters() if p.ndim > 1 or p.unique().numel() > 1]
        trained = {parameter.untyped_storage().data_ptr() for parameter in drawn}
        apply_factories(shards)
        for shard in nested_values(shards):
            if not isinstance(shard, ShardedTensor) or shard.data.untyped_storage().data_ptr() not in trained:
                continue
            layer_axes = shard.prepend_axis_num
            whole = torch.empty(shard.global_shape[layer_axes:], dtype=torch.float32, device="cpu")
            init = config.init_method
            if shard.key.endswith(("linear_proj.weight", "linear_fc2.weight")):
                init = config.output_layer_init_method
            elif "embedding" in shard.key:
                init = config.embedding_init_method
            with OwnRandomness(mix(seed, shard.key, *map(int, shard.global_offset[:layer_axes])), watched=False):
                init(whole)
            starts = shard.global_offset[layer_axes:]
            shard.data.copy_(whole[tuple(slice(a, a + n) for a, n in zip(starts, shard.data.shape, strict=True))])
