"""The default loss. A loss is (sum, count) for one microbatch; the mean is taken once, over all of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.step import tree
from nemo_datastep.step.field import IGNORE_INDEX

_HOW = "Return per-token losses [B, S], or (sum, count), such as masked_sum(losses, labels != -100)."


def masked_sum(losses: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of `losses` and the sum of `weights`. A NaN where the weight is 0 does not count."""
    if losses.shape != weights.shape:
        raise BatchError(f"The losses are {list(losses.shape)}, and their weights {list(weights.shape)}. {_HOW}")
    weights = weights.float()
    return (losses.float().masked_fill(weights == 0, 0) * weights).sum(), weights.sum()


def token_loss(output: Any, batch: Any) -> tuple[Tensor, Tensor]:
    """Weigh per-token losses by `loss_mask`, leaving out labels of -100. A (sum, count) passes through."""
    if isinstance(output, tuple) and len(output) == 2 and all(getattr(part, "ndim", 0) == 0 for part in output):
        return output[0], torch.as_tensor(output[1])
    if not isinstance(output, Tensor) or output.ndim == 0:
        found = "a mean, which cannot be combined across ranks" if isinstance(output, Tensor) else repr(type(output))
        raise BatchError(f"The last stage gave {found}. {_HOW}")
    values = tree.leaves(batch)
    weights, labels = _outermost(values, "loss_mask"), _outermost(values, "labels")
    if weights is None and labels is not None and "input_ids" in map(tree.name_of, values) and output.ndim > 1:
        raise BatchError(
            "In a Hugging Face batch the tokens that count depend on whether the model shifts the labels. "
            "Return (sum, count): masked_sum(losses, labels != -100), with the labels that the model used."
        )
    if isinstance(labels, Tensor) and labels.shape == output.shape and not labels.is_floating_point():
        counted = labels.long() != IGNORE_INDEX
        weights = counted if weights is None else weights * counted if weights.shape == counted.shape else weights
    elif weights is None:
        if labels is None and output.ndim > 1:
            raise BatchError(f"The batch has no 'loss_mask' or 'labels' to say which tokens count. {_HOW}")
        if output.ndim > 2:
            raise BatchError(f"The last stage gave {list(output.shape)}, which looks like logits. {_HOW}")
        weights = torch.ones_like(output)
    return masked_sum(output, weights)


def _outermost(values: tree.Leaves, name: str) -> Any:
    first, second, *_ = [*sorted((path for path in values if tree.name_of(path) == name), key=len), None, None]
    if first is not None and second is not None and len(first) == len(second):
        raise BatchError(
            f"Both '{tree.dotted(first)}' and '{tree.dotted(second)}' could weigh the loss. Return (sum, count)."
        )
    return None if first is None else values[first]
