"""The examples that train, run as users run them."""

import sys

import pytest
from processes import ROOT, alone, on_ranks, python
from runs import as_main, logged

from nemo_datastep import Topology

EXAMPLE = ROOT / "examples/train_gpt.py"


def train(folder, *flags, **layout):
    args = [*flags, "--log-dir", folder, *(f"--{axis}={size}" for axis, size in layout.items())]
    assert not any(on_ranks(Topology(**layout).world_size, as_main, EXAMPLE, *args))
    return logged(folder)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("packed"), "--packed")


def test_the_loss_is_logged_for_every_step_and_falls(dense, packed):
    assert dense != packed
    for losses in (dense, packed):
        assert list(losses) == list(range(20))
        assert losses[0] - losses[19] > 0.3


def test_it_starts_its_own_ranks_and_says_little(tmp_path, dense):
    run = python(EXAMPLE, "--pp", 2, "--cp", 2, "--log-dir", tmp_path)
    assert run.returncode == 0, run.stderr
    assert logged(tmp_path) == pytest.approx(dense, abs=1e-5)
    assert f"train_loss={dense[19]:.2f}" in run.stdout
    assert "Apex" not in run.stderr
    assert "Transformer Engine" not in run.stderr


def test_it_runs_under_torchrun(tmp_path, dense):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    run = python(*torchrun, "--rdzv-endpoint=127.0.0.1:0", EXAMPLE, "--pp", 2, "--vp", 2, "--log-dir", tmp_path)
    assert run.returncode == 0, run.stderr
    assert logged(tmp_path) == pytest.approx(dense, abs=1e-5)


def test_dense_rows_give_the_same_curve_under_tp_and_dp(tmp_path, dense):
    assert train(tmp_path, tp=2, dp=2) == pytest.approx(dense, abs=1e-5)


@pytest.mark.parametrize("layout", [{"pp": 2, "cp": 2}, {"cp": 3}, {"tp": 2, "dp": 2}, {"pp": 2, "vp": 2}], ids=str)
def test_packed_rows_give_the_same_curve_at_every_layout(tmp_path, packed, layout):
    assert train(tmp_path, "--packed", **layout) == pytest.approx(packed, abs=1e-5)


def test_resuming_at_another_layout_gives_the_unbroken_curve(tmp_path, dense):
    assert len(train(tmp_path, "--steps", 7, pp=2)) == 7
    assert train(tmp_path, "--resume", cp=2) == pytest.approx(dense, abs=1e-5)


def test_a_text_as_windows_saves_it_gives_the_same_loss(tmp_path):
    text = "Première ligne,\nsecond line.\n\n" * 40
    (tmp_path / "clean.txt").write_bytes(text.encode())
    (tmp_path / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, windows = (
        train(tmp_path / name, "--packed", "--steps", 1, "--text", tmp_path / f"{name}.txt")
        for name in ("clean", "windows")
    )
    assert clean == windows != {}


def complaint(*args):
    with open("stderr", "w+") as sys.stderr:
        code = as_main(EXAMPLE, *args)
        sys.stderr.seek(0)
        return code if isinstance(code, str) else sys.stderr.read().splitlines()[-1]


@pytest.mark.parametrize(
    ("world", "args", "message"),
    [
        (1, ["--text", "missing.txt"], "cannot read missing.txt"),
        (1, ["--text", ROOT / "setup.py"], "too short"),
        (1, ["--resume"], "no checkpoint in logs"),
        (1, ["--vp", 2], "needs pp=2"),
        (1, ["--dp", 3], "--dp must divide"),
        (3, ["--pp", 3], "4 layers do not divide over pp=3"),
    ],
)
def test_bad_input_ends_every_rank_with_one_message(world, args, message):
    assert all(message in said for said in on_ranks(world, complaint, *args))


FAILING = """
import sys
sys.path.insert(0, {examples!r})
import train_gpt

step = train_gpt.GPT.training_step

def training_step(self, batch):
    if self.global_step == 1 and self.global_rank == {rank}:
        raise RuntimeError("only this rank fails")
    return step(self, batch)

train_gpt.GPT.training_step = training_step
train_gpt.main()
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_inside_the_schedule_on_one_rank_ends_all(tmp_path, rank):
    script = tmp_path / "failing.py"
    script.write_text(FAILING.format(rank=rank, examples=str(EXAMPLE.parent)))
    run = python(script, "--pp", 2, cwd=tmp_path, timeout=120)
    assert run.returncode != 0
    assert "only this rank fails" in run.stderr


def stages_example():
    with open("stderr", "w+") as sys.stderr:
        as_main(ROOT / "examples/train_stages.py")
        sys.stderr.seek(0)
        return sys.stderr.read()


def test_the_stages_example_switches_at_step_10():
    assert "Data stage 'long' at step 10, until its data ends. Consumed: short: 80 samples, 2,560 tokens." in alone(
        stages_example
    )


def test_a_run_at_dp_2_goes_on_at_pp_2(tmp_path, dense):
    train(tmp_path, "--steps", 7, dp=2)
    assert train(tmp_path, "--resume", pp=2) == pytest.approx(dense, abs=1e-5)
