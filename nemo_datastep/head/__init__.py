"""A language model's head and loss, without a row's logits. It needs neither megatron-core nor transformers."""

from nemo_datastep.head.loss import Head, Losses, head_loss
from nemo_datastep.head.positions import Positions, positions_of

__all__ = ["Head", "Losses", "Positions", "head_loss", "positions_of"]
