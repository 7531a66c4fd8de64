"""The forward step for a causal language model of transformers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.attention import Documents
from nemo_datastep.errors import BatchError, LayoutError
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
    packing = Packing(documents, live.cp_group() if live.current_rank().topology.cp > 1 else None)
    inputs = {"position_ids": share.positions(), "use_cache": False, "packing": packing}
    weights, targets = share.weights(labels), labels
    if weights is not None and labels is not None and len(tokens) == 1 and _can_keep_some_logits(type(model).forward):
        # Most of a chat is prompt, and the vocabulary makes logits the largest tensor.
        inputs["logits_to_keep"] = kept = weights[0].nonzero()[:, 0]
        weights, targets = weights[:, kept], labels[:, kept]
    logits = model(tokens, **inputs).logits
    if packing.calls < getattr(model.config, "num_hidden_layers", 1):
        raise LayoutError(
            f"Only {packing.calls} of {type(model).__name__}'s layers use attention that can be replaced."
        )
    if targets is None or weights is None:
        return logits
    targets = targets.long().masked_fill(weights == 0, 0)
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return masked_sum(losses.view_as(targets), weights)


@functools.cache
def _can_keep_some_logits(forward: Callable[..., object]) -> bool:
    return "logits_to_keep" in inspect.signature(forward).parameters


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
