"""The default loss. A loss is (sum, count) for one microbatch; the mean is taken once, over all of them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.step import tree
from nemo_datastep.step.host import version
from nemo_datastep.step.keys import loss_keys
from nemo_datastep.step.share import Share

_HOW = "Return per-token losses [B, S], or (sum, count), such as masked_sum(losses, labels != -100)."


def masked_sum(losses: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of `losses` and the sum of `weights`. A NaN where the weight is 0 does not count."""
    if losses.shape != weights.shape:
        raise BatchError(f"The losses are {list(losses.shape)}, and their weights {list(weights.shape)}. {_HOW}")
    weights = weights.float()
    return (losses.float().masked_fill(weights == 0, 0) * weights).sum(), weights.sum()


def no_loss(output: object) -> Tensor:
    """A zero that gives everything behind `output` a gradient of zero, whatever its values."""
    tensors = [value for value in tree.leaves(output).values() if isinstance(value, Tensor)]
    zero = torch.zeros((), device=live.current_rank().device, requires_grad=torch.is_grad_enabled())
    return sum((tensor.flatten()[:0].sum().to(zero.device) for tensor in tensors), zero.clone())


@dataclass(frozen=True)
class OfferedSum:
    """`total` is the sum of `losses` under `weights`, which lie on the host. Its gradient is worked out already."""

    losses: Tensor
    version: int
    weights: Tensor
    total: Tensor

    def serves(self, output: Tensor, share: Share) -> bool:
        if output is not self.losses or version(output) != self.version or not share.has_constant_weights:
            return False
        if output._backward_hooks or output.retains_grad:  # No gradient would pass through it. torch lists no hooks.
            return False
        return torch.equal(share.targets_on_the_host()[1], self.weights)


def offer_sum(losses: Tensor, total: Tensor, share: Share) -> None:
    """`token_loss` takes `total`, if the step returns these losses as they are and the batch's weights stay."""
    if (scope := live.current_scope()) is not None:
        scope.offered_sum = OfferedSum(losses, version(losses), share.targets_on_the_host()[1], total)


def token_loss(output: object, batch: object) -> tuple[Tensor, Tensor]:
    """Weigh per-token losses by `loss_mask`, leaving out labels of -100. A (sum, count) passes through."""
    if isinstance(output, tuple) and len(output) == 2 and all(getattr(part, "ndim", 0) == 0 for part in output):
        return output[0], torch.as_tensor(output[1])
    if not isinstance(output, Tensor) or output.ndim == 0:
        found = "a mean, which cannot be combined across ranks" if isinstance(output, Tensor) else repr(type(output))
        raise BatchError(f"The last stage gave {found}. {_HOW}")
    share = Share(batch, loss_keys)
    labels, shifted = share.tensors.labels, share.tensors.labels is None or share.targets.shifted
    if not shifted and not share.targets.declared and output.ndim > 1:
        raise BatchError(
            "In a Hugging Face batch the tokens that count depend on whether the model shifts the labels. "
            "Return (sum, count): masked_sum(losses, labels != -100), with the labels that the model used."
        )
    fits = labels is not None and labels.shape == output.shape
    weights = share.weights((share.labels() if output.ndim > 1 else labels) if fits else None)
    if weights is None:
        if labels is None and output.ndim > 1:
            raise BatchError(f"The batch has no 'loss_mask' or 'labels' to say which tokens count. {_HOW}")
        if output.ndim > 2:
            raise BatchError(f"The last stage gave {list(output.shape)}, which looks like logits. {_HOW}")
        weights = torch.ones_like(output)
    scope = live.current_scope()
    if scope is not None and scope.offered_sum is not None:
        offered, scope.offered_sum = scope.offered_sum, None
        if offered.serves(output, share):
            return offered.total, weights.float().sum()
    return masked_sum(output, weights)
