"""What the fine-tuning examples share: stopping, and resuming only their own run."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
from pretrained import SAMPLES, random_model, write_data
from processes import ROOT, on_ranks, preload
from runs import as_main, logged

preload("transformers.models.llama.modeling_llama", "nemo_datastep.lightning.fsdp")

SCRIPTS = ("finetune.py", "finetune_fsdp.py")


def terminate_after_two_steps(module, *_):
    if module.global_step == 2 and module.global_rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def runs(root):
    def run(script, *more):
        flags = ["--model", root / "model", "--data", root / "data.jsonl", "--out", script, "--dp", 2, "--lr", 1e-2]
        return as_main(ROOT / "examples" / script, *flags, "--log-dir", root / script, "--steps", 3, *more)

    found = {}
    for script, other in (SCRIPTS, SCRIPTS[::-1]):
        with patch.object(L.LightningModule, "on_train_batch_start", terminate_after_two_steps):
            found[script] = {"stopped": (run(script), Path(script).exists())}
        found[script] |= {
            "other data": run(script, "--resume", "--data", root / "other.jsonl"),
            "other script": run(other, "--resume", "--log-dir", root / script),
            "other loss": run("dpo.py", "--resume", "--log-dir", root / script),
            "fewer steps": run(script, "--resume", "--steps", 1),
            "resumed": (run(script, "--resume"), Path(script).exists()),
        }
    return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    random_model(num_hidden_layers=1).save_pretrained(root / "model")
    write_data(root / "data.jsonl")
    write_data(root / "other.jsonl", [{key: values.flip(0) for key, values in one.items()} for one in SAMPLES])
    return root


@pytest.fixture(scope="module")
def outcomes(root):
    return [own[script] for own in on_ranks(2, runs, root) for script in SCRIPTS]


def test_sigterm_ends_with_an_error_and_writes_no_model(outcomes):
    assert [own["stopped"] for own in outcomes] == [(143, False)] * 4


def test_a_terminated_run_goes_on_after_its_last_step(root, outcomes):
    assert [own["resumed"] for own in outcomes] == [(None, True)] * 4
    assert [list(logged(max((root / script).iterdir()))) for script in SCRIPTS] == [[2], [2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("other data", "holds other samples"),
        ("other script", "was trained with"),
        ("other loss", "was trained with"),
        ("fewer steps", "2 steps already"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(outcomes, change, message):
    assert all(message in own[change] for own in outcomes)
