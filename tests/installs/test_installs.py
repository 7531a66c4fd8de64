"""Each form of the package installs in a new environment outside the checkout, and works there."""

import json
import shutil
import subprocess
import sys

import pytest
from pretrained import loaded, write_chat_model
from processes import ROOT
from runs import logged

CONSTRAINTS = ROOT / "requirements/main.lock"


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return {
        "wheel": next(folder.glob("*.whl")).as_uri(),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://localhost{ROOT}",
    }


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_installs_trains_and_inspects(form, built, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs, script = tmp_path / "env/bin", shutil.copy(ROOT / "examples/train_gpt.py", tmp_path)
    run(programs / "pip", "install", "-c", CONSTRAINTS, built[form], cwd=tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/nemo_datastep/py.typed"))
    run(programs / "python", script, "--cp", 2, "--steps", 2, cwd=tmp_path)
    assert len((tmp_path / "logs/version_0/metrics.csv").read_text().splitlines()) == 3
    report = json.loads(run(programs / "nemo-datastep", "inspect", script, "--json", "--cp", 2, cwd=tmp_path))
    assert [rank["valid"] for rank in report["batches"][0]["tokens"]["ranks"]] == [128, 128]
    if form != "sdist":
        run(
            programs / "pip", "install", "-c", CONSTRAINTS, f"nemo-datastep[transformers] @ {built[form]}", cwd=tmp_path
        )
        fine_tune(programs / "python", tmp_path)
    shutil.rmtree(tmp_path / "env")


def fine_tune(python, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    write_chat_model(folder / "model")
    for script in ("finetune", "finetune_fsdp"):
        flags = ["--model", "model", "--data", "examples/chats.jsonl", "--out", script, "--steps", 3, "--cp", 2]
        run(python, f"examples/{script}.py", *flags, "--log-dir", f"{script}-logs", "--lr", 1e-3, cwd=folder)
        loaded(folder / script)
    assert logged(folder / "finetune-logs") == pytest.approx(logged(folder / "finetune_fsdp-logs"), abs=1e-4)
