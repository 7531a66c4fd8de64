"""One step, for training, evaluation and the plain loop: check it, cut it, agree on it, run it, and sum it up."""

from __future__ import annotations

import dataclasses
import pickle
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_datastep.errors import BatchError, DataEnded
from nemo_datastep.feed.checks import Checks, compare_marks
from nemo_datastep.feed.source import Marks
from nemo_datastep.feed.steps import TrainStep
from nemo_datastep.feed.world import on_every_rank
from nemo_datastep.running.backend import Backend
from nemo_datastep.running.loss import no_loss
from nemo_datastep.running.microbatches import DataStepFn, Forward, Microbatch, Prepared, prepare
from nemo_datastep.step import tree
from nemo_datastep.step.data_step import is_pure
from nemo_datastep.step.host import to_device
from nemo_datastep.step.own_move import runs_users_code
from nemo_datastep.step.share import refuse

Loss = Callable[[Any, Any], tuple[Tensor, Tensor]]

LEFT_OUT_IN_A_ROW = 3


@dataclass(frozen=True)
class Opened:
    """A step that all ranks have agreed on. `counts` are the DP ranks' microbatches, `flags` the caller's maxima."""

    step: TrainStep
    where: str
    prepared: Prepared
    counts: list[int]
    flags: list[int]
    to_lend: object  # this rank's first item, for ranks that have none for their fillers
    any_borrows: bool
    maxima: list[int]  # of the backend's proposal


@dataclass(frozen=True)
class Outcome:
    """The mean loss and the count behind it, or the last stage's outputs. `flag` is whether any rank set it."""

    loss: Tensor
    count: float
    is_finite: bool
    outputs: list[object]
    flag: bool


class Runner:
    def __init__(self, backend: Backend, data_step: DataStepFn, checks: Checks) -> None:
        self.backend, self.data_step = backend, data_step
        self.world, self.ranks, self.device = backend.world, backend.ranks, backend.device
        vocab_size = checks.vocab_size or backend.vocab_size
        self._checks = dataclasses.replace(checks, vocab_size=vocab_size)
        self._copy_stream = torch.cuda.Stream() if self.device.type == "cuda" else None
        self._ahead: WeakKeyDictionary[TrainStep, tuple[str | None, Prepared | None]] = WeakKeyDictionary()
        self.left_out = self._left_out_in_a_row = 0

    def prepare_ahead(self, step: TrainStep) -> None:
        """Do in another thread what holds no user code."""
        # A side stream could read a GPU tensor before the stream that makes it has finished.
        on_host = all(getattr(v, "is_cpu", True) for batch in step.batches for v in tree.leaves(batch).values())
        if on_host and not step.is_skipped:
            bad_value, prepared = self._checks.bad_value(step.batches, self.world.rank), None
            if is_pure(self.data_step) and not any(map(runs_users_code, step.batches)):
                items = [[(batch, 0, 0) for batch in step.batches]] * len(self.ranks)
                prepared = prepare(self.data_step, items, self.ranks, stream=self._copy_stream)
            self._ahead[step] = bad_value, prepared

    def open(
        self,
        step: TrainStep,
        items: Sequence[Sequence[object]],
        where: str,
        flags: Sequence[int] = (),
        seed: int | None = None,
    ) -> Opened:
        """The step's one host collective. `items` are what the data step gets: one list, or one for each chunk.

        Raises on every rank if any has an error, and `StopIteration` if none has a batch.
        """
        prepared = self._prepare(step, items, where, seed)
        rank, count = self.world.rank, len(step.batches)
        most, negated_least = [0] * rank.topology.dp, [-(2**31)] * rank.topology.dp
        most[rank.dp], negated_least[rank.dp] = count, -count
        borrows = not count and any(filler.microbatch is None for filler in self.backend.fillers)
        parts = [[borrows], flags, self.backend.proposal(prepared), most, negated_least]
        agreed = iter(self.world.agree(prepared.error, *(number for part in parts for number in part)))
        (any_borrows,), flags, maxima, most, negated_least = ([next(agreed) for _ in part] for part in parts)
        if most != [-least for least in negated_least]:
            message = "TP, PP and CP peers have different numbers of microbatches. Shard the data by DP rank only."
            raise on_every_rank(BatchError(message))
        if not any(most):
            self.world.agree(step.ran_dry)
            raise on_every_rank(DataEnded())
        return Opened(step, where, prepared, most, flags, next(iter(items[0]), None), bool(any_borrows), maxima)

    def compare_ranks(self, opened: Opened, steps_compared: int, marks: Callable[[int], Marks] | None = None) -> None:
        checks = self._checks
        if checks.every_step or steps_compared < checks.steps:
            if marks is not None and checks.dp_differs and not steps_compared:
                compare_marks(marks, opened.where, self.world)
            checks.compare_ranks(opened.step.batches, opened.step.repeats, opened.where, self.world)

    def run(self, opened: Opened, forward: Forward, loss: Loss | None, flag: Callable[[], bool] = bool) -> Outcome:
        """Unless gradients are off, it leaves those of the mean loss. Without `loss`, it keeps outputs."""
        prepared, outputs = opened.prepared, []
        sums: list[Tensor] = []

        def finish(output: object, microbatch: Microbatch) -> Tensor:
            if loss is None:
                outputs.append(output)
                return no_loss(None)
            try:
                total, count = loss(output, microbatch.batch)
            except BatchError as error:  # the earlier stages wait for a gradient
                refuse(str(error))
                return no_loss(output)
            sums.extend(to_device(torch.as_tensor(part).detach(), self.device) for part in (total, count))
            return total

        if opened.any_borrows:
            self._lend(opened)
        for scope in prepared.scopes:
            scope.defers = True
        prepared.wait()
        try:
            self.backend.run(prepared, opened.counts, opened.maxima, forward, finish)
        except StopIteration as stop:  # The caller would take it for the end of the data.
            raise RuntimeError("The forward step raised StopIteration.") from stop
        refusal = next((scope.refusal for scope in prepared.scopes if scope.refusal), None)
        return self._sum_up(sums, refusal, flag(), outputs)

    def gradients_are_finite(self) -> bool:
        """On all ranks, as the optimizer would now take them."""
        norm = self._norm(self.backend.gradients_for_the_update())
        dist.all_reduce(norm)
        return bool(norm.isfinite())

    def allows_update(self, is_finite: bool, step: int) -> bool:
        self._left_out_in_a_row = 0 if is_finite else self._left_out_in_a_row + 1
        if self._left_out_in_a_row >= LEFT_OUT_IN_A_ROW:
            message = (
                f"The gradient was not finite in {LEFT_OUT_IN_A_ROW} steps in a row, up to step {step}. The weights "
                "are those from before. Lower the learning rate, or pass over that data with skip_steps."
            )
            raise on_every_rank(RuntimeError(message))
        if not is_finite:
            self.left_out += 1
            warnings.warn(f"Step {step}: the gradient is not finite, so the update is left out.", stacklevel=2)
        return is_finite

    def _prepare(self, step: TrainStep, items: Sequence[Sequence[object]], where: str, seed: int | None) -> Prepared:
        if step.error is not None or step.is_skipped:
            return Prepared(error=step.error)
        try:
            ahead = self._ahead.pop(step, None)
            bad_value, prepared = ahead or (self._checks.bad_value(step.batches, self.world.rank), None)
        except Exception as error:
            return Prepared(error=error)
        if bad_value:
            return Prepared(error=BatchError(f"{where}: {bad_value}"))
        return prepared or prepare(self.data_step, [*items] * (len(self.ranks) // len(items)), self.ranks, seed=seed)

    def _lend(self, opened: Opened) -> None:
        """Give the ranks that have never had a batch one for their fillers, and a peer that sends them its calls."""
        world, fillers = self.world, self.backend.fillers
        lender = next(dp for dp, count in enumerate(opened.counts) if count)
        borrows, lent = not opened.step.batches and fillers[0].microbatch is None, b""
        with world.together():
            if world.speaks_for_replica and world.rank.dp == lender:
                lent = pickle.dumps(opened.to_lend)
        lent, peers, who_borrows = max(world.gather(lent)), world.dp_peers(), world.gather(borrows)
        with world.together():
            if borrows:
                borrowed = prepare(self.data_step, [[pickle.loads(lent)]] * len(fillers), self.ranks, seed=0)
                if borrowed.error is not None:
                    raise borrowed.error
                for filler, (microbatch,) in zip(fillers, borrowed.by_chunk, strict=True):
                    filler.microbatch, filler.lender = microbatch, peers[lender]
        for filler in fillers if world.rank.dp == lender else ():
            filler.borrowers = [peer for peer in peers if who_borrows[peer]]

    def _sum_up(self, sums: list[Tensor], refusal: Exception | None, flag: bool, outputs: list[object]) -> Outcome:
        """One sum on the device carries the loss, and all that is known only after the schedule."""
        training = torch.is_grad_enabled()
        totals = to_device(torch.tensor([0, 0, 0, refusal is not None, flag], dtype=torch.float64), self.device)
        if sums and not self.world.rank.tp:  # TP peers hold the same loss
            totals[:2] = torch.stack([part.to(totals).reshape(()) for part in sums]).view(-1, 2).sum(0)
        if training:
            totals[2] = self._norm(self.backend.gradients())
        dist.all_reduce(totals)
        _, count, norm, is_refused, flag = totals.tolist()
        if is_refused:
            self.world.agree(refusal)
        scale = totals[1].reciprocal() if count > 0 else totals[1] * 0
        if training:
            self.backend.scale_gradients(scale.float())
        return Outcome((totals[0] * scale).float(), count, norm < float("inf"), outputs, bool(flag))

    def _norm(self, gradients: Iterable[Tensor | None]) -> Tensor:
        """It also overflows for a gradient whose square would, in Adam's second moment."""
        norms = [torch.linalg.vector_norm(one, dtype=torch.float32) for one in gradients if one is not None]
        return torch.stack(norms).sum() if norms else torch.zeros((), device=self.device)
