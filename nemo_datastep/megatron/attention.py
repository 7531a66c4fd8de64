"""An attention core for context parallelism and packed rows that needs no Transformer Engine."""

from __future__ import annotations

import functools
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.attention import Documents, attend, plan_segments
from nemo_datastep.attention.function import keeping_only_inputs
from nemo_datastep.attention.segments import FULL
from nemo_datastep.errors import BatchError, LayoutError
from nemo_datastep.megatron import compat, state
from nemo_datastep.megatron.norm import RMSNorm
from nemo_datastep.step.host import host_tensor, remember, to_device
from nemo_datastep.step.layout import Layout
from nemo_datastep.step.sequence import all_gather


def gpt_layer_spec(**options: object) -> ModuleSpec:
    """megatron-core's local GPT layer spec, with `ContextParallelAttention` as its core."""
    spec = get_gpt_layer_local_spec(**options)
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    attention.core_attention = ContextParallelAttention
    if options.get("normalization") == "RMSNorm":
        layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
        if options.get("qk_layernorm") and not options.get("qk_l2_norm") and not options.get("multi_latent_attention"):
            attention.q_layernorm = attention.k_layernorm = RMSNorm
    return spec


class ContextParallelAttention(nn.Module):
    """A `core_attention` that gathers keys and values over CP, and attends inside documents.

    It expects the zigzag layout. Only a given mask makes it build one, of S/CP x S. In that, True hides a key,
    and one with a row for each query replaces the causal mask, as in megatron-core's own local core.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        pg_collection: object = None,
        **_: object,
    ) -> None:
        super().__init__()
        for name, plain in (("softmax_type", "vanilla"), ("attn_logit_softcapping", None)):
            if getattr(config, name, plain) != plain:
                raise ValueError(f"ContextParallelAttention does not support {name}. Use Transformer Engine's core.")
        self._mask_type, self._scale = attn_mask_type, softmax_scale
        self._dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        window = config.window_size
        slides = is_layer_window_attention(window, getattr(config, "window_attn_skip_freq", None), layer_number)
        self._window = tuple(window) if slides else FULL
        compat.mend_packed_rope(_rope_places)
        self._group = getattr(pg_collection, "cp", None) or state.cp_group()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """[S/CP, B, heads, dim] in, or [T/CP, heads, dim] if packed; [S/CP, B, heads * dim] out."""
        if attention_bias is not None:
            raise ValueError("ContextParallelAttention does not support attention_bias.")
        if query.ndim == 3:
            query, key, value = query[:, None], key[:, None], value[:, None]
        elif packed_seq_params is not None:
            raise BatchError(f"Packed rows must reach the model as one row, not {query.shape[1]}: reshape to [1, -1].")
        causal = "causal" in (attn_mask_type or self._mask_type).name
        mask = attention_mask[-1] if isinstance(attention_mask, tuple) else attention_mask  # for queries, for keys
        mask = mask if mask is not None and mask.ndim > 1 else None  # NeMo packs with a placeholder
        cp_size, scope = self._group.size(), live.current_scope()
        if cp_size > 1 and scope and scope.layout and scope.layout.split != "zigzag":
            raise LayoutError("ContextParallelAttention needs DataStep(split='zigzag'), as Megatron's RoPE does.")
        dropout, (length, rows) = self._dropout if self.training else 0.0, query.shape[:2]
        # Each TP rank has other heads, so it needs random numbers of its own.
        with get_cuda_rng_tracker().fork() if dropout else nullcontext():
            if mask is None and length == len(key) and (cp_size > 1 or packed_seq_params or self._window != FULL):
                documents = (
                    _documents(packed_seq_params)
                    if packed_seq_params
                    else Documents.unpadded((length * cp_size,) * rows)
                )
                window = self._window[0], 0 if causal else self._window[1]
                segments = plan_segments(documents, window, cp_size, self._group.rank(), query.device)
                query, key, value = (part.transpose(0, 1).flatten(0, 1) for part in (query, key, value))
                context = attend(query, key, value, segments, self._group, scale=self._scale, dropout=dropout)
                return (
                    context.view(rows, length, -1).transpose(0, 1).contiguous()
                    if rows > 1
                    else context.reshape(length, 1, -1)
                )
            allowed = self._allowed(length, len(key), mask, causal, packed_seq_params, query.device)
            masked = functools.partial(self._attend_by_mask, allowed=allowed, causal=causal, dropout=dropout)
            if cp_size == 1:
                return masked(query, key, value)
            return keeping_only_inputs(masked, query, key, value, draws=dropout > 0)

    def _attend_by_mask(
        self, query: Tensor, key: Tensor, value: Tensor, *, allowed: Tensor | None, causal: bool, dropout: float
    ) -> Tensor:
        if self._group.size() > 1:
            both = all_gather(torch.cat([key, value], -1), 0, self._group)
            key, value = both.split([key.shape[-1], value.shape[-1]], -1)
        context = F.scaled_dot_product_attention(
            query.permute(1, 2, 0, 3),
            key.permute(1, 2, 0, 3),
            value.permute(1, 2, 0, 3),
            attn_mask=allowed,
            dropout_p=dropout,
            is_causal=causal and allowed is None,
            scale=self._scale,
            enable_gqa=query.shape[2] != key.shape[2],
        )
        return context.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _allowed(
        self,
        queries: int,
        keys: int,
        mask: Tensor | None,
        causal: bool,
        packed: PackedSeqParams | None,
        device: torch.device,
    ) -> Tensor | None:
        """Which of the gathered keys each query may see; `None` where SDPA needs no mask."""
        cp_size, cp_rank = self._group.size(), self._group.rank()
        if cp_size == 1 and mask is None and packed is None:
            return None
        bounds = torch.arange(2, device=device) * (keys * cp_size)
        if packed is not None:
            bounds = packed.cu_seqlens_kv if packed.cu_seqlens_kv_padded is None else packed.cu_seqlens_kv_padded
        document, offset = _zigzag_places(bounds.long(), keys, cp_size)
        mine = slice(cp_rank * queries, (cp_rank + 1) * queries)
        allowed = torch.ones(1, len(offset), dtype=torch.bool, device=device)
        if packed is not None:
            real = offset < packed.cu_seqlens_kv.diff()[document]
            # Padding sees itself, so that no query is left with nothing.
            allowed = (document == document[mine, None]) & (real | (offset == offset[mine, None]))
        if mask is not None:
            if mask.ndim != 4 or mask.dtype != torch.bool:
                raise BatchError(
                    f"'attention_mask' is {mask.dtype} {list(mask.shape)}, and megatron-core's attention takes "
                    "bool [B, 1, S or 1, S] in which True hides a key."
                )
            if mask.shape[-1] == len(offset):  # whole, in input order
                allowed = allowed & ~mask[..., bounds[document] + offset]
            else:
                allowed = allowed & ~all_gather(mask.byte(), 3, self._group).bool()
            causal &= mask.shape[-2] == 1
        for sign, reach in zip((-1, 1), self._window, strict=True):
            allowed = allowed & (sign * (offset - offset[mine, None]) <= reach) if reach >= 0 else allowed
        return allowed & (offset <= offset[mine, None]) if causal else allowed


def _lengths(boundaries: Tensor) -> tuple[int, ...]:
    """Those that we sent to the device are known on the host. Others are read once, for all layers."""
    known = host_tensor(boundaries)
    if known is not boundaries:
        remember(boundaries, known)
    return tuple(np.diff(known.numpy()).tolist())


def _documents(packed: PackedSeqParams) -> Documents:
    tokens = _lengths(packed.cu_seqlens_kv)
    slots = tokens if packed.cu_seqlens_kv_padded is None else _lengths(packed.cu_seqlens_kv_padded)
    return Documents(slots, (0,) * len(slots), tokens)


def _rope_places(boundaries: Tensor, frequencies: int, cp_size: int, cp_rank: int) -> Tensor:
    return _places(_lengths(boundaries), frequencies, cp_size, cp_rank, boundaries.device)


@functools.lru_cache(maxsize=64)
def _places(lengths: tuple[int, ...], frequencies: int, cp_size: int, cp_rank: int, device: torch.device) -> Tensor:
    """Each of the rank's tokens' place in its document or, if there is a frequency for each slot, in the row."""
    slots = np.array(lengths)
    places = np.arange(slots.sum()) - (slots.cumsum() - slots).repeat(slots) * (frequencies != slots.sum())
    with torch.inference_mode(False):
        return to_device(places[Layout("zigzag", cp_size, slots, slots).owned(cp_rank)[0]], device)


def _zigzag_places(bounds: Tensor, local_length: int, cp_size: int) -> tuple[Tensor, Tensor]:
    """The document of each gathered token, and its offset in it. Works on the device, with no wait."""
    slot = torch.arange(local_length, device=bounds.device)
    document = torch.searchsorted(bounds // cp_size, slot, right=True) - 1
    offset = slot - bounds[document] // cp_size
    if cp_size == 1:
        return document, offset
    chunk = bounds.diff()[document] // (2 * cp_size)
    rank = torch.arange(cp_size, device=bounds.device)[:, None]
    offsets = torch.where(offset < chunk, rank * chunk, (2 * cp_size - 2 - rank) * chunk) + offset
    return document.repeat(cp_size), offsets.flatten()
