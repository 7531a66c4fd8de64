"""Save and load a sharded module and its optimizer with torch's distributed checkpoint, at any number of ranks.

The names in the shards are those that Lightning's `ModelParallelStrategy` gives, so its checkpoints load too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from nemo_datastep.checkpoints.files import plain_name
from nemo_datastep.checkpoints.matching import Shapes, check_groups, shapes_in
from nemo_datastep.errors import ResumeError

WEIGHTS, OPTIMIZER = "state_dict", "optimizer_0"

State = dict[str, Any]
Place = tuple[Any, ...]  # the keys that lead to a value in nested dicts and lists


def optimizer_state(module: nn.Module, optimizer: Optimizer) -> State:
    """By parameter name. torch's own function takes a step if there is no state yet, which would change the run."""
    names = _names(module)
    return {
        "state": {names[parameter]: state for parameter, state in optimizer.state.items() if state},
        "param_groups": [
            group | {"params": [names[one] for one in group["params"]]} for group in optimizer.param_groups
        ],
    }


def save(folder: Path, weights: State, optimizer: State | None) -> None:
    dcp.save({WEIGHTS: weights} | ({} if optimizer is None else {OPTIMIZER: optimizer}), checkpoint_id=folder)


def has_optimizer(metadata: dcp.Metadata) -> bool:
    return bool(_places_under(metadata, OPTIMIZER))


def saved_shapes(metadata: dcp.Metadata) -> Shapes:
    shapes = shapes_in(metadata)
    places = _places_under(metadata, WEIGHTS)
    return {place[0]: shapes[key] for key, place in places.items() if key in shapes and len(place) == 1}


def shapes_of(weights: State) -> Shapes:
    return {name: tuple(value.shape) for name, value in weights.items() if isinstance(value, Tensor)}


def load_weights(folder: Path, metadata: dcp.Metadata, module: nn.Module) -> None:
    """Load those that both have. Whether that is enough has been decided before."""
    saved_names = {place[0] for place in _places_under(metadata, WEIGHTS).values()}
    state = {WEIGHTS: {name: value for name, value in get_model_state_dict(module).items() if name in saved_names}}
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(module, state[WEIGHTS], options=StateDictOptions(strict=False))


def load_optimizer(folder: Path, metadata: dcp.Metadata, module: nn.Module, optimizer: Optimizer) -> None:
    """The settings come first, since they decide what state the optimizer keeps."""
    _load_group_settings(folder, metadata, optimizer, _names(module))
    places = _places_under(metadata, OPTIMIZER, "state")
    saved_names = {place[0] for place in places.values()}
    names = _names(module)
    # A parameter that never got a gradient has no state, in the checkpoint as in the run that wrote it.
    with_state = [one for group in optimizer.param_groups for one in group["params"] if names[one] in saved_names]
    with _trainable_alone(with_state, optimizer):
        get_optimizer_state_dict(module, optimizer)  # It makes the state's tensors, sharded as they must be.
    states = {names[parameter]: optimizer.state[parameter] for parameter in with_state}
    places = {key: place for key, place in places.items() if place[0] in states}
    try:
        values = {key: _at(states, place) for key, place in places.items()}
    except KeyError as error:
        kind = type(optimizer).__name__
        raise ResumeError(f"The checkpoint is of another optimizer: {kind} keeps no {error}.") from error
    dcp.load(values, checkpoint_id=folder)
    for key, place in places.items():
        _at(states, place[:-1])[place[-1]] = values[key]


def load_whole_weights(weights: State, module: nn.Module) -> None:
    """From a single file of Lightning's, which every rank has read."""
    set_model_state_dict(module, weights, options=StateDictOptions(full_state_dict=True, strict=False))


def load_whole_optimizer(state: State, module: nn.Module, optimizer: Optimizer) -> None:
    """Such a file numbers the parameters in the optimizer's order, unless it was joined from shards."""
    names = _names(module)
    by_number = dict(enumerate(names[one] for group in optimizer.param_groups for one in group["params"]))
    by_name: State = {
        "state": {by_number.get(key, key): own for key, own in state["state"].items()},
        "param_groups": [
            group | {"params": [by_number.get(key, key) for key in group["params"]]} for group in state["param_groups"]
        ],
    }
    set_optimizer_state_dict(module, optimizer, by_name, options=StateDictOptions(full_state_dict=True))


def _load_group_settings(folder: Path, metadata: dcp.Metadata, optimizer: Optimizer, names: dict[Tensor, str]) -> None:
    places, groups = _places_under(metadata, OPTIMIZER, "param_groups"), optimizer.param_groups
    values = {key: _room_for(metadata.state_dict_metadata[key]) for key in places}
    dcp.load(values, checkpoint_id=folder)
    members = {place[0]: values[key] for key, place in places.items() if place[1] == "params"}
    saved_groups = [members[number] for number in sorted(members)]
    check_groups(saved_groups, [[names[parameter] for parameter in group["params"]] for group in groups])
    for key, (number, setting, *inside) in places.items():
        if setting in ("params", "param_names"):
            continue
        value, live = values[key], groups[number].get(setting)
        if inside:  # torch stores a list of tensors item by item, such as betas on a device.
            _at(live, tuple(inside)).copy_(value)
        else:
            groups[number][setting] = (
                value.to(live.device) if torch.is_tensor(value) and torch.is_tensor(live) else value
            )


def _room_for(item: object) -> Any:
    if isinstance(item, dcp.TensorStorageMetadata):
        return torch.empty(item.size, dtype=item.properties.dtype)
    return None


@contextmanager
def _trainable_alone(chosen: list[nn.Parameter], optimizer: Optimizer) -> Iterator[None]:
    """torch makes state for the parameters that require a gradient, which need not be those that had some."""
    before = {one: one.requires_grad for group in optimizer.param_groups for one in group["params"]}
    trainable = set(chosen)
    optimizer.state.clear()
    for parameter in before:
        parameter.grad = None
        parameter.requires_grad_(parameter in trainable)
    try:
        yield
    finally:
        for parameter, requires_grad in before.items():
            parameter.requires_grad_(requires_grad)


def _names(module: nn.Module) -> dict[Tensor, str]:
    return {parameter: plain_name(name) for name, parameter in module.named_parameters()}


def _places_under(metadata: dcp.Metadata, *start: str) -> dict[str, Place]:
    """For each key in the shards that lies under `start`, the rest of its place."""
    places = metadata.planner_data.items()
    return {key: tuple(place[len(start) :]) for key, place in places if tuple(place[: len(start)]) == start}


def _at(nested: Any, place: Place) -> Any:
    for key in place:
        nested = nested[key]
    return nested
