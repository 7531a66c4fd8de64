"""A `forward_step` for Megatron-LM's and Megatron-Bridge's `pretrain`.

Nothing is broadcast, so every rank needs the data iterator of its DP rank.
"""

import torch

from nemo_datastep import packed_seq_params, presets
from nemo_datastep.megatron import masked_sum, rank_of


def forward_step(data_iterator, model):
    batch = presets.gpt(data_iterator, rank=rank_of(model))
    output = model(
        batch["tokens"],
        batch["position_ids"],
        batch.get("attention_mask"),
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
        packed_seq_params=packed_seq_params(batch, causal=True),
    )

    def loss_func(losses):
        total, count = masked_sum(losses, batch["loss_mask"])
        return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}

    return output, loss_func
