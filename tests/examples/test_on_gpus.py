"""The fine-tuning examples on one and two GPUs, in bf16. `make test-gpu` and `make test-emulated` run these."""

import functools
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import dialects
import lightning as L
import pytest
import torch
import transformers
from pretrained import SAMPLES, loaded, mean_loss, random_model, reference_losses, write_data
from processes import ROOT, on_ranks, preload
from runs import as_main, logged
from tuning import Tuning, chats, packed, tune

from nemo_datastep import PackedLoader
from nemo_datastep.attention import flash, function
from nemo_datastep.megatron import load_pretrained
from nemo_datastep.transformers import load_sharded

preload("transformers.models.llama.modeling_llama", "nemo_datastep.lightning.fsdp")

pytestmark = pytest.mark.cuda

LAYERS, LR = 2, 5e-3  # A smaller step than that would be lost in part, as bf16 rounds the weights.
BF16_PRECISION = 0.04  # of a loss near 5, which has eight bits
RUNS = {
    1: [("finetune.py",), ("finetune_fsdp.py",)],
    2: [
        ("finetune.py", "--pp", 2),
        ("finetune.py", "--tp", 2),
        ("finetune.py", "--cp", 2, "--recompute"),
        ("finetune.py", "--dp", 2),
        ("finetune_fsdp.py", "--cp", 2, "--recompute"),
        ("finetune_fsdp.py", "--dp", 2),
    ],
}
LAYOUTS = {
    1: [("megatron", {}), ("fsdp2", {})],
    2: [("megatron", {axis: 2}) for axis in ("pp", "tp", "cp", "dp")] + [("fsdp2", {axis: 2}) for axis in ("cp", "dp")],
}


def on_gpus(count, function, *args):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return on_ranks(count, function, *args, timeout=400)


def source():
    return random_model(num_hidden_layers=LAYERS)


def run_stop_and_resume(root, script, *flags):
    """Returns this rank's calls of the flash kernel in three steps."""

    def run(name, *more):
        paths = ["--model", root / "model", "--data", root / "data.jsonl", "--out", folder / name / "out"]
        options = ["--log-dir", folder / name, "--samples-per-step", len(SAMPLES), "--max-tokens", 128, "--lr", LR]
        assert as_main(ROOT / "examples" / script, *paths, *options, *flags, *more) is None

    folder = root / str((script, *flags))
    with (
        patch.object(flash, "_forward", wraps=flash._forward) as kernel,
        patch.object(function, "_attend_by_sdpa", side_effect=AssertionError("the flash kernel was passed over")),
    ):
        run("whole", "--steps", 3)
    run("resumed", "--steps", 1)
    run("resumed", "--steps", 3, "--resume")
    return kernel.call_count


def run_all(root, runs):
    return {run: run_stop_and_resume(root, *run) for run in runs}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    source().save_pretrained(root / "model")
    write_data(root / "data.jsonl")
    return root


@functools.cache
def kernel_calls(root, gpus):
    return on_gpus(gpus, run_all, root, RUNS[gpus])


@pytest.mark.parametrize(("gpus", "run"), [(gpus, run) for gpus in RUNS for run in RUNS[gpus]], ids=str)
def test_an_example_uses_the_flash_kernel_has_the_cpus_loss_resumes_and_saves(root, gpus, run):
    own_layers = LAYERS // 2 if "--pp" in run else LAYERS
    for of_a_rank in kernel_calls(root, gpus):
        assert of_a_rank[run] >= 3 * own_layers * (2 if "--recompute" in run else 1)
    *expected, afterwards = reference_losses(source(), 4, LR)
    assert expected[0] - afterwards > 10 * BF16_PRECISION
    whole, resumed = (list(logged(root / str(run) / name).values()) for name in ("whole", "resumed"))
    assert whole == pytest.approx(expected, abs=BF16_PRECISION)
    assert resumed == pytest.approx(whole, abs=2e-3)
    saved = loaded(root / str(run) / "resumed/out", dtype="auto")
    assert saved.dtype is torch.bfloat16
    assert mean_loss(saved.float()).item() == pytest.approx(afterwards, abs=BF16_PRECISION)


@contextmanager
def noting_waits():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        waits = []
        yield waits
        torch.cuda.set_sync_debug_mode("default")
    waits += [f"{Path(one.filename).name}:{one.lineno}" for one in caught if "synchronizing" in str(one.message)]


class Loaded(Tuning):
    def configure_model(self):
        (folder,) = self.settings.values()
        is_megatron = self.kind == "megatron"
        self.model = load_pretrained(folder) if is_megatron else load_sharded(folder, self.device_mesh["data_parallel"])

    def training_step(self, batch):
        output = self.loss_of(batch)
        if isinstance(output, tuple):
            self.log("own_sum", output[0], batch_size=output[1])
        return output

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=LR, fused=True)


class ThirdStep(L.Callback):
    def on_train_epoch_start(self, trainer, _):
        if trainer.global_step == 2:
            self.noting = noting_waits()
            self.waits = self.noting.__enter__()

    def on_train_end(self, *_):
        self.noting.__exit__(None, None, None)


def waits_of_a_step(root, kind, layout, microbatches):
    """Of ragged rows, with clipping and logging."""
    documents = dialects.documents(1, count=24, longest=20)
    samples = [{"input_ids": ids, "labels": ids.masked_fill(weights == 0, -100)} for ids, weights in documents]
    data = PackedLoader(samples, max_tokens=512, samples_per_step=len(samples), microbatches=microbatches)
    options = {"accelerator": "cuda", "precision": "bf16-mixed", "gradient_clip_val": 0.1, "max_steps": 3}
    devices = max(layout.values(), default=1)
    tune(Loaded(kind, folder=root / "model"), data, layout, callbacks=[step := ThirdStep()], devices=devices, **options)
    return sorted(step.waits)


def all_waits(root, layouts):
    return [[waits_of_a_step(root, kind, layout, count) for count in (2, 6)] for kind, layout in layouts]


@pytest.mark.parametrize("gpus", LAYOUTS)
def test_the_host_waits_a_few_times_in_a_step_and_never_in_a_microbatch(root, gpus):
    for of_a_rank in on_gpus(gpus, all_waits, root, LAYOUTS[gpus]):
        for layout, (of_two, of_six) in zip(LAYOUTS[gpus], of_a_rank, strict=True):
            assert of_two == of_six, layout
            assert 1 <= len(of_two) <= 6, (layout, of_two)


def with_a_filler(accelerator, precision):
    """Returns the losses, and the dtypes that the rank's first layer computed in."""
    dtypes = set()

    class Noting(Tuning):
        def sharded(self, model):
            model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
            return super().sharded(model)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.03, eps=1e-4, fused=True)

    data = packed(chats(3), samples_per_step=1)  # One rank never has a batch.
    options = {"accelerator": accelerator, "precision": precision, "gradient_clip_val": 1e-3, "max_steps": 3}
    return tune(Noting("fsdp2", hidden_size=16), data, {"dp": 2}, devices=2, **options).losses, dtypes


def test_under_fsdp2_fillers_run_inside_autocast_and_a_fused_optimizer_is_clipped():
    expected = on_ranks(2, with_a_filler, "cpu", "32-true")[0][0]
    for losses, dtypes in on_gpus(2, with_a_filler, "cuda", "bf16-mixed"):
        assert losses == pytest.approx(expected, abs=BF16_PRECISION)
        assert dtypes == {torch.bfloat16}


def peak_bytes(root, steps, checkpoint=None):
    if checkpoint is None:
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "num_attention_heads": 4}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=67))
        model.save_pretrained(root / "larger")
    options = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed", "max_steps": steps}
    module = tune(Loaded("megatron", folder=root / "larger"), ckpt_path=checkpoint, **options)
    peak = torch.cuda.max_memory_allocated()
    module.trainer.save_checkpoint(root / "saved")
    return peak


def test_a_megatron_resume_takes_no_more_memory_than_training(root):
    (training,) = on_gpus(1, peak_bytes, root, 2)
    (resuming,) = on_gpus(1, peak_bytes, root, 3, root / "saved")
    assert resuming <= 1.01 * training
