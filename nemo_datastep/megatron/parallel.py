"""`MegatronParallel`: a model's chunks, run by megatron-core's own schedules."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.errors import BatchError
from nemo_datastep.feed.checks import Checks
from nemo_datastep.feed.holding import detached
from nemo_datastep.feed.peers import on_every_rank
from nemo_datastep.feed.randomness import OwnRandomness, mix, run_seed
from nemo_datastep.megatron import compat, state
from nemo_datastep.megatron.adapt import adapt, check_chunks
from nemo_datastep.megatron.chunks import as_list
from nemo_datastep.megatron.gpt import gpt_forward_step
from nemo_datastep.megatron.loss import no_loss, token_loss
from nemo_datastep.megatron.microbatches import DataStepFn, Microbatch, Prepared, prepare
from nemo_datastep.megatron.moe import routers_of
from nemo_datastep.megatron.shapes import PipelineShapes
from nemo_datastep.megatron.tying import TiedEmbedding, tie
from nemo_datastep.step.data_step import default_data_step, unwrap
from nemo_datastep.step.share import refuse

Data = Iterator[Any] | Sequence[Iterator[Any]]
Forward = Callable[[nn.Module, Microbatch], Any]


class MegatronParallel(nn.Module):
    """Runs one step of microbatches through this process's chunks: no pipeline, 1F1B or interleaved.

    data_step(dataloader_iter): this rank's share of the next batch.
    forward_step(chunk, batch): activations; on the last stage, whatever `loss` takes.
    loss(output, batch): (sum, count). The step's loss is the sum of sums over the sum of counts.
    checks: what is checked in the batches.

    It sets what it relies on in the chunks' config: per-token loss, and stages that tell each other
    their shapes. `trainable=False` spares the gradient buffers. `ddp` holds the chunks as
    megatron-core's `get_megatron_optimizer` takes them.
    """

    def __init__(
        self,
        chunks: nn.Module | Sequence[nn.Module],
        *,
        data_step: DataStepFn = default_data_step,
        forward_step: Callable[[Any, Any], Any] = gpt_forward_step,
        loss: Callable[[Any, Any], tuple[Tensor, Tensor]] = token_loss,
        checks: Checks | None = None,
        ddp_config: Any = None,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        self.chunks = nn.ModuleList(as_list(chunks))
        self.data_step, self.forward_step, self.loss = data_step, forward_step, loss
        on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        check_chunks(list(self.chunks), step_cuts=getattr(data_step, "split", "zigzag") is not None)
        for chunk in self.chunks:
            adapt(chunk, self.device)
        stages = [_Stage(chunk) for chunk in self.chunks]
        self.ranks = [dataclasses.replace(state.rank_of(c), device=str(self.device)) for c in self.chunks]
        self._peers, self._stages, self._runs = state.world_peers(), stages, 0
        self._tied = tie(list(self.chunks), self._peers)
        self._shapes = {training: PipelineShapes(self.chunks[0]) for training in (False, True)}
        # These routers cannot be told of padding, and refuse it.
        self._may_refuse = not compat.ROUTER_TAKES_PADDING and any(map(routers_of, self.chunks))
        checks = checks or Checks()
        vocab_size = checks.vocab_size or getattr(self.chunks[0], "vocab_size", None)
        self.checks, self._calls = dataclasses.replace(checks, vocab_size=vocab_size), 0
        # On the CPU, dropout draws from the generator that shuffles the data, and each stage by another amount.
        rank = self.ranks[0]
        own = OwnRandomness(mix(run_seed(), "dropout", rank.pp, rank.cp, rank.dp), watched=False)
        self._randomness = nullcontext() if on_gpu else own
        self.ddp = [_replicate(stage, ddp_config) for stage in stages] if trainable else []

    def forward(self, data: Data, microbatches: int = 1) -> Tensor:
        """Run up to `microbatches` batches from one iterator, or from one for each chunk.

        Returns the mean loss over all ranks' valid tokens, on every rank. Unless gradients are off, its
        gradient replaces each parameter's `.grad`. Raises `StopIteration` once no rank has a batch left.
        """
        prepared = self._fetch(data, microbatches)
        with self._randomness:
            loss, _ = self.run(prepared, self._call_forward_step)
        if torch.is_grad_enabled() and not self.ddp[0].ddp_config.use_distributed_optimizer:
            for parameter in self.parameters():
                if parameter.requires_grad:
                    parameter.grad = parameter.main_grad.to(parameter.dtype)  # type: ignore[attr-defined]
        return loss

    def predict(self, data: Data, microbatches: int = 1) -> list[Any]:
        """What `forward_step` returns for each microbatch on the last stage; an empty list elsewhere."""
        prepared = self._fetch(data, microbatches)
        with self._randomness:
            return self.collect(prepared, self._call_forward_step)

    def run(self, prepared: Prepared, forward: Forward) -> tuple[Tensor, Tensor]:
        """The mean loss and the count behind it, leaving the mean's gradient in each `main_grad`."""
        training = torch.is_grad_enabled()
        if training and not self.ddp:
            raise RuntimeError("This MegatronParallel has trainable=False. Call it under torch.no_grad().")
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)

        def weigh(output: Any, microbatch: Microbatch) -> Tensor:
            try:
                total, count = self.loss(output, microbatch.batch)
            except BatchError as error:  # the earlier stages wait for a gradient
                refuse(str(error))
                return no_loss(output)
            totals[0] += total.detach()
            totals[1] += count
            return total

        if training:
            self.zero_grad(set_to_none=True)
            for replica in self.ddp:
                replica.zero_grad_buffer()
        self._schedule(prepared, forward, weigh, training)
        if self.ranks[0].tp:  # TP peers hold the same loss
            totals.zero_()
        dist.all_reduce(totals)
        scale = torch.where(totals[1] > 0, 1 / totals[1], 0)
        if training:
            for replica in self.ddp:
                replica.scale_gradients(scale.float())
        return (totals[0] * scale).float(), totals[1]

    @torch.no_grad()
    def collect(self, prepared: Prepared, forward: Forward) -> list[Any]:
        outputs = []

        def keep(output: Any, _: Microbatch) -> Tensor:
            outputs.append(output)
            return torch.zeros((), device=self.device)

        self._schedule(prepared, forward, keep, training=False)
        return outputs

    def _call_forward_step(self, chunk: nn.Module, microbatch: Microbatch) -> Any:
        return self.forward_step(chunk, microbatch.batch)

    def _fetch(self, data: Data, microbatches: int) -> Prepared:
        iterators = list(data) if isinstance(data, (list, tuple)) else [data]
        if not all(isinstance(one, Iterator) for one in iterators) or len(iterators) not in (1, len(self.chunks)):
            raise TypeError("Pass an iterator, model(iter(loader), microbatches=4), or a list with one for each chunk.")
        if microbatches < 1:
            raise ValueError(f"microbatches must be 1 or more, not {microbatches}.")
        error, where = None, f"Step {self._calls}"
        try:
            items = [[detached(item) for item in itertools.islice(iterator, microbatches)] for iterator in iterators]
            if len(set(map(len, items))) > 1:
                raise BatchError("The chunks' iterators ended at different points. Each must yield every microbatch.")
            batches = [unwrap(item) for item in items[0]]
            if bad_value := self.checks.bad_value(batches, self.ranks[0]):
                raise BatchError(f"{where}: {bad_value}")
        except Exception as raised:
            error = raised
        self._calls += 1
        if self.checks.every_step or self._calls <= self.checks.steps:
            self._peers.agree(error)
            self.checks.compare_ranks(batches, {}, where, self.ranks[0], self._peers)
        if error is not None:
            return Prepared(error=error)
        return prepare(self.data_step, items * (len(self.chunks) // len(items)), self.ranks)

    def _agree_on_slots(self, prepared: Prepared, shapes: PipelineShapes) -> tuple[int, bool]:
        """How many microbatches the schedule runs, and whether it may refuse one. No rank enters it unless all do."""
        size, mine = self.ranks[0].topology, len(prepared.by_chunk[0]) if prepared.by_chunk else 0
        most, negated_least = [0] * size.dp, [-(2**31)] * size.dp
        most[self.ranks[0].dp], negated_least[self.ranks[0].dp] = mine, -mine
        # A mistake in the forward step shows in the first run.
        known = (known for scope in prepared.scopes for known in scope.carried or ())
        doubts = not self._runs or self._may_refuse or any(one.may_be_refused for one in known)
        proposal = shapes.proposal(prepared)
        any_doubts, *numbers = self._peers.agree(prepared.error, doubts, *proposal, *most, *negated_least)
        maxima, counts = numbers[: len(proposal)], numbers[len(proposal) :]
        if counts[: size.dp] != [-count for count in counts[size.dp :]]:
            message = "TP, PP and CP peers have different numbers of microbatches. Shard the data by DP rank only."
            raise on_every_rank(BatchError(message))
        if not (slots := max(counts)):
            raise StopIteration
        group = self._stages[0].config.microbatch_group_size_per_vp_stage
        while size.vp > 1 and (slots < group or 0 < slots % group < size.pp):  # what interleaving demands
            slots += 1
        shapes.settle(maxima, idles=min(counts[: size.dp]) < slots)
        return slots, bool(any_doubts)

    def _schedule(
        self, prepared: Prepared, forward: Forward, finish: Callable[[Any, Microbatch], Tensor], training: bool
    ) -> None:
        shapes = self._shapes[training]
        slots, doubts = self._agree_on_slots(prepared, shapes)
        for scope in prepared.scopes:
            scope.defers = doubts
        prepared.wait()
        no_count = torch.zeros((), dtype=torch.int, device=self.device)  # `run` does the counting

        def forward_step(queue: Iterator[Microbatch], model: Any, *_: Any) -> tuple[Tensor, Any]:
            stage = model if isinstance(model, _Stage) else model.module
            if (microbatch := next(queue, None)) is None:
                output = stage.idle()
            else:
                with live.inside(microbatch.scope):
                    try:
                        output = forward(stage.module, microbatch)
                    except StopIteration as stop:
                        raise RuntimeError("The forward step raised StopIteration.") from stop
                    if microbatch.scope.rank.is_last:
                        output = finish(output, microbatch)
                    elif not isinstance(output, Tensor) or output.ndim != 3:
                        raise TypeError("Before the last stage, return the chunk's [S, B, H] output as it is.")
                    shapes.see(microbatch.scope, output)
            return output, lambda total: (total.sum(), no_count, None)

        models = self.ddp if training else self._stages
        for stage in self._stages:
            overlaps = training and self.ddp[0].ddp_config.overlap_grad_reduce
            no_sync = [replica.no_sync for replica in self.ddp] if overlaps else [None]
            stage.config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
            stage.config.finalize_model_grads_func = functools.partial(_reduce_gradients, self._tied)
            stage.config.variable_seq_lengths = shapes.fixed is None
        length, rows = shapes.fixed or (1, 1)
        try:
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(queue) for queue in prepared.by_chunk],
                model=models,
                num_microbatches=slots,
                seq_length=length,
                micro_batch_size=rows,
                forward_only=not training,
            )
        finally:
            for stage in self._stages:
                stage.config.variable_seq_lengths, stage.config.finalize_model_grads_func = True, None
        self._runs += 1
        if doubts:
            self._peers.agree(next((scope.refusal for scope in prepared.scopes if scope.refusal), None))


class _Stage(nn.Module):
    """A chunk as the schedule sees it, able to sit out a turn when its DP rank has run short."""

    def __init__(self, chunk: Any) -> None:
        super().__init__()
        self.module, self.config = chunk, chunk.config
        self.model_type = getattr(chunk, "model_type", ModelType.encoder_or_decoder)
        self._received: list[Tensor] = []

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self._received = [tensor for tensor in tensors if tensor is not None]
        self.module.set_input_tensor(tensors)

    def set_is_first_microbatch(self) -> None:
        """The schedule calls this, so that FP8 layers cast their weights anew."""
        if hasattr(self.module, "set_is_first_microbatch"):
            self.module.set_is_first_microbatch()

    def idle(self) -> Tensor:
        """A zero that gives every input and parameter a zero gradient. The model is not run."""
        touched = [*self._received, *(p for p in self.parameters() if p.requires_grad)]
        zero = torch.zeros(1, 1, 1, dtype=self.config.pipeline_dtype, device=torch.cuda.current_device())
        return sum((tensor.flatten()[:0].sum().to(zero.dtype) for tensor in touched), zero)


def _reduce_gradients(tied: TiedEmbedding | None, chunks: list[Any], _count: Any, **options: Any) -> None:
    with compat.without_own_embedding_sum() if tied else nullcontext():
        # Given a count, megatron-core would wait for the GPU to read it, and it takes whole numbers only.
        finalize_model_grads(chunks, None, **options)
    if tied:
        tied.sum_gradients()


def _replicate(stage: _Stage, ddp_config: Any) -> Any:
    ddp_config = ddp_config or DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    if ddp_config.overlap_param_gather:
        raise ValueError("overlap_param_gather is not supported: a rank that sits out would never gather.")
    replica = DistributedDataParallel(stage.config, ddp_config, stage)
    replica.broadcast_params()
    return replica
