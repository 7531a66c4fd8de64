"""Which dtype a sharded model computes in, and the precisions in which it would not learn."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from nemo_datastep.running import fsdp_internals

USE_BF16 = (
    "To compute in bf16, pass fully_shard(..., mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)) or "
    "Trainer(precision='bf16-mixed')."
)


def compute_dtypes(model: nn.Module, autocast: torch.dtype | None) -> dict[str, torch.dtype]:
    """For each parameter: the dtype of the policy that it was sharded with, else autocast's, else its own."""
    dtypes = {}
    # The walk goes from the outside in, so the innermost sharded module that holds a parameter has the last word.
    for prefix, module in model.named_modules():
        is_sharded = isinstance(module, FSDPModule)
        if module is model or is_sharded:
            policy = fsdp_internals.policy_of(module).param_dtype if is_sharded else None
            for name, parameter in module.named_parameters(prefix):
                dtypes[name] = _compute_dtype(parameter.dtype, policy, autocast)
    return dtypes


def check_trainable(model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.dtype.itemsize < torch.float32.itemsize:
            raise ValueError(
                f"'{name}' is trained as {parameter.dtype}, which rounds most small updates away. Give it float32 "
                f"master weights: from_pretrained(..., dtype=torch.float32), or model.float(). {USE_BF16}"
            )
        if dtypes[name] is torch.float16:
            raise ValueError(f"Training in fp16 is not supported, since it needs loss scaling. {USE_BF16}")


def _compute_dtype(own: torch.dtype, policy: torch.dtype | None, autocast: torch.dtype | None) -> torch.dtype:
    if not own.is_floating_point:
        return own
    if policy is not None:
        return policy
    return autocast if autocast is not None and own is torch.float32 else own
