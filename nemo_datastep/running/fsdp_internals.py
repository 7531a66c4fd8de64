"""The private names of torch's FSDP2 that are relied on, for releases 2.6 to 2.13.

No public call tells a module's precision policy, or which modules are sharded.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy


def policy_of(module: Any) -> MixedPrecisionPolicy:
    """The one that the module was sharded with."""
    return module._get_fsdp_state()._mp_policy


def all_sharded_modules() -> list[nn.Module]:
    """Those of this whole process, in the order in which they were sharded."""
    return [module for module in list(_module_state_mapping) if isinstance(module, FSDPModule)]
