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
from nemo_datastep.step import tree
from nemo_datastep.step.description import describe

# isort: split
import lightning as L
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import FP32Optimizer, OptimizerConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch.utils.data import DataLoader, default_collate

STEPS, WARM_UP, ROUNDS = 44, 4, 4
DATA = dense_rows("\n\n".join(topics.values()).encode())


def bare_loop():
    """The same model, DDP, schedule, clipping and optimizer, with nothing of ours in the loop."""

    def forward_step(batches, model):
        batch = {key: tensor.cuda(non_blocking=True) for key, tensor in next(batches).items()}

        def loss(losses):
            total, count = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum()
            return total, count.int(), torch.stack([total.detach(), count])

        return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), loss

    (module := GPT()).configure_model()
    config = module.model[0].config
    config.calculate_per_token_loss, config.finalize_model_grads_func = True, finalize_model_grads
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), module.model[0].cuda())
    optimizer = FP32Optimizer(module.configure_optimizers(), OptimizerConfig(clip_grad=1.0), None)
    batches = iter(DataLoader(DATA, ROWS))
    while True:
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
        yield torch.div(*sum(reports)).item()


def beside_the_bare_loop(wait_seconds=0.0, prefetch=True):
    """Seconds of each step, ours and the bare loop's. They alternate, since a shared machine's speed drifts."""

    def collate(rows):
        if wait_seconds:
            time.sleep(wait_seconds / MICROBATCHES)
        return default_collate(rows)

    class Clock(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            loss = outputs["loss"].item()
            times.append(time.perf_counter())
            expected = next(bare)
            assert abs(loss - expected) < 1e-4, (loss, expected)
            times.append(time.perf_counter())

    times, bare = [], bare_loop()
    trainer = L.Trainer(
        strategy=MegatronStrategy(microbatches=MICROBATCHES, prefetch=prefetch),
        devices=1,
        max_steps=STEPS,
        gradient_clip_val=1.0,
        callbacks=[Clock()],
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    )
    trainer.fit(GPT(), DataLoader(DATA, ROWS, collate_fn=collate))
    seconds = [end - start for start, end in itertools.pairwise(times[2 * WARM_UP - 1 :])]
    return list(zip(seconds[::2], seconds[1::2], strict=True))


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
    step = statistics.median(ours for ours, _ in beside_the_bare_loop())
    runs = {
        "`MegatronStrategy`": {},
        "the same, with a loader that waits half a step": {"wait_seconds": step / 2},
        "that loader with `prefetch=False`": {"wait_seconds": step / 2, "prefetch": False},
    }
    pairs = {name: [] for name in runs}
    for _, (name, options) in itertools.product(range(ROUNDS), runs.items()):
        pairs[name] += beside_the_bare_loop(**options)
    ratios = [statistics.median(ours / bare for ours, bare in own) for own in pairs.values()]
    rows = [
        (name, spread([ours for ours, _ in own], 1e3), f"{ratio:.3f}", f"{ratio / ratios[0]:.3f}")
        for (name, own), ratio in zip(pairs.items(), ratios, strict=True)
    ]
    table("The example's step", ["Run", "ms, median (quartiles)", "Times the bare loop", "Times the strategy"], rows)
    checks_of_a_step(step)
