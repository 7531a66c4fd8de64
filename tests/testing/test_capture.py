"""`capture` against real runs of the same scripts."""

import os
import random
import runpy
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from processes import ROOT, on_ranks

from nemo_datastep.errors import CaptureError
from nemo_datastep.testing import capture

SCRIPT = ROOT / "tests/scripts/trainings.py"
LOOP = """
import torch
from torch.utils.data import DataLoader

def train(model, loader):
    for batch in loader:
        model(batch[0].float() if isinstance(batch, (list, tuple)) else batch.float()).sum().backward()
        open("trained", "w")
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(body, name="script.py"):
    Path(name).write_text(LOOP + textwrap.dedent(body))
    return name


def real_run(*args):
    rank = os.environ["RANK"]
    if os.environ["WORLD_SIZE"] == "1":
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    sys.argv[1:] = args
    runpy.run_path(str(SCRIPT), run_name="__main__")
    return Path(f"seen-{rank}.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("args", "world", "rank"),
    [
        (["plain"], 1, 0),
        (["accelerate"], 1, 0),
        (["transformers"], 1, 0),
        (["lightning"], 1, 0),
        (["lightning", "2"], 2, 1),
        (["megatron"], 4, 1),
    ],
    ids=str,
)
def test_captured_batches_are_those_of_a_real_run(args, world, rank):
    real = on_ranks(world, real_run, *args)[rank]
    data = capture(SCRIPT, args, batches=3, dp_rank=rank)
    assert [str(batch["input_ids"].flatten().tolist()) for batch in data] == real[:3]
    assert not list(Path().glob("seen-*"))


def test_a_module_with_workers_leaves_nothing_behind():
    body = """
        import os, subprocess, sys
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"], start_new_session=True)
        open("pids", "w").write(f"{os.getpid()} {sleeper.pid}")
        os.environ["CHANGED"] = "1"
        train(torch.nn.Linear(1, 1), DataLoader(range(int(sys.argv[1])), num_workers=2))
    """
    script(body, "training.py")
    before = dict(os.environ), sys.argv[:], sys.path[:], random.getstate(), torch.get_rng_state().tolist()
    with pytest.warns(UserWarning, match="Asked for 5 batches, and training gave only 2"):
        assert [batch.item() for batch in capture("training", [2], batches=5)] == [0, 1]
    assert (dict(os.environ), sys.argv, sys.path, random.getstate(), torch.get_rng_state().tolist()) == before
    for pid in map(int, Path("pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert not Path("trained").exists()


def test_mocked_callables_load_no_weights():
    body = """
        import transformers
        def load_teacher():
            raise MemoryError
        teacher, scale = load_teacher().cuda(), torch.load("missing.pt")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").cuda()
        assert model.lm_head.weight.is_meta
        train(model, DataLoader([scale, 2 * scale]))
    """
    mocks = {"load_teacher": None, "transformers.AutoModelForCausalLM.from_pretrained": None, "torch.load": lambda _: 7}
    assert [batch.item() for batch in capture(script(body), mock=mocks)] == [7, 14]


def test_one_of_several_loaders_is_picked_and_never_guessed():
    path = script("train(torch.nn.Linear(1, 1), zip(DataLoader(range(4)), DataLoader([8, 9])))")
    with pytest.raises(
        CaptureError, match=r"several loaders.*0: DataLoader over range of length 4, 1: DataLoader over list"
    ):
        capture(path)
    assert [batch.item() for batch in capture(path, loader=1)] == [8, 9]


def test_batches_that_were_read_before_training_from_two_loaders_are_never_guessed():
    path = script("a, b = list(DataLoader(range(4))), list(DataLoader([8, 9]))\ntrain(torch.nn.Linear(1, 1), a)")
    with pytest.raises(CaptureError, match=r"several loaders that could be the training one.*--loader"):
        capture(path)


def test_an_open_validation_is_not_taken_for_training_batches_that_were_kept():
    body = """
        kept, validation = list(DataLoader(range(4))), iter(DataLoader([8, 9]))
        next(validation)
        train(torch.nn.Linear(1, 1), kept)
    """
    with pytest.raises(CaptureError, match="several loaders"):
        capture(script(body))


def test_a_validation_that_keeps_its_gradients_is_not_taken_for_the_training():
    body = """
        model = torch.nn.Linear(1, 1)
        for batch in DataLoader([8, 9]):
            model(batch.float())
        train(model, DataLoader(range(4)))
    """
    assert [batch.item() for batch in capture(script(body))] == [0, 1]


@pytest.mark.parametrize("forward", ["1 / 0", "time.sleep(999)"])
def test_a_model_that_cannot_run_here_still_gives_the_batches(forward):
    body = f"""
        import time
        model = torch.nn.Linear(1, 1)
        model.forward = lambda _: {forward}
        model.train({"time" in forward})
        train(model, DataLoader(range(4)))
    """
    assert [batch.item() for batch in capture(script(body))] == [0, 1]


def test_a_mocked_model_stops_the_script_at_its_backward_pass():
    path = script("def build(): raise MemoryError\ntrain(build(), DataLoader(range(4)))")
    assert [batch.item() for batch in capture(path, mock="build")] == [0, 1]
    assert not Path("trained").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("print('last words'); 1 / 0", "crashed with ZeroDivisionError"),
        ("print('last words'); raise SystemExit(3)", "exited early with 3"),
        ("import os; print('last words'); os._exit(0)", "ended with exit code 0"),
        ("print('last words')", "never touched a DataLoader"),
    ],
)
def test_a_script_that_gives_no_batch_is_reported_with_its_output(body, message):
    with pytest.raises(CaptureError, match=f"(?s){message}.*last words"):
        capture(script(body))


def test_a_hang_ends_at_the_timeout():
    with pytest.raises(CaptureError, match="within the timeout of 1 seconds"):
        capture(script("import time; time.sleep(999)"), timeout=1)
    assert not [child for child in psutil.Process().children() if "nemo_datastep.testing.child" in child.cmdline()]


def test_a_missing_script_is_named():
    with pytest.raises(CaptureError, match=r"missing\.py is neither a file nor a module"):
        capture("missing.py")
