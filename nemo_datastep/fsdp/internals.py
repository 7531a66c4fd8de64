"""The private names of torch's FSDP2 that are relied on, for releases 2.6 to 2.13.

No public call tells a module's precision policy, or which modules are sharded.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule


def policy_dtype(module: Any) -> torch.dtype | None:
    """The `param_dtype` of the `MixedPrecisionPolicy` that the module was sharded with."""
    return module._get_fsdp_state()._mp_policy.param_dtype


def all_sharded_modules() -> list[nn.Module]:
    """Those of this whole process, in the order in which they were sharded."""
    return [module for module in list(_module_state_mapping) if isinstance(module, FSDPModule)]
