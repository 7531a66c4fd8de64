"""Attention by segments: flash attention on a GPU in half precision, and SDPA elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.utils.checkpoint import checkpoint

from nemo_datastep._autocast import as_autocast_would
from nemo_datastep.attention import flash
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
    # RoPE gives float32 queries and keys under autocast, which casts the inputs of SDPA but not the flash kernel's.
    query, key, value = map(as_autocast_would, (query, key, value))
    uses_flash = flash.can_run(query, value, segments, dropout)
    cp_group = group if group is not None and group.size() > 1 else None
    if cp_group is None and segments.key_index is None:
        if uses_flash:
            return flash.flash_attention(query, key, value, segments, scale)
        return _attend_by_sdpa(query, key, value, segments, scale, dropout)

    sizes = [key.shape[-1], value.shape[-1]]

    def keys_of_the_segments(own: Tensor) -> tuple[Tensor, ...]:
        both = own if cp_group is None else all_gather(own, 0, cp_group)
        if segments.key_index is not None:
            both = both.index_select(0, segments.key_index)
        return both.split(sizes, -1)

    def by_sdpa(query: Tensor, own: Tensor) -> Tensor:
        key, value = keys_of_the_segments(own)
        return _attend_by_sdpa(query, key, value, segments, scale, dropout)

    own = torch.cat([key, value], -1)  # One collective then serves both.
    if uses_flash:
        return flash.gathering_attention(query, own, keys_of_the_segments, segments, scale)
    return by_sdpa(query, own) if cp_group is None else keeping_only_inputs(by_sdpa, query, own, draws=dropout > 0)


def keeping_only_inputs(attention: Callable[..., Tensor], *inputs: Tensor, draws: bool) -> Tensor:
    """Run it again in the backward pass, so that the other CP ranks' keys and values are not kept until then."""
    return checkpoint(attention, *inputs, use_reentrant=False, preserve_rng_state=draws)


def _attend_by_sdpa(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, dropout: float
) -> Tensor:
    # Use split(): autograd gives each slice a gradient as large as the whole tensor.
    queries = query.split([run.count * run.queries for run in segments.runs])
    keys, values = (part.split([run.count * run.keys for run in segments.runs]) for part in (key, value))
    parts = zip(segments.runs, queries, keys, values, strict=True)
    outputs = [_attend_run(*part, segments.window, scale, dropout) for part in parts]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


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
        output = sdpa(query, key, value, _lower_right(run))
    else:
        output = sdpa(query.flip(2), key, value, _band(run, window, query)).flip(2)
    return output.transpose(1, 2).flatten(0, 1)


def _lower_right(run: Run) -> CausalBias:
    """torch's `causal_lower_right`, less the unused host tensor of 2 x queries x keys floats that it allocates."""
    bias = CausalBias.__new__(CausalBias)
    bias.variant, bias.seq_len_q, bias.seq_len_kv = CausalVariant.LOWER_RIGHT, run.queries, run.keys
    return bias


def _band(run: Run, window: Window, like: Tensor) -> Tensor:
    """The mask for the queries in reverse. Each row is then the one before it, moved by one, and all share memory."""
    own = run.offset + run.queries - 1
    line = like.new_full([run.queries + run.keys - 1], -torch.inf)
    line[0 if window[0] < 0 else max(own - window[0], 0) : None if window[1] < 0 else own + window[1] + 1] = 0
    return line.as_strided((run.queries, run.keys), (1, 1))
