"""A step of a small model with a large vocabulary: its peak beside the row's logits, and its time."""

import statistics
import tempfile

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.memory import largest_of_ranks, peak_of
from benchmarks.timing import interleaved, ratio, table
from nemo_datastep import MegatronParallel, use_mesh
from nemo_datastep.fsdp import FSDP2Parallel
from nemo_datastep.megatron import load_pretrained, parallel_run
from nemo_datastep.transformers import load_sharded

VOCABULARY, TOKENS, DOCUMENT, WIDTH = 65536, 4096, 512, 128
LOGITS_BYTES = VOCABULARY * TOKENS * 4


def row(trained_share, shifted=False):
    ids = torch.randint(VOCABULARY, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(TOKENS)[None] % DOCUMENT
    is_trained = positions >= DOCUMENT * (1 - trained_share)
    if shifted:
        boundaries = torch.arange(0, TOKENS + 1, DOCUMENT)
        return {"tokens": ids, "labels": ids.roll(-1), "loss_mask": is_trained.float(), "cu_seqlens": boundaries}
    return {"input_ids": ids, "labels": ids.masked_fill(~is_trained, -100), "position_ids": positions}


def keep_whole_logits(head):
    """A hook on the head expects logits, so the model computes them at once: under FSDP2, those that are trained."""
    head.register_forward_hook(lambda *_: None)


def compare(name, ours, whole, batch):
    steps = {"ours": lambda _: ours(iter([batch])), "whole": lambda _: whole(iter([batch]))}
    losses = []
    peaks = [peak_of(lambda step=step: losses.append(step(None))) / LOGITS_BYTES for step in steps.values()]
    torch.testing.assert_close(*losses)
    times = interleaved(steps, lambda _: None, 3, warm_up=0)
    seconds = [f"{statistics.median(own):.2f}" for own in times.values()]
    return name, *(f"{peak:.2f}" for peak in peaks), *seconds, f"{ratio(times['whole'], times['ours']):.2f}"


def measure(folder):
    transformers.logging.disable_progress_bar()
    with parallel_run(cuda=False):
        ours, whole = (MegatronParallel(load_pretrained(folder)) for _ in range(2))
        keep_whole_logits(whole.chunks[0].output_layer)
        rows = [
            compare("Megatron, all trained", ours, whole, row(1)),
            compare("Megatron, a quarter", ours, whole, row(1 / 4)),
            compare("Megatron, shifted labels", ours, whole, row(1, shifted=True)),
        ]
    use_mesh(mesh := init_device_mesh("cpu", (1,), mesh_dim_names=("dp",)))
    ours, whole = (FSDP2Parallel(load_sharded(folder, mesh)) for _ in range(2))
    keep_whole_logits(whole.model.lm_head)
    return [
        *rows,
        compare("FSDP2, all trained", ours, whole, row(1)),
        compare("FSDP2, a quarter", ours, whole, row(1 / 4)),
    ]


def main():
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4)).save_pretrained(folder)
        rows = largest_of_ranks(1, measure, folder)
    headings = ["Step", "Peak, of the row's logits", "With whole logits", "Seconds", "With whole logits", "Times ours"]
    table("The head", headings, rows)
