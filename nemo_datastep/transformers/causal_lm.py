"""The forward step for a causal language model of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.attention import Documents
from nemo_datastep.errors import BatchError, LayoutError
from nemo_datastep.head import Positions, positions_of
from nemo_datastep.running.loss import masked_sum
from nemo_datastep.step.share import Part, Share, refuse
from nemo_datastep.transformers.attention import NAME, Packing

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def causal_lm_step(model: PreTrainedModel, batch: Mapping[str, object]) -> Tensor | tuple[Tensor, Tensor]:
    """The loss's (sum, count) on this rank's share, dense or packed; or logits, if `labels` is absent or `None`."""
    share = Share(batch)
    tokens, part = share.tensors.tokens, share.part
    if tokens is None or not share.keys.has_ids or share.keys.media:
        raise BatchError(f"causal_lm_step needs a batch of text with 'input_ids' or 'tokens', not {list(batch)}.")
    if model.config._attn_implementation != NAME:
        raise LayoutError("causal_lm_step needs a model with our attention. Call use_packed_attention(model) first.")
    labels = share.labels() if share.tensors.labels is not None else None
    documents, problem = _documents(part, tokens)
    if problem := part.fault or problem or (None if labels is None else share.targets.objection):
        refuse(problem)
    weights = share.weights(labels)
    if labels is not None and weights is not None and weights.shape != labels.shape:
        raise BatchError(f"'labels' are {list(labels.shape)}, and their weights {list(weights.shape)}.")
    positions = None
    if labels is not None:
        # Most of a chat is prompt, and the vocabulary makes logits the largest tensor.
        vocabulary = model.config.get_text_config().vocab_size
        positions = positions_of(share, vocabulary, only_trained=True, summed=share.has_constant_weights)
    packing = Packing(documents, live.cp_group() if live.current_rank().topology.cp > 1 else None, positions)
    output = model(tokens, position_ids=share.positions(), use_cache=False, packing=packing)
    if packing.calls < getattr(model.config, "num_hidden_layers", 1):
        raise LayoutError(
            f"Only {packing.calls} of {type(model).__name__}'s layers use attention that can be replaced."
        )
    if positions is None or weights is None:
        return output.logits
    if output.logits is not None:  # The model's head is no plain one.
        return masked_sum(positions.spread(_losses(output.logits, positions)), weights)
    if positions.weights is None:
        return masked_sum(positions.spread(output.loss), weights)
    return output.loss, weights.float().sum()


def _losses(logits: Tensor, positions: Positions) -> Tensor:
    """The logits are those of the positions or, if the model's head was not found, of all slots."""
    selected = positions.select(logits) if logits.shape[:2] == positions.shape else logits[0]
    return F.cross_entropy(selected.float(), positions.labels, reduction="none")


def _documents(part: Part, tokens: Tensor) -> tuple[Documents, str | None]:
    """And why attention by documents would not be what the batch asks for, if so."""
    rows, cp_size = part.rows, live.current_rank().topology.cp
    if part.documents is not None and not part.fault:
        slots = part.documents.lengths
    else:
        slots = np.full(len(tokens), tokens.shape[1] * cp_size)
    documents = Documents.unpadded(tuple(slots.tolist()))
    if cp_size > 1 and (part.layout is None or part.layout.split != "zigzag"):
        return documents, "Under CP, causal_lm_step needs the zigzag cut of default_data_step."
    if rows.matrix is not None or rows.additive:
        return documents, "causal_lm_step takes no 'attention_mask' but a [B, S] one, with 0 for padding."
    if rows.keep is None or not rows.pads_before_a_token():
        return documents, None
    starts = rows.keep.argmax(axis=1)
    if rows.packed or (np.diff(rows.keep.astype(np.int8), prepend=0) > 0).sum(axis=1).max() > 1:
        return documents, "'attention_mask' hides tokens inside a document. Padding may be only at its ends."
    return documents._replace(starts=tuple(starts.tolist())), None
