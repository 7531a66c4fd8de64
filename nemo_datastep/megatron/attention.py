"""An attention core for context parallelism and packed rows that needs no Transformer Engine."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.errors import BatchError, LayoutError
from nemo_datastep.megatron import state
from nemo_datastep.step.sequence import all_gather


def gpt_layer_spec(**options: Any) -> Any:
    """megatron-core's local GPT layer spec, with `ContextParallelAttention` as its core."""
    spec = get_gpt_layer_local_spec(**options)
    spec.submodules.self_attention.submodules.core_attention = ContextParallelAttention
    return spec


class ContextParallelAttention(nn.Module):
    """A `core_attention` that gathers keys and values over CP, and masks by position and document.

    It expects the zigzag layout. Under CP or packing it builds a mask of S/CP x S, so for long
    sequences Transformer Engine's core is the better one. In a given mask True hides a key. One with a
    row for each query replaces the causal mask, as in megatron-core's own local core.
    """

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        pg_collection: Any = None,
        **_: Any,
    ) -> None:
        super().__init__()
        for name, plain in (("window_size", None), ("softmax_type", "vanilla"), ("attn_logit_softcapping", None)):
            if getattr(config, name, plain) != plain:
                raise ValueError(f"ContextParallelAttention does not support {name}. Use Transformer Engine's core.")
        self._mask_type, self._scale = attn_mask_type, softmax_scale
        self._dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self._group = getattr(pg_collection, "cp", None) or state.cp_group()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """[S/CP, B, heads, dim] in, or [T/CP, heads, dim] if packed; [S/CP, B, heads * dim] out."""
        if attention_bias is not None:
            raise ValueError("ContextParallelAttention does not support attention_bias.")
        if query.ndim == 3:
            query, key, value = query[:, None], key[:, None], value[:, None]
        elif packed_seq_params is not None:
            raise BatchError(f"Packed rows must reach the model as one row, not {query.shape[1]}: reshape to [1, -1].")
        causal = "causal" in (attn_mask_type or self._mask_type).name
        allowed = self._allowed(len(query), len(key), attention_mask, causal, packed_seq_params, query.device)
        if self._group.size() > 1:
            both = all_gather(torch.cat([key, value], -1), 0, self._group)
            key, value = both.split([key.shape[-1], value.shape[-1]], -1)
        dropout = self._dropout if self.training else 0.0
        # Each TP rank has other heads, so it needs random numbers of its own.
        with get_cuda_rng_tracker().fork() if dropout else nullcontext():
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
        self, queries: int, keys: int, mask: Any, causal: bool, packed: Any, device: torch.device
    ) -> Tensor | None:
        """Which of the gathered keys each query may see; `None` where SDPA needs no mask."""
        cp_size, cp_rank = self._group.size(), self._group.rank()
        mask = mask[-1] if isinstance(mask, tuple) else mask  # (queries, keys) for cross attention
        mask = mask if mask is not None and mask.ndim > 1 else None  # NeMo packs with a placeholder
        if cp_size == 1 and mask is None and packed is None:
            return None
        scope = live.current_scope()
        if cp_size > 1 and scope and scope.layout and scope.layout.split != "zigzag":
            raise LayoutError("ContextParallelAttention needs DataStep(split='zigzag'), as Megatron's RoPE does.")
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
        return allowed & (offset <= offset[mine, None]) if causal else allowed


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
