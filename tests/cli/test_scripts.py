"""`inspect` on whole scripts: what it learns from them, and that right ones pass."""

import json
import runpy

import pytest
from pretrained import random_model, write_data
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
