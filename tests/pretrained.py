"""Small random transformers models in folders, data for them, and transformers' own training as the reference."""

import json

import dialects
import torch
import transformers

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 67, "max_position_embeddings": 128}
DOCUMENTS = dialects.documents(1, count=5, longest=20)
SAMPLES = [{"input_ids": ids, "labels": ids.masked_fill(weights == 0, -100)} for ids, weights in DOCUMENTS]


def random_model(family="Llama", **settings):
    """Norms and biases are drawn too, so that one in the wrong place shows."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**SMALL | settings))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    return model


def write_chat_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    random_model(vocab_size=len(tokenizer)).save_pretrained(folder)


def write_data(path, samples=SAMPLES):
    path.write_text("".join(json.dumps({k: v.tolist() for k, v in sample.items()}) + "\n" for sample in samples))
    return path


def mean_loss(model, samples=SAMPLES):
    """Each sample alone."""
    count = sum(int((sample["labels"][1:] != -100).sum()) for sample in samples)
    return sum(model(**{k: v[None] for k, v in one.items()}, num_items_in_batch=count).loss for one in samples)


def reference_losses(model, steps, lr):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=lr), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := mean_loss(model)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def loaded(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model
