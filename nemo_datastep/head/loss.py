"""Cross entropy straight from the hidden states, for a chunk of positions at a time.

torch's `linear_cross_entropy` does not serve: it comes only with 2.13, and knows neither a vocabulary that TP divides
nor logits that the model scales or caps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_datastep._autocast import as_autocast_would
from nemo_datastep.head.positions import Positions

# More chunks would save little memory, and each rounds the weight's gradient once more.
_MOST_CHUNKS = 16
_FEWEST_LOGITS_IN_A_CHUNK = 2**18


@dataclass(frozen=True, eq=False)
class Head:
    """What turns hidden states into logits, beside the weight.

    finish: what the model does to each logit, such as scaling or soft-capping it.
    group: the TP ranks, among which the weight's rows are divided.
    vocabulary: how many of all those rows are tokens, if the last ones are padding.
    """

    finish: Callable[[Tensor], Tensor] | None = None
    group: dist.ProcessGroup | None = None
    vocabulary: int | None = None


class Losses(NamedTuple):
    """`total` is the weighted sum of `each`, and 0 for positions without weights. Its gradient is the cheaper one."""

    each: Tensor
    total: Tensor


class _Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


class _Gradients(NamedTuple):
    """Each is `None` if it is not wanted."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def head_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Positions, head: Head) -> Losses:
    """`hidden` is [positions, width]. Under TP, its gradient is this rank's part, which the caller must add up."""
    hidden, weight = as_autocast_would(hidden), as_autocast_would(weight)
    bias = None if bias is None else as_autocast_would(bias)
    return Losses(*_ChunkedLoss.apply(hidden, weight, bias, positions, head, torch.is_grad_enabled()))


class _ChunkedLoss(torch.autograd.Function):
    """A sum's gradients are known but for one factor, so they are worked out while each chunk's logits exist.

    Losses of single positions may be weighted in any way, so their logits are computed again in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: Positions, head: Head, trains: bool
    ) -> tuple[Tensor, Tensor]:
        inputs = _Inputs(hidden, weight, bias)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)  # So an output that is not used is known by its `None`.
        ctx.positions, ctx.head, ctx.of_the_sum = positions, head, None
        # In fp16 they would underflow without that factor, which holds the loss scale.
        if trains and positions.weights is not None and hidden.dtype is not torch.float16:
            ctx.of_the_sum = _zero_gradients(inputs, ctx.needs_input_grad)
        factors = None if positions.weights is None else positions.weights[: positions.trained]
        losses = _run_chunks(inputs, positions, head, factors, ctx.of_the_sum)
        return losses, losses.new_zeros(()) if factors is None else (losses[: len(factors)] * factors).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_each: Tensor | None, of_total: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients, ctx.of_the_sum = ctx.of_the_sum, None  # They are changed in place, and so serve only once.
        if gradients is not None and of_each is None and of_total is not None:
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(of_total)
            return *gradients, None, None, None

        del gradients
        inputs, positions = _Inputs(*ctx.saved_tensors), ctx.positions
        factors = torch.zeros_like(positions.labels, dtype=torch.float32) if of_each is None else of_each
        if of_total is not None and positions.weights is not None:
            factors = factors + of_total * positions.weights
        gradients = _zero_gradients(inputs, ctx.needs_input_grad)
        _run_chunks(inputs, positions, ctx.head, factors, gradients)
        return *gradients, None, None, None


def _zero_gradients(inputs: _Inputs, are_wanted: tuple[bool, ...]) -> _Gradients:
    pairs = zip(inputs, are_wanted, strict=False)
    return _Gradients(*(torch.zeros_like(one) if one is not None and is_wanted else None for one, is_wanted in pairs))


def _run_chunks(
    inputs: _Inputs, positions: Positions, head: Head, factors: Tensor | None, gradients: _Gradients | None
) -> Tensor:
    """Returns the losses. If `gradients` are given, it fills them with those of the sum of losses times `factors`.

    Positions past the end of `factors` get no gradient.
    """
    hidden, weight, bias = inputs
    size = max(-(-positions.slots // _MOST_CHUNKS), _FEWEST_LOGITS_IN_A_CHUNK // len(weight), 1)
    losses = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    room = hidden.new_empty(min(size, len(hidden)), len(weight))  # One buffer serves all chunks.
    with_gradient = 0 if gradients is None or factors is None else len(factors)
    bounds = [*range(0, with_gradient, size), *range(with_gradient, len(hidden), size), len(hidden)]
    with torch.autocast(hidden.device.type, enabled=False):
        for start, stop in itertools.pairwise(bounds):
            rows = slice(start, stop)
            logits = torch.mm(hidden[rows], weight.T, out=room[: stop - start])
            if bias is not None:
                logits += bias
            own_factors = factors[rows] if factors is not None and start < with_gradient else None
            losses[rows] = _replace_by_gradient(logits, positions.labels[rows], head, own_factors)
            if gradients is not None and own_factors is not None:
                _add_gradients(gradients, logits, inputs, rows)
    return losses


def _add_gradients(gradients: _Gradients, of_logits: Tensor, inputs: _Inputs, rows: slice) -> None:
    if gradients.hidden is not None:
        torch.mm(of_logits, inputs.weight, out=gradients.hidden[rows])
    if gradients.weight is not None:
        gradients.weight.addmm_(of_logits.T, inputs.hidden[rows])
    if gradients.bias is not None:
        gradients.bias.add_(of_logits.sum(0))


def _replace_by_gradient(logits: Tensor, labels: Tensor, head: Head, factors: Tensor | None) -> Tensor:
    """Returns each row's loss, and overwrites `logits`: if there are `factors`, with their gradient."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if head.finish is None:
        scores = logits.to(dtype)
        losses = _cross_entropy_in_place(scores, labels, head, factors)
        if factors is not None and scores is not logits:
            logits.copy_(scores)
        return losses

    with torch.enable_grad():
        raw = logits.detach().requires_grad_(factors is not None)
        finished = head.finish(raw)
    scores = finished.detach().to(dtype, copy=True)
    losses = _cross_entropy_in_place(scores, labels, head, factors)
    if factors is not None:
        logits.copy_(torch.autograd.grad(finished, raw, scores.to(finished.dtype))[0])
    return losses


def _cross_entropy_in_place(scores: Tensor, labels: Tensor, head: Head, factors: Tensor | None) -> Tensor:
    """As `_replace_by_gradient`, for finished logits in full precision. Under TP they are this rank's columns."""
    columns = scores.shape[1]
    first_token = 0 if head.group is None else head.group.rank() * columns
    if head.vocabulary is not None and head.vocabulary < first_token + columns:
        scores[:, max(head.vocabulary - first_token, 0) :].fill_(-torch.inf)
    is_own = (labels >= first_token) & (labels < first_token + columns)
    own_labels = (labels - first_token).clamp(0, columns - 1)[:, None]

    largest = _over_the_group(scores.amax(1), dist.ReduceOp.MAX, head.group)
    scores -= largest[:, None]
    of_labels = scores.gather(1, own_labels)[:, 0].where(is_own, 0)
    scores.exp_()
    of_labels, totals = _over_the_group(torch.stack([of_labels, scores.sum(1)]), dist.ReduceOp.SUM, head.group)

    if factors is not None:  # The gradient is the softmax, less 1 at the label.
        scores *= (factors / totals)[:, None]
        scores.scatter_add_(1, own_labels, (-factors * is_own).to(scores.dtype)[:, None])
    return totals.log() - of_labels


def _over_the_group(values: Tensor, operation: dist.ReduceOp.RedOpType, group: dist.ProcessGroup | None) -> Tensor:
    if group is not None and group.size() > 1:
        dist.all_reduce(values, operation, group)
    return values
