"""A rank's GPU memory for Llama-3.1-8B on eight ranks, scaled up from the emulated device.

The model has all 32 layers, and a sixteenth of the width, the vocabulary and the tokens. So each of its weights,
activations and logits takes 1/256 of the bytes.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
import transformers

from benchmarks.memory import QUIET, largest_of_ranks
from benchmarks.timing import table
from nemo_datastep import FSDP2Strategy, MegatronStrategy, PackedLoader

ROOT = Path(__file__).parent.parent
SHRINK, RANKS, MICROBATCHES, DOCUMENTS = 16, 8, 2, 4
VOCABULARY, TOKENS = 128256 // SHRINK, 8192 // SHRINK


def write_model(folder):
    config = transformers.LlamaConfig(
        hidden_size=4096 // SHRINK,
        intermediate_size=14336 // SHRINK,
        vocab_size=VOCABULARY,
        num_hidden_layers=32,
        num_attention_heads=4,  # Fewer and wider heads take the same bytes, and are quicker to emulate.
        num_key_value_heads=1,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def peak_gib(script, folder):
    """Over loading and two steps, of which the second has the optimizer's state. Every token is trained."""
    sys.path.insert(0, str(ROOT / "examples"))
    module = __import__(script).FineTuning(folder, 1e-5, recompute=True)
    strategy = FSDP2Strategy(dp=RANKS) if "fsdp" in script else MegatronStrategy(dp=RANKS, distributed_optimizer=True)
    rows = torch.randint(
        VOCABULARY, (RANKS * MICROBATCHES * DOCUMENTS, TOKENS // DOCUMENTS), generator=torch.Generator().manual_seed(0)
    )
    loader = PackedLoader(
        [{"input_ids": ids, "labels": ids} for ids in rows], max_tokens=TOKENS, samples_per_step=len(rows)
    )
    trainer = L.Trainer(
        strategy=strategy, accelerator="cuda", devices=RANKS, precision="bf16-mixed", max_steps=2, **QUIET
    )
    trainer.fit(module, loader)
    return [torch.cuda.max_memory_allocated() * SHRINK**2 / 2**30]


def measure():
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        peaks = {script: largest_of_ranks(RANKS, peak_gib, script, folder) for script in ("finetune_fsdp", "finetune")}
    rows = [(f"`{script}.py --dp 8 --recompute`", f"{peak:.1f}") for script, (peak,) in peaks.items()]
    table("Llama-3.1-8B with rows of 8,192 tokens, emulated", ["Run", "Peak GiB of a rank"], rows)


def main():
    if torch.cuda.is_available():
        print("\nThe 8B model's memory is measured on the emulated device, which needs the CPU build of torch.")
        return
    emulated = {"NEMO_DATASTEP_EMULATE_CUDA": "1", "NEMO_DATASTEP_EMULATED_GPUS": str(RANKS)}
    emulated["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/startup"), str(ROOT / "tests")])
    command = [sys.executable, "-c", "from benchmarks import large; large.measure()"]
    subprocess.run(command, env=os.environ | emulated, cwd=ROOT, check=True)
