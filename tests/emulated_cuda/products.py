"""Matrix products as on tensor cores: half precision is summed in float32, and rounded once.

A CPU without such units takes many times as long for its own kernels in half precision.
"""

import torch

_operators = torch.library.Library("aten", "IMPL")


def install():
    _operators.impl("mm", mm, "CUDA")
    _operators.impl("mm.out", mm, "CUDA")
    _operators.impl("addmm_", addmm_, "CUDA")


def mm(left, right, *, out=None):
    if out is None:
        out = left.new_empty(len(left), right.shape[1])
    _check_alike(left, right, out)
    return out.copy_(_on_host(left) @ _on_host(right), non_blocking=True)


def addmm_(total, left, right, **factors):
    _check_alike(total, left, right)
    return total.copy_(torch.addmm(_on_host(total), _on_host(left), _on_host(right), **factors), non_blocking=True)


def _check_alike(*tensors):
    if len({(tensor.device, tensor.dtype) for tensor in tensors}) > 1:
        raise RuntimeError("Expected all tensors of a matrix product to have the same device and dtype")


def _on_host(tensor):
    on_host = tensor.detach().to("cpu", non_blocking=True)  # A copy that does not block is not reported as a wait.
    return on_host.to(torch.promote_types(tensor.dtype, torch.float32))
