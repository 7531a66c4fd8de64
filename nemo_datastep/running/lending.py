"""A rank without a batch makes the calls that a DP peer makes, so that the collectives inside the models meet.

Only the user's step knows how to call the models, and it must not run on a batch that is not its rank's own: it may
count what it sees. So the peer sends each call as it makes it.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.feed.world import World
from nemo_datastep.step import tree
from nemo_datastep.step.layout import Layout


@dataclass(frozen=True)
class Call:
    """One call of one of the models, with the modes that it ran in."""

    model_number: int
    args: tuple[object, ...]
    kwargs: dict[str, object]
    with_gradient: bool
    autocast: torch.dtype | None
    layout: Layout | None

    @classmethod
    def being_made(
        cls, model_number: int, args: tuple[object, ...], kwargs: dict[str, object], device_type: str
    ) -> Call:
        autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        scope = live.current_scope()
        return cls(
            model_number,
            tuple(map(_without_history, args)),
            {name: _without_history(value) for name, value in kwargs.items()},
            torch.is_grad_enabled(),
            autocast,
            scope.layout if scope is not None else None,
        )

    def repeat(self, model: nn.Module, device_type: str) -> object:
        with (
            torch.set_grad_enabled(self.with_gradient and torch.is_grad_enabled()),
            torch.autocast(device_type, self.autocast, enabled=self.autocast is not None),
        ):
            return model(*self.args, **self.kwargs)


@contextmanager
def lending_calls(
    models: Sequence[nn.Module], borrowers: Sequence[int], world: World, device_type: str
) -> Iterator[list[object]]:
    """Send each call of `models` that the body makes to the processes `borrowers`, before it runs.

    It yields a list that gets the outputs of the calls that were sent.
    """
    outputs: list[object] = []

    def send(call: Call | None) -> None:
        content = _packed(call)
        for borrower in borrowers:
            world.send(content, borrower)

    def lend(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        send(Call.being_made(models.index(model), args, kwargs, device_type))

    with ExitStack() as hooks:
        for model in models if borrowers else ():
            hooks.enter_context(model.register_forward_pre_hook(lend, prepend=True, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(lambda _, __, output: outputs.append(output)))
        yield outputs
    if borrowers:
        send(None)


def borrowed_calls(lender: int, world: World, device: torch.device) -> Iterator[Call]:
    """Make each before asking for the next, since the lender may be waiting inside it."""
    while (call := _Unpacker(io.BytesIO(world.receive(lender)), device).load()) is not None:
        yield call


def tensors_in(outputs: list[object]) -> list[Tensor]:
    return [value for value in tree.leaves(outputs).values() if isinstance(value, Tensor)]


def lead_to(loss: Tensor, tensors: list[Tensor]) -> list[bool]:
    """For each of `tensors`, whether the backward pass of `loss` goes through it."""
    reached, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [tensor.grad_fn in reached for tensor in tensors]


def _without_history(value: object) -> object:
    """It still asks for a gradient, since that decides whether a frozen model has a backward pass."""
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def _packed(call: Call | None) -> bytes:
    file = io.BytesIO()
    try:
        _Packer(file).dump(call)
    except (TypeError, pickle.PicklingError) as error:
        raise BatchError(
            f"A DP rank has no batch left, and so must repeat this rank's call of the model, but its arguments cannot "
            f"be sent: {error}. Keep such objects in the model, or give the ranks equally many batches."
        ) from error
    return file.getvalue()


class _Packer(cloudpickle.Pickler):
    """This rank's device and CP group stand for the other rank's own."""

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if isinstance(value, dist.ProcessGroup) and value is live.cp_group():
            return ("cp group",)
        if isinstance(value, Tensor) and (not value.is_cpu or value.grad_fn is not None):
            return "tensor", value.detach().cpu(), value.is_cpu, value.requires_grad
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: IO[bytes], device: torch.device) -> None:
        super().__init__(file)
        self._device = device

    def persistent_load(self, stand_in: Any) -> object:
        if stand_in[0] == "cp group":
            return live.cp_group()
        _, values, is_cpu, requires_grad = stand_in
        return (values if is_cpu else values.to(self._device)).requires_grad_(requires_grad)
