"""The CPU stand-in: lets megatron-core's real model, schedules and optimizer run without CUDA.

They ask for "cuda" by name. Inside `stand_in()` such requests get the CPU; nothing else changes.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._dynamo import trace_rules
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

from nemo_datastep.megatron import compat

_CPU = torch.device("cpu")


def _is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and _is_cuda(args[0]):
        return tensor.to(_CPU, *args[1:], **kwargs)
    return tensor.to(*args, **kwargs)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:  # the optimizer insists on "torch.cuda.FloatTensor"
        return tensor.type().replace("torch.", "torch.cuda.")
    return tensor.type(dtype.replace(".cuda.", ".") if isinstance(dtype, str) else dtype, *args, **kwargs)


def _device(*args: Any, **kwargs: Any) -> torch.device:
    return _CPU if args and _is_cuda(args[0]) else torch.device(*args, **kwargs)


def _stay(tensor: Tensor, *_: object, **__: object) -> Tensor:
    return tensor


_REPLACED: dict[Any, Callable[..., Any]] = {
    Tensor.cuda: _stay,
    Tensor.pin_memory: _stay,
    Tensor.record_stream: _stay,
    Tensor.to: _to,
    Tensor.type: _type,
    torch.device: _device,
}


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            return _REPLACED.get(func, func)(*args)
        if _is_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return _REPLACED.get(func, func)(*args, **kwargs)


class _Stream:
    """A stream or an event. The CPU does its work in order, so there is never anything to wait for."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def synchronize(self, *_: object) -> None:
        pass

    def record_event(self, *_: object) -> _Stream:
        return self

    wait_stream = wait_event = wait = record = synchronize


def _get_rng_state(*_: object, **__: object) -> Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: Tensor, *_: object, **__: object) -> None:
    torch.set_rng_state(state)


def _all_to_all(original: Callable[..., object], *args: object, **kwargs: Any) -> object:
    # On a GPU the sizes reach it as arrays, after a copy to the host that is skipped here.
    sizes = {name: value.tolist() for name, value in kwargs.items() if isinstance(value, (Tensor, np.ndarray))}
    return original(*args, **kwargs | {name: value for name, value in sizes.items() if name.endswith("split_sizes")})


def _all_gather(
    original: Callable[..., object],
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: ProcessGroup | None = None,
    **kwargs: bool,
) -> object:
    """Unlike NCCL, gloo gathers only parts of one size."""
    if all(part.shape == tensor.shape for part in tensor_list):
        return original(tensor_list, tensor, group, **kwargs)
    tensor_list[torch.distributed.get_rank(group)].data.copy_(tensor)
    for rank, part in enumerate(tensor_list):
        torch.distributed.broadcast(part.data, group=group, group_src=rank)
    return None


def _not_about_rng(record: logging.LogRecord) -> bool:
    # Here the CPU's generator is the "GPU" one, so it is meant to change.
    return "CPU RNG state changed" not in str(record.msg)


@contextmanager
def cuda_is_cpu() -> Iterator[None]:
    """In this thread, whatever asks for a CUDA device gets the CPU."""
    run_backward = torch.autograd._engine_run_backward

    def backward(*args: Any, **kwargs: Any) -> object:
        with _CudaIsCpu():  # torch leaves a mode while it handles a call, and backward is one call
            return run_backward(*args, **kwargs)

    cuda: dict[str, Any] = {
        "is_available": lambda: False,
        "current_device": lambda: 0,
        "current_stream": lambda *_, **__: _Stream(),
        "Stream": _Stream,
        "Event": _Stream,
        "stream": lambda *_, **__: nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "set_device": lambda *_, **__: None,
        "synchronize": lambda *_, **__: None,
    }
    with ExitStack() as stack:
        stack.callback(trace_rules.clear_lru_cache)  # torch.compile may have listed the stand-ins
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
        # megatron-core compiles its small fused functions, which takes minutes on a CPU and gains nothing.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_CudaIsCpu())
        yield


@contextmanager
def stand_in() -> Iterator[None]:
    """`cuda_is_cpu`, with the CPU's random generator in the place of the GPU's. All is put back on exit."""
    tracker = "megatron.core.tensor_parallel.random"
    seed = torch.default_generator.manual_seed
    compat.gating_without_transformer_engine()
    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(tracker, _get_cuda_rng_state=_get_rng_state, _set_cuda_rng_state=_set_rng_state)
        )
        stack.enter_context(cuda_is_cpu())
        for name, collective in (("all_to_all_single", _all_to_all), ("all_gather", _all_gather)):
            stack.enter_context(
                patch.object(torch.distributed, name, functools.partial(collective, vars(torch.distributed)[name]))
            )
        stack.enter_context(
            patch.multiple(torch.cuda, manual_seed=seed, get_rng_state=_get_rng_state, set_rng_state=_set_rng_state)
        )
        logging.getLogger(tracker).addFilter(_not_about_rng)
        stack.callback(logging.getLogger(tracker).removeFilter, _not_about_rng)
        yield
