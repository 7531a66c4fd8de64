"""The example's step time: under the strategy, in a bare megatron-core loop, and with a slow loader."""

import itertools
import logging
import statistics
import time
import warnings
from pydoc_data.topics import topics

from benchmarks.timing import interleaved, spread, table
from examples.train_gpt import GPT, MICROBATCHES, ROWS, dense_rows
from nemo_datastep import Checks, MegatronStrategy, Rank
from nemo_datastep.megatron import parallel_run
from nemo_datastep.step import tree
from nemo_datastep.step.description import describe

# isort: split
import lightning as L
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import FP32Optimizer, OptimizerConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch.utils.data import DataLoader, default_collate

STEPS, WARM_UP, ROUNDS = 12, 4, 15
DATA = dense_rows("\n\n".join(topics.values()).encode())


def bare_loop():
    """The same model, DDP, schedule, clipping and optimizer, with nothing of ours in the loop."""

    def forward_step(batches, model):
        batch = {key: tensor.cuda(non_blocking=True) for key, tensor in next(batches).items()}

        def loss(losses):
            total, count = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum()
            return total, count.int(), torch.stack([total.detach(), count])

        return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), loss

    with parallel_run():
        (module := GPT()).configure_model()
        config = module.model[0].config
        config.calculate_per_token_loss, config.finalize_model_grads_func = True, finalize_model_grads
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), module.model[0].cuda())
        optimizer = FP32Optimizer(module.configure_optimizers(), OptimizerConfig(clip_grad=1.0), None)
        batches, ends, losses = iter(DataLoader(DATA, ROWS)), [], []
        for _ in range(STEPS):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            reports = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=batches,
                model=model,
                num_microbatches=MICROBATCHES,
                seq_length=len(DATA[0]["tokens"]),
                micro_batch_size=ROWS,
            )
            optimizer.step()
            losses.append(torch.div(*sum(reports)).item())
            ends.append(time.perf_counter())
    return ends, losses


def under_the_strategy(wait_seconds=0.0, prefetch=True):
    def collate(rows):
        if wait_seconds:
            time.sleep(wait_seconds / MICROBATCHES)
        return default_collate(rows)

    class Clock(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            losses.append(outputs["loss"].item())
            ends.append(time.perf_counter())

    ends, losses = [], []
    trainer = L.Trainer(
        strategy=MegatronStrategy(microbatches=MICROBATCHES, prefetch=prefetch),
        devices=1,
        max_steps=STEPS,
        gradient_clip_val=1.0,
        callbacks=[Clock()],
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    )
    trainer.fit(GPT(), DataLoader(DATA, ROWS, collate_fn=collate))
    return ends, losses


def step_seconds(ends):
    return [end - start for start, end in itertools.pairwise(ends[WARM_UP:])]


def paired_ratio(slow, fast):
    """Round by round, since a shared machine's speed drifts more between rounds than inside one."""
    return f"{statistics.median(a / b for a, b in zip(slow, fast, strict=True)):.3f}"


def checks_of_a_step(step):
    """What looks at the values of every step, timed alone as if no thread read ahead."""
    batches, checks = iter(DataLoader(DATA, ROWS)), Checks(vocab_size=256)
    work = {
        "ids, labels and floats": lambda given: checks.bad_value(given, Rank()),
        "describing the batches, with the labels' shift": lambda given: [
            describe(tree.leaves(b), {}, "auto") for b in given
        ],
    }
    times = interleaved(work, lambda _: list(itertools.islice(batches, MICROBATCHES)), 100)
    rows = [(name, spread(own), f"{statistics.median(own) / step:.2%}") for name, own in times.items()]
    table("The checks of one step", ["Work", "µs, median (quartiles)", "Of the example's step"], rows)


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    ends, expected = under_the_strategy()
    half = statistics.median(step_seconds(ends)) / 2
    runs = {
        "bare megatron-core loop": bare_loop,
        "`MegatronStrategy`": under_the_strategy,
        "the same, with a loader that waits half a step": lambda: under_the_strategy(half),
        "that loader with `prefetch=False`": lambda: under_the_strategy(half, prefetch=False),
    }
    times = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(ROUNDS), runs.items()):
        ends, losses = run()
        torch.testing.assert_close(losses, expected, rtol=0, atol=1e-4)
        times[name].append(statistics.median(step_seconds(ends)))
    bare, ours = list(times.values())[:2]
    rows = [(name, spread(own, 1e3), paired_ratio(own, bare), paired_ratio(own, ours)) for name, own in times.items()]
    table("The example's step", ["Run", "ms, median (quartiles)", "Times the bare loop", "Times the strategy"], rows)
    checks_of_a_step(statistics.median(ours))
