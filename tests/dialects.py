"""The same documents, written in every way that a batch can hold them."""

import itertools
import random

import torch

VOCAB = 64


def documents(seed, count=None, longest=9):
    """(ids, weights) pairs. Each id is a target of the one before it, and `weights[i]` weighs `ids[i]`."""
    draw = random.Random(seed)
    made = []
    for _ in range(count or draw.randint(2, 5)):
        length = draw.randint(2, longest)
        prompt = draw.randrange(length - 1)
        ids = torch.tensor([draw.randrange(1, VOCAB) for _ in range(length)])
        made.append((ids, (torch.arange(length) > prompt).float()))
    return made


def alone(docs):
    """The reference: one microbatch for each document, shifted here, with nothing to pad or keep apart."""
    return [
        {"tokens": ids[None, :-1], "labels": ids[None, 1:], "loss_mask": weights[None, 1:]} for ids, weights in docs
    ]


def _columns(doc, names):
    ids, weights = doc
    following, weights_following = ids.roll(-1), torch.cat([weights[1:], torch.zeros(1)])
    columns = {
        "hugging face": {"input_ids": ids, "labels": ids.masked_fill(weights == 0, -100)},
        "unshifted": {"input_ids": ids, "labels": ids, "loss_mask": weights},
        "unshifted tokens": {"tokens": ids, "labels": ids, "loss_mask": weights},
        "shifted": {"input_ids": ids, "labels": following.masked_fill(weights_following == 0, -100)},
        "weighted": {"input_ids": ids, "labels": following, "loss_mask": weights_following},
        "megatron": {"tokens": ids, "labels": following, "loss_mask": weights_following},
    }
    return columns[names] | {"position_ids": torch.arange(len(ids)), "attention_mask": torch.ones_like(ids)}


NAMES = {  # and what the step is told
    "hugging face": "auto",
    "unshifted": "unshifted",
    "unshifted tokens": "unshifted",
    "shifted": "shifted",
    "weighted": "auto",
    "megatron": "auto",
}


def _padded(rows, side):
    width = max(len(row["labels"]) for row in rows)

    def pad(key, values):
        missing = width - len(values)
        fill = {"labels": -100, "position_ids": 1}.get(key, 0)
        return torch.nn.functional.pad(values, (missing, 0) if side == "left" else (0, missing), value=fill)

    return {key: torch.stack([pad(key, row[key]) for row in rows]) for key in rows[0]}


def _joined(samples):
    numbered = [sample | {"attention_mask": sample["attention_mask"] * n} for n, sample in enumerate(samples, 1)]
    return {key: torch.cat([sample[key] for sample in numbered]) for key in samples[0]}


def _without(batch, *keys):
    return {key: value for key, value in batch.items() if key not in keys}


def _two_rows(samples, side):
    return _padded([_joined(samples[:1]), _joined(samples[1:])], side)


def _plain_mask(batch):
    return batch | {"attention_mask": batch["attention_mask"].clamp(max=1)}


def _flat(samples):
    return _without(_padded([_joined(samples)], "right"), "attention_mask")


def _bounds(samples):
    return torch.tensor([0, *itertools.accumulate(len(sample["labels"]) for sample in samples)], dtype=torch.int32)


def _numbers(samples):
    return {"seq_idx": _joined(samples)["attention_mask"][None].int() - 1}


def _jagged(samples, layout=torch.jagged):
    keys = _without(samples[0], "attention_mask", "position_ids")
    return {key: torch.nested.nested_tensor([sample[key] for sample in samples], layout=layout) for key in keys}


LAYOUTS = {
    "right": lambda samples: _padded(samples, "right"),
    "left": lambda samples: _padded(samples, "left"),
    "left, no positions": lambda samples: _without(_padded(samples, "left"), "position_ids"),
    "positions": _flat,
    "positions, right": lambda samples: _plain_mask(_two_rows(samples, "right")),
    "positions, left": lambda samples: _plain_mask(_two_rows(samples, "left")),
    "numbered mask": lambda samples: _without(_two_rows(samples, "right"), "position_ids"),
    "numbered mask, left": lambda samples: _two_rows(samples, "left"),
    "cu_seqlens": lambda samples: _flat(samples) | {"cu_seqlens": _bounds(samples)[None]},
    "cu_seq_lens_q": lambda samples: _without(_flat(samples), "position_ids") | {"cu_seq_lens_q": _bounds(samples)},
    "seq_idx": lambda samples: _without(_flat(samples), "position_ids") | _numbers(samples),
    "jagged": _jagged,
    "strided nested": lambda samples: _jagged(samples, torch.strided),
}

# Under Megatron's names, positions that restart mark nothing.
DIALECTS = [
    (names, layout)
    for names, layout in itertools.product(NAMES, LAYOUTS)
    if not (names in ("megatron", "unshifted tokens") and layout.startswith("positions"))
]


def written(docs, names, layout):
    return LAYOUTS[layout]([_columns(doc, names) for doc in docs])
