"""`inspect` on whole scripts: what it learns from them, and that right ones pass."""

import json
import re
import runpy

import pytest
from pretrained import random_model, write_chat_model, write_data
from processes import ROOT
from typer.testing import CliRunner

from nemo_datastep.cli.main import app

RIGHT = ROOT / "tests/scripts/right.py"
NOTED = {"blocks": ["attention across documents"]}
STRATEGY = """
import lightning as L, torch
from torch.utils.data import DataLoader
from models import Module
from nemo_datastep import DataStep, MegatronStrategy

class Late(Module):
    def configure_model(self):
        super().configure_model()
        assert all(parameter.is_meta for parameter in self.parameters())
        self.data_step = DataStep(labels="unshifted")

rows = [{"tokens": ids, "labels": ids} for ids in torch.arange(80).view(5, 16)]
L.Trainer(strategy=MegatronStrategy(pp=2, tp=2)).fit(Late(), DataLoader(rows))
"""


def inspected(*args):
    result = CliRunner().invoke(app, ["inspect", "--json", *map(str, args)])
    assert result.exit_code < 2, result.output
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize("kind", runpy.run_path(str(RIGHT))["LOADERS"])
def test_a_right_script_passes(kind):
    code, report = inspected(RIGHT, "--", kind)
    assert (code, [finding["kind"] for finding in report["findings"]]) == (0, NOTED.get(kind, []))
    assert "ids outside the vocabulary" in report["checked"]
    assert report["batches"][0]["text"]["runs"]  # with the script's own tokenizer


def test_the_vocabulary_and_the_step_come_from_configure_model(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    (tmp_path / "train.py").write_text(STRATEGY)
    code, report = inspected(tmp_path / "train.py")
    assert (code, [(one["kind"], one["batch"]) for one in report["findings"]]) == (
        1,
        [("ids outside the vocabulary", 4)],
    )


@pytest.mark.parametrize("script", ["finetune.py", "finetune_fsdp.py"])
def test_a_fine_tuning_example_is_inspected_without_its_weights(tmp_path, script):
    random_model().config.save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--data", write_data(tmp_path / "data.jsonl"), "--out", tmp_path / "out"]
    code, report = inspected(ROOT / "examples" / script, "--", *flags, "--cp", 2, "--log-dir", tmp_path / "logs")
    assert (code, report["lengths"]["samples"]) == (0, 5)
    assert "ids outside the vocabulary" in report["checked"]
    assert not any("configure_model" in kind for kind in report["not_checked"])


LOOP = """
import sys, torch, transformers
from torch.utils.data import DataLoader

config = transformers.LlamaConfig(
    vocab_size=int(sys.argv[1]), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
model = transformers.LlamaForCausalLM(config)
rows = torch.arange(96).view(4, 24)
loader = DataLoader([{"input_ids": ids[:12], "labels": LABELS} for ids in rows])
with torch.no_grad():
    for batch in loader:
        model(batch["input_ids"])
for batch in loader:
    model(**batch).loss.backward()
"""


@pytest.mark.parametrize("labels", ["ids[12:]", "ids[:12] * (torch.arange(12) > 5)"], ids=["answers", "0 for -100"])
def test_labels_of_a_causal_model_that_are_other_tokens_are_noted(tmp_path, labels):
    (tmp_path / "train.py").write_text(LOOP.replace("LABELS", labels))
    code, report = inspected(tmp_path / "train.py", "--", 96)
    assert (code, [(one["kind"], one["batch"]) for one in report["findings"]]) == (0, [("label shift", 0)])


def test_a_crash_in_a_first_validation_names_the_id_that_is_outside_the_vocabulary(tmp_path):
    (tmp_path / "train.py").write_text(LOOP.replace("LABELS", "ids[:12]"))
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "train.py"), "--", "48"])
    assert result.exit_code == 2
    assert "48" in result.output.partition("batch 2: ")[2]


def test_a_chats_trained_spans_are_shown_turn_by_turn(tmp_path):
    write_chat_model(tmp_path / "model")
    texts = ["One?", "Yes [red]\x1b[2J", "Two?", "No" + " no" * 60]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": messages}))
    flags = ["--model", tmp_path / "model", "--data", tmp_path / "data.jsonl", "--out", tmp_path / "out"]
    command = [ROOT / "examples/finetune_fsdp.py", "--tokenizer", tmp_path / "model", "--", *flags]
    shown = CliRunner().invoke(app, ["inspect", *map(str, [*command, "--log-dir", tmp_path / "logs"])]).stdout
    first, second = re.findall(r"Document 1, turn \d, .*?\|>]]", " ".join(shown.split()))
    assert first.startswith("Document 1, turn 1, 9 tokens: user: One?<|endoftext|>assistant:[[ Yes [red]")
    assert "Two?<|endoftext|>assistant:[[ No no" in second
    assert second.count(" no") == 46
    assert "\x1b" not in shown
