"""Tie the embedding of multi-token prediction (MTP) on a stage of its own to the first stage's.

megatron-core ties the first stage to the last, unless it is told of others when its groups are made,
which is before there is a model to ask.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.world import World, on_every_rank
from nemo_datastep.megatron import state
from nemo_datastep.megatron.chunks import Chunk, has_standalone_mtp


class TiedEmbedding:
    """The copies of the word embedding on the processes that hold one. Every rank must build this."""

    def __init__(self, chunks: Sequence[Chunk], world: World) -> None:
        self._weights = [chunk.shared_embedding_or_output_weight() for chunk in chunks if _holds_a_copy(chunk)]
        holders: dict[int, list[int]] = {}
        for rank, (pipeline, holds) in enumerate(world.gather((state.first_pipeline_rank(), bool(self._weights)))):
            holders.setdefault(pipeline, []).extend([rank] if holds else [])
        self._group, _ = dist.new_subgroups_by_enumeration(list(holders.values()))
        for weight in self._weights:
            dist.broadcast(weight.data, state.first_pipeline_rank(), self._group)

    @torch.no_grad()
    def sum_gradients(self) -> None:
        for weight in self._weights:
            if hasattr(weight, "main_grad"):
                dist.all_reduce(weight.main_grad, group=self._group)


def _holds_a_copy(chunk: Chunk) -> bool:
    tied_output = chunk.post_process and chunk.share_embeddings_and_output_weights
    return bool(chunk.pre_process or getattr(chunk, "mtp_process", False) or tied_output)


def freeze_all_copies(chunks: Sequence[Chunk], world: World) -> list[torch.Tensor]:
    """Freezing one copy of a tied embedding freezes all, as it does in one process. They would wait for each other.

    Returns this rank's copies, if they are trained and there are others.
    """
    tied = [chunk for chunk in chunks if hasattr(chunk, "shared_embedding_or_output_weight") and _holds_a_copy(chunk)]
    weights = [chunk.shared_embedding_or_output_weight() for chunk in tied]
    weights = [weight for weight in weights if weight is not None]
    has_later_copy = any(not chunk.pre_process for chunk in tied)
    is_frozen, is_tied = world.largest(not all(weight.requires_grad for weight in weights), has_later_copy)
    for weight in weights if is_frozen else ():
        weight.requires_grad_(False)
    return weights if is_tied and not is_frozen else []


def tie(chunks: Sequence[Chunk], world: World) -> TiedEmbedding | None:
    config = chunks[0].config
    learned = getattr(chunks[0], "position_embedding_type", None) == "learned_absolute"
    if getattr(config, "mtp_num_layers", None) and config.pipeline_model_parallel_size > 1 and learned:
        message = (
            "Under pipeline parallelism, multi-token prediction gets a table of learned positions that nothing "
            "ties to the first stage's. Use position_embedding_type='rope', or pp=1."
        )
        raise on_every_rank(LayoutError(message))
    return TiedEmbedding(chunks, world) if has_standalone_mtp(config) else None
