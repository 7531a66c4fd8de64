"""Training scripts with nothing wrong in their data, on transformers' real collators."""

import sys

import torch
import transformers as T
from torch.utils.data import DataLoader

from nemo_datastep import PackedLoader
from nemo_datastep.transformers import tokenize_chat

TOKENIZER = T.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<pad>", mask_token="<mask>")
TOKENIZER.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
TEXTS = [line for line in torch.optim.AdamW.__doc__.splitlines() if len(line.split()) > 3][:48]
IDS = [[*TOKENIZER(text.strip()).input_ids, TOKENIZER.eos_token_id] for text in TEXTS]


def rows(**columns):
    return [{"input_ids": ids} | {key: make(ids) for key, make in columns.items()} for ids in IDS]


def chats():
    pairs = zip(TEXTS[::2], TEXTS[1::2], strict=False)
    turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
    return [tokenize_chat(TOKENIZER, messages) for messages in turns]


def collated(samples, collator, **options):
    return DataLoader(samples, 4, collate_fn=collator(TOKENIZER, **options))


def left_padded():
    TOKENIZER.padding_side = "left"
    return collated(rows(), T.DataCollatorForLanguageModeling, mlm=False)


def blocks():
    stream = torch.tensor([token for ids in IDS for token in ids]).unfold(0, 33, 32)
    return DataLoader([{"tokens": row[:-1], "labels": row[1:], "loss_mask": torch.ones(32)} for row in stream], 2)


def translation():
    samples = [{"input_ids": a[:24], "labels": b[:24]} for a, b in zip(IDS, reversed(IDS), strict=True)]
    return collated(samples, T.DataCollatorForSeq2Seq, padding="max_length", max_length=24)


LOADERS = {
    "causal": lambda: collated(rows(), T.DataCollatorForLanguageModeling, mlm=False),
    "left padded": left_padded,
    "flattened": lambda: DataLoader(rows(), 4, collate_fn=T.DataCollatorWithFlattening()),
    "chats": lambda: collated(chats(), T.DataCollatorForSeq2Seq),
    "packed chats": lambda: PackedLoader(chats(), max_tokens=256, samples_per_step=8),
    "blocks": blocks,
    "masked": lambda: collated(rows(), T.DataCollatorForLanguageModeling),
    "classes": lambda: collated(rows(label=lambda ids: len(ids) % 2), T.DataCollatorWithPadding),
    "tags": lambda: collated(rows(labels=lambda ids: [n % 3 for n in ids]), T.DataCollatorForTokenClassification),
    "translation": translation,
}

if __name__ == "__main__":
    model = torch.nn.Embedding(len(TOKENIZER), 1)
    for batch in LOADERS[sys.argv[1]]():
        model(batch["tokens" if "tokens" in batch else "input_ids"]).sum().backward()
