"""A batch for each preset, with the keys that NeMo's and megatron-core's datasets yield."""

import torch
from batches import gpt_batch, ids


def keep(length):
    return (torch.arange(length) < length - 1).long().repeat(2, 1)


_targets = {"labels": ids(8, 2, 100), "loss_mask": torch.ones(2, 8)}
BATCHES = {
    "gpt": gpt_batch(8, 2) | {"attention_mask": torch.ones(2, 1, 8, 8, dtype=torch.bool).triu(1)},
    "bert": {
        "text": ids(8, 2),
        "types": ids(8, 2) % 8 // 4,
        "is_random": torch.tensor([0, 1]),
        "padding_mask": keep(8),
        "truncated": torch.tensor([0, 0]),
        **_targets,
    },
    "t5": {"text_enc": ids(12, 2), "text_dec": ids(8, 2), "enc_mask": keep(12), "dec_mask": keep(8), **_targets},
    "vlm": gpt_batch(7, 2) | {"media": torch.ones(2, 3, 7, 7), "num_media_tiles": torch.tensor([1, 1])},
    "embedding": {"input_ids": ids(8, 2), "attention_mask": keep(8), "position_ids": ids(8, 2), "labels": ids(8, 2)},
    "diffusion": {
        "video": ids(32, 2).view(2, 8, 4).float(),
        "pos_ids": ids(24, 2).view(2, 8, 3),
        "loss_mask": torch.ones(2, 8),
        "t5_text_embeddings": ids(16, 2).view(2, 8, 2).float(),
        "seq_len_q": torch.tensor([8, 8]),
        "seq_len_kv": torch.tensor([8, 8]),
    },
}
