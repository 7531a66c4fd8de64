"""One step under Lightning: check it, cut it, run the module's hook in the schedule, and log."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from nemo_datastep.errors import BatchError
from nemo_datastep.feed.checks import fingerprints
from nemo_datastep.feed.peers import on_every_rank
from nemo_datastep.feed.randomness import mix, run_seed
from nemo_datastep.feed.staged import Announcement
from nemo_datastep.feed.steps import Step
from nemo_datastep.lightning.loader import StepLoader
from nemo_datastep.lightning.logs import LateNumber, StepLogs
from nemo_datastep.megatron import microbatches, state
from nemo_datastep.megatron.microbatches import Microbatch, Prepared
from nemo_datastep.megatron.parallel import Forward, MegatronParallel
from nemo_datastep.megatron.run import seed_for_step
from nemo_datastep.step import tree
from nemo_datastep.step.data_step import is_pure
from nemo_datastep.step.description import size_of
from nemo_datastep.step.own_move import runs_users_code

log = logging.getLogger("nemo_datastep")


class StepRunner:
    """Runs the module's `training_step` and its siblings once for each microbatch and chunk."""

    def __init__(self, module: pl.LightningModule, parallel: MegatronParallel) -> None:
        self._module, self._parallel = module, parallel
        self._peers, self._rank = state.world_peers(), parallel.ranks[0]
        self._copy_stream = torch.cuda.Stream() if parallel.device.type == "cuda" else None
        self._bar_loss = LateNumber()
        self._step_began = time.perf_counter()

    def start_clock(self) -> None:
        self._step_began = time.perf_counter()

    def train(self, loader: StepLoader, args: tuple[Any, ...]) -> Tensor:
        trainer = self._module.trainer
        # Lightning's own count, which loggers get as `step`, can slip by one on a resume.
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
        seed_for_step(self._rank, trainer.global_step)
        with self._step(loader, "training_step", args) as (prepared, forward):
            loss, count = self._parallel.run(prepared, forward)
        began, self._step_began = self._step_began, time.perf_counter()
        seconds, waited, loader.queue.waited_seconds = self._step_began - began, loader.queue.waited_seconds, 0.0
        if not trainer.barebones:
            self._logs.log("train_loss", loss, batch_size=1)
            self._logs.log("data_wait_seconds", torch.tensor(waited), batch_size=1)
            self._logs.log("data_wait_share", torch.tensor(min(waited / seconds, 1.0)), batch_size=1)
            self._logs.log("tokens_per_second", count.float() / seconds, batch_size=1)
            if (shown := self._bar_loss.update(loss)) is not None:
                trainer.progress_bar_metrics["train_loss"] = shown
        return loss

    def evaluate(self, loader: StepLoader, hook: str, args: tuple[Any, ...]) -> Tensor:
        with _no_grad(), self._step(loader, hook, args) as (prepared, forward):
            loss, count = self._parallel.run(prepared, forward)
        # Weighted by its tokens, each step counts in the epoch's mean as much as it should.
        name = "val_loss" if hook == "validation_step" else "test_loss"
        self._logs.log(name, loss, batch_size=count.float(), prog_bar=True)
        return loss

    def predict(self, loader: StepLoader, args: tuple[Any, ...]) -> list[Any]:
        """On rank 0, the outputs of all DP ranks in the order of the loader's batches."""
        with _no_grad(), self._step(loader, "predict_step", args) as (prepared, forward):
            outputs = move_data_to_device(self._parallel.collect(prepared, forward), "cpu")
        self._check_peers_agree(outputs)
        speaks = self._rank.tp == self._rank.cp == 0
        by_rank = self._peers.gather_on_first(outputs if speaks else [])
        return [own[i] for i in range(max(map(len, by_rank), default=0)) for own in by_rank if i < len(own)]

    def _check_peers_agree(self, outputs: list[Any]) -> None:
        if self._rank.topology.tp == self._rank.topology.cp == 1:
            return
        seen: dict[int, Any] = {}
        for rank, prints in self._peers.gather((self._rank, [fingerprints(output) for output in outputs])):
            if prints and seen.setdefault(rank.dp, prints) != prints:
                fix = "pass runtime_gather_output=True" if rank.tp else "return gather_sequence(output)"
                raise on_every_rank(BatchError(f"predict_step returned only a part on rank {rank}: {fix}."))

    @contextmanager
    def _step(self, loader: StepLoader, hook: str, args: tuple[Any, ...]) -> Iterator[tuple[Prepared, Forward]]:
        step = loader.due()
        self._check(loader, step)
        prepared = step.prepared or self._prepare(step, loader.step_number, args)
        method = getattr(self._module, hook)
        logs = self._logs = StepLogs(self._module, self._peers)

        def forward(_: Any, microbatch: Microbatch) -> Any:
            logs.raw_batch = step.batches[microbatch.index]
            return method(microbatch.batch, *args)

        with loader.use(self._prepare_ahead), logs.held_back():
            yield prepared, forward
        logs.release()
        if (results := self._module.trainer._results) is not None:
            # For `self.log` in later hooks. Lightning would count one microbatch's rows, and fail on none.
            results.batch_size = sum(size_of(batch)[0] or 1 for batch in step.batches)

    def _prepare(self, step: Step, number: int, args: tuple[Any, ...] = (), stream: Any = None) -> Prepared:
        if step.error is not None:
            return Prepared(error=step.error)
        # A hand-written step gets what Lightning's own dataloader_iter would give it.
        items = [(batch, number, args[1] if len(args) > 1 else 0) for batch in step.batches]
        ranks, seed = self._parallel.ranks, mix(run_seed(), "data step", number, self._rank.dp)
        return microbatches.prepare(self._parallel.data_step, [items] * len(ranks), ranks, seed=seed, stream=stream)

    def _prepare_ahead(self, step: Step) -> None:
        # A side stream could read a GPU tensor before the stream that makes it has finished.
        if all(getattr(v, "is_cpu", True) for batch in step.batches for v in tree.leaves(batch).values()):
            self._check_values(step)
            if is_pure(self._parallel.data_step) and not any(map(runs_users_code, step.batches)):
                step.prepared = self._prepare(step, 0, stream=self._copy_stream)

    def _check_values(self, step: Step) -> None:
        if not step.is_checked:
            step.is_checked, step.bad_value = True, self._parallel.checks.bad_value(step.batches, self._rank)

    def _check(self, loader: StepLoader, step: Step) -> None:
        feed, checks = loader.queue.feed, self._parallel.checks
        if feed.starts_stage(loader.step_number):
            loader.unchecked_from = loader.steps_used
        since_start = loader.steps_used - loader.unchecked_from
        self._check_values(step)
        if step.bad_value:
            step.error, step.prepared = BatchError(f"{feed.describe(loader.step_number)}: {step.bad_value}"), None
        compared = checks.every_step or since_start < checks.steps
        if compared or not since_start:
            self._peers.agree(step.error)
        if not since_start:
            self._announce(step.announcement)
        if compared:
            where = feed.describe(loader.step_number)
            checks.compare_ranks(step.batches, step.order_marks, where, self._rank, self._peers)

    def _announce(self, own: Announcement | None) -> None:
        speaks = self._rank.tp == self._rank.cp == self._rank.pp == 0
        everyone = [one for one in self._peers.gather_on_first(own if speaks else None) if one]
        if everyone:
            totals: dict[str, tuple[int, int]] = {}
            for name, (samples, tokens) in (item for one in everyone for item in one.consumed.items()):
                before = totals.get(name, (0, 0))
                totals[name] = before[0] + samples, before[1] + tokens
            log.info("%s", dataclasses.replace(everyone[0], consumed=totals))


@contextmanager
def _no_grad() -> Iterator[None]:
    # megatron-core caches tensors, and ones made in inference mode would break a later training step.
    with torch.inference_mode(False), torch.no_grad():
        yield
