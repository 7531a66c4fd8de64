"""Attention by segments: flash attention on a GPU in half precision, and SDPA elsewhere."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention.bias import causal_lower_right

from nemo_datastep.attention.segments import CAUSAL, FULL, Run, Segments, Window
from nemo_datastep.step.sequence import all_gather


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    group: ProcessGroup | None = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """This rank's [tokens, heads, dim] in and out. `key` and `value` may have fewer heads. `group` is CP's."""
    if (group is not None and group.size() > 1) or segments.key_index is not None:
        both = torch.cat([key, value], -1)
        both = both if group is None or group.size() == 1 else all_gather(both, 0, group)
        both = both if segments.key_index is None else both.index_select(0, segments.key_index)
        key, value = both.split([key.shape[-1], value.shape[-1]], -1)
    if not dropout and segments.suits_flash_attention and (kernel := flash_attention_for(query, value)):
        longest = max(run.queries for run in segments.runs), max(run.keys for run in segments.runs)
        options = {"scale": scale, "window_size": segments.window, "enable_gqa": query.shape[1] != key.shape[1]}
        return kernel(query, key, value, segments.cu_queries, segments.cu_keys, *longest, **options)
    # Not slices: the gradient of each would be as large as the whole.
    queries = query.split([run.count * run.queries for run in segments.runs])
    keys, values = (part.split([run.count * run.keys for run in segments.runs]) for part in (key, value))
    parts = zip(segments.runs, queries, keys, values, strict=True)
    outputs = [_attend_run(*part, segments.window, scale, dropout) for part in parts]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def flash_attention_for(query: Tensor, value: Tensor) -> Callable[..., Tensor] | None:
    size = query.shape[-1]
    fits = query.dtype in (torch.float16, torch.bfloat16) and size == value.shape[-1] and size <= 256 and not size % 8
    return _flash_attention(query.device) if query.is_cuda and fits else None


@functools.cache
def _flash_attention(device: torch.device) -> Callable[..., Tensor] | None:
    try:
        kernel = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    except ModuleNotFoundError:
        return None
    is_complete = {"scale", "window_size", "enable_gqa"} <= inspect.signature(kernel).parameters.keys()
    return kernel if is_complete and torch.cuda.get_device_capability(device) >= (8, 0) else None


def _attend_run(
    run: Run, query: Tensor, key: Tensor, value: Tensor, window: Window, scale: float | None, dropout: float
) -> Tensor:
    query, key, value = (part.unflatten(0, (run.count, -1)).transpose(1, 2) for part in (query, key, value))
    if query.is_cuda:  # the kernel that takes float32 and masks may not know GQA
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    sdpa = functools.partial(
        F.scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    window = (-1 if window[0] >= run.offset + run.queries - 1 else window[0], window[1])
    if window == FULL or (window == CAUSAL and not run.offset):
        output = sdpa(query, key, value, is_causal=window == CAUSAL)
    elif window == CAUSAL and query.is_cuda:
        output = sdpa(query, key, value, causal_lower_right(run.queries, run.keys))
    else:
        output = sdpa(query.flip(2), key, value, _band(run, window, query)).flip(2)
    return output.transpose(1, 2).flatten(0, 1)


def _band(run: Run, window: Window, like: Tensor) -> Tensor:
    """The mask for the queries in reverse. Each row is then the one before it, moved by one, and all share memory."""
    own = run.offset + run.queries - 1
    line = like.new_full([run.queries + run.keys - 1], -torch.inf)
    line[0 if window[0] < 0 else max(own - window[0], 0) : None if window[1] < 0 else own + window[1] + 1] = 0
    return line.as_strided((run.queries, run.keys), (1, 1))
