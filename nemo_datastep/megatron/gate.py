"""SwiGLU for megatron-core's MLP, which by itself keeps twice as much for the backward pass unless it is compiled."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def swiglu(both: Tensor) -> Tensor:
    """`both` holds the gate, and then the values, along its last axis."""
    return _KeepingOnlyItsInput.apply(both)


class _KeepingOnlyItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, values = both.chunk(2, -1)
        return F.silu(gate).mul_(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        gate, values = both.chunk(2, -1)
        of_both = torch.empty_like(both)
        of_gate, of_values = of_both.chunk(2, -1)
        torch.ops.aten.silu.out(gate, out=of_values).mul_(of_output)
        torch.mul(of_output, values, out=of_gate)
        torch.ops.aten.silu_backward.grad_input(of_gate, gate, grad_input=of_gate)
        return of_both
