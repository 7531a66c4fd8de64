"""Save and load weights and optimizer state with megatron-core's `dist_checkpointing`, at any layout."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map, make_sharded_optimizer_tensor
from torch import Tensor

from nemo_datastep.errors import LayoutError, ResumeError
from nemo_datastep.feed.world import World, on_every_rank
from nemo_datastep.megatron import compat
from nemo_datastep.megatron.chunks import sharded_state

_MASTER = "fp32_param"


def check_names(chunks: list[Any], world: World) -> None:
    """Refuse at the start what megatron-core would refuse at the first save: one name for two parameters."""
    parts = [
        (shard.key, *map(int, shard.global_offset))
        for shard in nested_values(_model_shards(chunks))
        if isinstance(shard, ShardedTensor) and is_main_replica(shard.replica_id)
    ]
    counts = Counter(part for own in world.gather(parts) for part in own)
    if clashes := [name for (name, *_), count in counts.items() if count > 1]:
        message = f"Several pipeline stages have a parameter '{clashes[0]}'. A checkpoint needs a name for each."
        raise on_every_rank(LayoutError(message))


def save(directory: Path, chunks: list[Any], optimizer: torch.optim.Optimizer | None) -> dict[str, Any] | None:
    """Write the shards. Returns the part of the optimizer's state that is the same on all ranks."""
    shards: dict[str, Any] = {"model": _model_shards(chunks)}
    common = None
    if optimizer is not None:
        pairs = _pairs(chunks, optimizer, shards["model"])
        shards["optimizer"] = {}
        groups: list[dict[str, Any]] = [{"scalars": {}, "tensors": []} for _ in optimizer.param_groups]
        for number, (group, stepped, shard) in enumerate(pairs):
            tensors = {_MASTER: stepped.detach()} if stepped is not shard.data else {}
            for name, value in optimizer.state.get(stepped, {}).items():
                if not isinstance(value, Tensor) or value.ndim == 0:
                    groups[group]["scalars"][name] = _on_host(value)
                elif value.shape == stepped.shape:
                    tensors[name] = value
                else:
                    raise ValueError(
                        f"{type(optimizer).__name__} keeps '{name}' in another shape than its parameter, so it "
                        "cannot be sharded. Use an elementwise optimizer, or save_weights_only=True."
                    )
            groups[group]["tensors"] = sorted({*groups[group]["tensors"], *tensors})
            shards["optimizer"] |= _optimizer_shards(number, shard, tensors)
        for saved, live in zip(groups, optimizer.param_groups, strict=True):
            saved["settings"] = {name: _on_host(v) for name, v in live.items() if name not in ("params", "param_names")}
        common = {"groups": groups}
    with compat.saving_in_this_process():
        dist_checkpointing.save(shards, str(directory))
    return common


def _on_host(value: object) -> object:
    # A fused optimizer keeps `step` on its GPU, to which every rank would otherwise load it.
    return value.cpu() if isinstance(value, Tensor) else value


def load_weights(directory: Path, chunks: list[Any], strict: bool) -> None:
    handling = {} if strict else {"strict": "log_unexpected"}
    loaded = dist_checkpointing.load({"model": _model_shards(chunks)}, str(directory), **handling)
    for number, chunk in enumerate(chunks):
        missing = chunk.load_state_dict(loaded["model"].get(str(number), {}), strict=False).missing_keys
        if strict and (missing := [key for key in missing if not key.endswith("_extra_state")]):
            raise ResumeError(f"The checkpoint has no {missing}.")


def load_optimizer(directory: Path, chunks: list[Any], optimizer: torch.optim.Optimizer, common: Any) -> None:
    groups = common["groups"]
    if len(groups) != len(optimizer.param_groups):
        raise ResumeError(
            f"The checkpoint has {len(groups)} parameter groups, and the optimizer {len(optimizer.param_groups)}."
        )
    pairs = _pairs(chunks, optimizer, _model_shards(chunks))
    wanted: dict[str, Any] = {}
    for number, (group, stepped, shard) in enumerate(pairs):
        wanted |= _optimizer_shards(
            number, shard, {name: torch.empty_like(stepped) for name in groups[group]["tensors"]}
        )
    loaded = dist_checkpointing.load({"optimizer": wanted}, str(directory)).get("optimizer", {})
    state = optimizer.state_dict()
    for saved, live in zip(groups, state["param_groups"], strict=True):
        live.update({name: _beside(value, live.get(name)) for name, value in saved["settings"].items()})
    ids = {id(p): i for i, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}
    for number, (group, stepped, _) in enumerate(pairs):
        tensors = {name: loaded[f"{number}.{name}"] for name in groups[group]["tensors"]}
        if _MASTER in tensors:
            stepped.detach().copy_(tensors.pop(_MASTER))
        scalars = {name: v.clone() if isinstance(v, Tensor) else v for name, v in groups[group]["scalars"].items()}
        if tensors or scalars:
            state["state"][ids[id(stepped)]] = tensors | scalars
    optimizer.load_state_dict(state)


def _beside(value: object, live: object) -> object:
    return value.to(live.device) if isinstance(value, Tensor) and isinstance(live, Tensor) else value


def _model_shards(chunks: list[Any]) -> dict[str, Any]:
    return {str(number): sharded_state(chunk) for number, chunk in enumerate(chunks)}


def _pairs(chunks: list[Any], optimizer: torch.optim.Optimizer, model: dict[str, Any]) -> list[tuple[int, Tensor, Any]]:
    """For each trained parameter: its group, the tensor that is stepped (in bf16, a master copy), and its shard."""
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters() if parameter.requires_grad]
    shards = get_param_id_to_sharded_param_map(model, parameters)
    group_of = {id(p): number for number, group in enumerate(optimizer.param_groups) for p in group["params"]}
    stepped = [getattr(parameter, "main_param", parameter) for parameter in parameters]
    return [(group_of[id(one)], one, shards[i]) for i, one in enumerate(stepped) if id(one) in group_of]


def _optimizer_shards(number: int, shard: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        f"{number}.{name}": make_sharded_optimizer_tensor(shard, tensor, prefix=f"optimizer.state.{name}")
        for name, tensor in tensors.items()
    }
