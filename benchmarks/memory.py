"""Each rank's memory on CPU processes: for the optimizer's state, and while a model is loaded and saved."""

import logging
import os
import resource
import socket
import tempfile
import warnings

import lightning as L
import psutil
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from benchmarks.timing import table
from nemo_datastep import MegatronStrategy, use_mesh
from nemo_datastep.megatron import gpt_forward_step, load_pretrained, parallel_run, save_pretrained
from nemo_datastep.transformers import load_sharded, save_sharded

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def peak_of(call):
    """The most bytes that torch holds on the CPU during the call, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def write_llama(folder, width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "vocab_size": 8192}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    model.save_pretrained(folder)
    return sum(parameter.nbytes for parameter in model.parameters())


class Module(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def configure_model(self):
        self.model = load_pretrained(self.folder)

    def training_step(self, batch):
        return gpt_forward_step(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def optimizer_bytes(folder, dp):
    found, ids = [], torch.arange(16)
    for is_distributed in (False, True):
        strategy = MegatronStrategy(dp=dp, distributed_optimizer=is_distributed)
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", max_steps=1, **QUIET)
        trainer.fit(Module(folder), DataLoader([{"input_ids": ids + n, "labels": ids + n} for n in range(dp)]))
        found.append(sum(value.nbytes for state in trainer.optimizers[0].state.values() for value in state.values()))
    return found


def peak_bytes(load, save, small, large):
    save(load(small), f"{small}/saved")  # so that imports are in the baseline
    baseline = psutil.Process().memory_info().rss
    model = load(large)
    of_loading = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - baseline
    save(model, f"{large}/saved")
    return [of_loading, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - baseline]


def peaks_of_megatron(small, large):
    with parallel_run(pp=2, tp=2, cuda=False):
        return peak_bytes(load_pretrained, save_pretrained, small, large)


def peaks_of_fsdp2(small, large):
    use_mesh(mesh := init_device_mesh("cpu", (4,), mesh_dim_names=("dp",)))
    return peak_bytes(lambda folder: load_sharded(folder, mesh), save_sharded, small, large)


def as_rank(rank, world, port, results, function, args):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    results.put(function(*args))


def largest_of_ranks(world, function, *args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # A fork server's children do not inherit this process's peak.
    results = torch.multiprocessing.get_context("forkserver").SimpleQueue()
    torch.multiprocessing.start_processes(
        as_rank, (world, port, results, function, args), world, start_method="forkserver"
    )
    return [max(figures) for figures in zip(*(results.get() for _ in range(world)), strict=True)]


def main():
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write_llama(small, 128, 2)
        held = {dp: largest_of_ranks(dp, optimizer_bytes, small, dp) for dp in (1, 2, 4)}
        rows = [
            (dp, f"{whole / 1e6:.1f}", f"{part / 1e6:.1f}", f"{part / whole:.3f}") for dp, (whole, part) in held.items()
        ]
        table("The optimizer's state", ["DP", "Plain MB", "Distributed MB", "Ratio"], rows)
        size = write_llama(large, 1024, 16)
        calls = ("`load_pretrained`", "then `save_pretrained`", "`load_sharded`", "then `save_sharded`")
        peaks = [peak for of in (peaks_of_megatron, peaks_of_fsdp2) for peak in largest_of_ranks(4, of, small, large)]
        rows = [
            (call, f"{size / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / size:.2f}")
            for call, peak in zip(calls, peaks, strict=True)
        ]
        table("Weights on four ranks", ["Call", "Model MB", "Peak MB above the baseline", "Of the model"], rows)
