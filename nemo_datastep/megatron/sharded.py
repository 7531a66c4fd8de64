"""Save and load weights and optimizer state with megatron-core's `dist_checkpointing`, at any layout."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
    apply_factories,
    is_main_replica,
)
from megatron.core.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map, make_sharded_optimizer_tensor
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from torch import Tensor
from torch.distributed.checkpoint import Metadata

from nemo_datastep.checkpoints.matching import Settings, Shapes, check_groups, shapes_in
from nemo_datastep.errors import LayoutError, ResumeError
from nemo_datastep.feed.world import World, on_every_rank
from nemo_datastep.megatron import compat
from nemo_datastep.megatron.chunks import Chunk, sharded_state
from nemo_datastep.megatron.optimizer import Part, Updater
from nemo_datastep.megatron.state import dp_cp_group

_MASTER = "fp32_param"
_OPTIMIZER_PREFIX = "optimizer.state."
# Under other values of these, tensors of the same shapes mean something else.
_CONFIG_SETTINGS = ("num_attention_heads", "num_query_groups", "normalization")
_MODEL_SETTINGS = ("position_embedding_type", "rotary_base")

Common = dict[str, Any]
Pair = tuple[Part, ShardedTensor]


def check_names(chunks: list[Chunk], world: World) -> None:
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


def settings_of(chunks: list[Chunk]) -> Settings:
    chunk = chunks[0]
    found = {name: getattr(chunk.config, name, None) for name in _CONFIG_SETTINGS}
    found |= {name: getattr(chunk, name, None) for name in _MODEL_SETTINGS}
    # At another TP size, the same vocabulary may be padded to another size.
    found[f"the vocabulary at tp={chunk.config.tensor_model_parallel_size}"] = getattr(chunk, "vocab_size", None)
    return {name: value for name, value in found.items() if isinstance(value, (str, int, float))}


def shapes_of(chunks: list[Chunk], world: World) -> Shapes:
    """Of the whole model's tensors, as the shards name them. All ranks must call."""
    shards = _model_shards(chunks)
    apply_factories(shards)
    own: dict[str, tuple[int | None, ...]] = {}
    for shard in nested_values(shards):
        if isinstance(shard, ShardedTensor):
            shape = tuple(map(int, shard.global_shape))
            # megatron-core marks the tensors whose rows are the vocabulary, which another TP size pads differently.
            own[shard.key] = (None, *shape[1:]) if shard.allow_shape_mismatch else shape
    return {name: shape for of_rank in world.gather(own) for name, shape in of_rank.items()}


def saved_shapes(metadata: Metadata) -> Shapes:
    return {name: shape for name, shape in shapes_in(metadata).items() if not name.startswith(_OPTIMIZER_PREFIX)}


def save(directory: Path, chunks: list[Chunk], updater: Updater | None, world: World) -> Common | None:
    """Write the shards. Returns the part of the optimizer's state that is the same on all ranks.

    That state is stored in the shapes of the parameters, so it loads with or without the distributed optimizer.
    """
    shards: dict[str, Any] = {"model": _model_shards(chunks)}
    common: Common | None = None
    if updater is not None:
        with world.together():
            own = _groups(updater)
        # A parameter group may be empty on some ranks, which then know nothing of its state.
        views = zip(*world.gather(own), strict=True)
        common = {
            "groups": [max(alike, key=lambda view: len(view["tensors"]) + len(view["scalars"])) for alike in views]
        }
        members = zip(*world.gather(_members(updater, shards["model"])), strict=True)
        common["members"] = [sorted(set().union(*of_ranks)) for of_ranks in members]
        shards["optimizer"] = {}
        writers = _writers(updater.parts)
        for number, (part, shard) in enumerate(_with_shards(updater, shards["model"])):
            shards["optimizer"] |= _state_to_write(number, part, shard, writers[number], updater, common)
    # Replicas share the writing, since a rank holds all that it writes on its host.
    strategy = FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy("torch_dist", 1), dp_cp_group())
    with compat.saving_in_this_process():
        dist_checkpointing.save(shards, str(directory), strategy)
    return common


def _members(updater: Updater, model: dict[str, Any]) -> list[set[str]]:
    """The names of this rank's parameters in each group."""
    members: list[set[str]] = [set() for _ in updater.optimizer.param_groups]
    for part, shard in _with_shards(updater, model):
        members[part.group].add(shard.key)
    return members


def _groups(updater: Updater) -> list[Common]:
    optimizer, unsaved = updater.optimizer, ("params", "param_names")
    settings = [
        {name: _on_host(v) for name, v in live.items() if name not in unsaved} for live in optimizer.param_groups
    ]
    groups: list[Common] = [{"scalars": {}, "tensors": [], "settings": own} for own in settings]
    for part in updater.parts:
        if part.stepped is None:
            continue
        group, names = groups[part.group], [_MASTER] * part.has_master
        for name, value in optimizer.state.get(part.stepped, {}).items():
            if not isinstance(value, Tensor) or value.ndim == 0:
                group["scalars"][name] = _on_host(value)
            elif value.shape == part.stepped.shape:
                names.append(name)
            else:
                raise ValueError(
                    f"{type(optimizer).__name__} keeps '{name}' in another shape than its parameter, so it "
                    "cannot be sharded. Use an elementwise optimizer, or save_weights_only=True."
                )
        group["tensors"] = sorted({*group["tensors"], *names})
    return groups


def _names(part: Part, common: Common) -> list[str]:
    return [name for name in common["groups"][part.group]["tensors"] if name != _MASTER or part.has_master]


def _writers(parts: list[Part]) -> list[int]:
    """For each, the rank on which its slices are joined, among those that have them. All get about as many bytes."""
    loads: dict[dist.ProcessGroup | None, list[int]] = {}
    writers = []
    for part in parts:
        load = loads.setdefault(part.among, [0] * (part.among.size() if part.among else 1))
        writers.append(load.index(min(load)))
        load[writers[-1]] += part.parameter.numel()
    return writers


def _state_to_write(
    number: int, part: Part, shard: ShardedTensor, writer: int, updater: Updater, common: Common
) -> dict[str, Any]:
    """A parameter's state on this rank. One that is sliced is offered by its writer alone."""
    own = {} if part.stepped is None else {_MASTER: part.stepped, **updater.optimizer.state.get(part.stepped, {})}
    if part.among is None:
        tensors = {name: own[name].detach() if name in own else _zeros(part) for name in _names(part, common)}
        return _optimizer_shards(number, shard, tensors)

    tensors = {}
    for name in _names(part, common):
        whole = _zeros(part)
        if name in own:
            part.own(whole).copy_(own[name].detach())
        dist.reduce(whole, dist.get_global_rank(part.among, writer), group=part.among)
        if part.among.rank() == writer:
            tensors[name] = whole.cpu()
    # The last place of a replica's id is its DP rank, and megatron-core writes only replica 0.
    as_first = (*shard.replica_id[:-1], 0) if isinstance(shard.replica_id, tuple) else 0
    return _optimizer_shards(number, dataclasses.replace(shard, replica_id=as_first), tensors)


def _zeros(part: Part) -> Tensor:
    return torch.zeros_like(part.parameter, dtype=torch.float32)


def _on_host(value: object) -> object:
    # A fused optimizer keeps `step` on its GPU, to which every rank would otherwise load it.
    return value.cpu() if isinstance(value, Tensor) else value


def load_weights(directory: Path, chunks: list[Chunk], strict: bool) -> None:
    handling = {} if strict else {"strict": "log_unexpected"}
    loaded = dist_checkpointing.load({"model": _model_shards(chunks)}, str(directory), **handling)
    for number, chunk in enumerate(chunks):
        missing = chunk.load_state_dict(loaded["model"].get(str(number), {}), strict=False).missing_keys
        if strict and (missing := [key for key in missing if not key.endswith("_extra_state")]):
            raise ResumeError(f"The checkpoint has no {missing}.")


def load_optimizer(directory: Path, chunks: list[Chunk], updater: Updater, common: Common, world: World) -> None:
    groups, optimizer = common["groups"], updater.optimizer
    with world.together():  # Formats before 3 do not name the groups' members.
        check_groups(common.get("members", [[]] * len(groups)), _members(updater, _model_shards(chunks)))
    pairs = [pair for pair in _with_shards(updater, _model_shards(chunks)) if pair[0].stepped is not None]
    state = optimizer.state_dict()
    for saved, live in zip(groups, state["param_groups"], strict=True):
        live.update({name: _beside(value, live.get(name)) for name, value in saved["settings"].items()})
    ids = {id(p): i for i, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}
    states: dict[Tensor | None, dict[str, Any]] = {part.stepped: {} for part, _ in pairs}
    # Loading needs room for a second copy of the masters, and of the tensors that megatron-core joins from pieces. So
    # one kind of tensor is loaded at a time, and those go first, while there is room.
    moments = sorted({name for group in groups for name in group["tensors"]} - {_MASTER})
    for name, is_joined in itertools.product((_MASTER, *moments), (True, False)):
        having_it = [(part, shard) for part, shard in pairs if name in _names(part, common)]
        some = [(part, shard) for part, shard in having_it if isinstance(shard, ShardedTensorFactory) == is_joined]
        _load_tensors(directory, name, some, states)

    for part, _ in pairs:
        scalars = {name: v.clone() if isinstance(v, Tensor) else v for name, v in groups[part.group]["scalars"].items()}
        if own := states[part.stepped] | scalars:
            state["state"][ids[id(part.stepped)]] = own
    optimizer.load_state_dict(state)


def _load_tensors(directory: Path, name: str, pairs: list[Pair], states: dict[Tensor | None, dict[str, Any]]) -> None:
    """Put this rank's part of each parameter's tensor `name` into `states`, or into the master. All ranks must call."""
    wanted: dict[str, Any] = {}
    for number, (part, shard) in enumerate(pairs):
        wanted |= _optimizer_shards(number, shard, {name: _zeros(part)})
    # A rank asks only for the parameters that it has a slice of, which need not be the rank that wrote them.
    loaded = dist_checkpointing.load({"optimizer": wanted}, str(directory), validate_access_integrity=False)
    del wanted
    for number, (part, _) in enumerate(pairs):
        assert part.stepped is not None
        own = part.own(loaded["optimizer"].pop(f"{number}.{name}"))
        if name == _MASTER:
            part.stepped.detach().copy_(own)
        else:  # A slice would keep its whole tensor alive.
            states[part.stepped][name] = own if part.span is None else own.clone()


def _beside(value: object, live: object) -> object:
    return value.to(live.device) if isinstance(value, Tensor) and isinstance(live, Tensor) else value


def _model_shards(chunks: list[Chunk]) -> dict[str, Any]:
    return {str(number): sharded_state(chunk) for number, chunk in enumerate(chunks)}


def _with_shards(updater: Updater, model: dict[str, Any]) -> list[Pair]:
    shards = get_param_id_to_sharded_param_map(model, [part.parameter for part in updater.parts])
    return [(part, shards[number]) for number, part in enumerate(updater.parts)]


def _optimizer_shards(number: int, shard: ShardedTensor, tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        f"{number}.{name}": make_sharded_optimizer_tensor(shard, tensor, prefix=_OPTIMIZER_PREFIX + name)
        for name, tensor in tensors.items()
    }
