"""Have a `GPTModel` give its loss through our head, which never holds a row's logits."""

from __future__ import annotations

import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from nemo_datastep.head import Head, Losses, Positions, head_loss
from nemo_datastep.head.watchers import is_watched, output_is_watched
from nemo_datastep.megatron import compat
from nemo_datastep.megatron.chunks import Chunk

# A call with this argument returns the positions' `Losses`. As an argument, a filler repeats it with the rest.
POSITIONS = "loss_positions"
_HOOKS = "_hooks_for_the_head"


def add_hooks(chunk: Chunk) -> None:
    if isinstance(chunk, GPTModel) and chunk.post_process and not hasattr(chunk, _HOOKS):
        hooks = _Hooks()
        setattr(chunk, _HOOKS, hooks)
        chunk.register_forward_pre_hook(hooks.before, with_kwargs=True)
        chunk.register_forward_hook(hooks.after, prepend=True, always_call=True)


def has_a_plain_head(chunk: Chunk) -> bool:
    """Whether all that follows its last layer is megatron-core's own projection and cross entropy."""
    if not isinstance(chunk, GPTModel) or not chunk.post_process:
        return False
    config, layer = chunk.config, chunk.output_layer
    if config.mtp_num_layers or config.defer_embedding_wgrad_compute or not chunk.parallel_output:
        return False
    is_stock = all(_is_as_in(GPTModel, chunk, method) for method in compat.METHODS_AROUND_THE_HEAD)
    is_linear = _is_as_in(tensor_parallel.ColumnParallelLinear, layer, "forward")
    return is_stock and is_linear and not is_watched(layer) and not output_is_watched(chunk)


def _is_as_in(kind: type, module: nn.Module, method: str) -> bool:
    return method not in vars(module) and getattr(type(module), method) is getattr(kind, method)


class _Hooks:
    """For the time of one call, the chunk takes itself for an earlier stage, and so returns its hidden states."""

    def __init__(self) -> None:
        self._positions: Positions | None = None

    def before(self, chunk: Chunk, args: tuple[object, ...], kwargs: dict[str, Any]) -> tuple[object, object]:
        kwargs = dict(kwargs)
        self._positions = kwargs.pop(POSITIONS, None)
        if self._positions is not None:
            chunk.post_process = False
        return args, kwargs

    def after(self, chunk: Chunk, _: object, hidden: Tensor | None) -> Losses | None:
        positions, self._positions = self._positions, None
        if positions is None:
            return None
        chunk.post_process = True
        return None if hidden is None else _loss(chunk, hidden, positions)  # It is `None` after an error.


def _loss(chunk: Chunk, hidden: Tensor, positions: Positions) -> Losses:
    layer = chunk.output_layer
    # Either way, the backward pass adds up the TP ranks' parts of the gradient.
    if layer.sequence_parallel:
        whole = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=layer.tp_group)
        selected = positions.select(whole.transpose(0, 1))
    else:
        selected = positions.select(hidden.transpose(0, 1))
        selected = tensor_parallel.copy_to_tensor_model_parallel_region(selected, group=layer.tp_group)
    is_tied = chunk.share_embeddings_and_output_weights
    weight = chunk.shared_embedding_or_output_weight() if is_tied else layer.weight
    head = Head(compat.logit_scaling(chunk), layer.tp_group, chunk.vocab_size)
    return head_loss(selected, weight, layer.bias, positions, head)


def hide_padding(chunk: Chunk, padded: int, tp_rank: int) -> None:
    """Keep the rows that were added to the vocabulary out of the logits that megatron-core's own head gives."""
    chunk.output_layer.register_forward_hook(functools.partial(_hide_padding, chunk.vocab_size, padded, tp_rank))


def _hide_padding(
    real: int, padded: int, tp_rank: int, _: nn.Module, __: object, output: tuple[Tensor, None]
) -> tuple[Tensor, None]:
    logits, width = output[0], output[0].shape[-1]
    if width == padded:  # gathered from all TP ranks
        return logits[..., :real], output[1]
    ids = torch.arange(tp_rank * width, (tp_rank + 1) * width, device=logits.device)
    has_padding = (tp_rank + 1) * width > real
    return logits.masked_fill(ids >= real, torch.finfo(logits.dtype).min) if has_padding else logits, None
