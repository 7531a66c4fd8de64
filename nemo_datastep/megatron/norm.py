"""An RMSNorm for megatron-core's layers. Apex has none there, and torch's is refused under sequence parallelism."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig
from torch import nn


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        if config.layernorm_zero_centered_gamma:
            raise ValueError("layernorm_zero_centered_gamma needs Transformer Engine's layers.")
        super().__init__(hidden_size, eps)
        # Each TP rank then sees other tokens, and this mark has megatron-core add up their gradients.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
