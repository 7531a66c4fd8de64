"""Run a step's microbatches through megatron-core's schedules: no pipeline, 1F1B or interleaved."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.randomness import mix, run_seed
from nemo_datastep.feed.world import World
from nemo_datastep.megatron import compat, overlap, state
from nemo_datastep.megatron.adapt import adapt, check_chunks
from nemo_datastep.megatron.chunks import Chunk, buffers_of
from nemo_datastep.megatron.filler import StageFiller
from nemo_datastep.megatron.frozen import Frozen
from nemo_datastep.megatron.shapes import PipelineShapes, told_by_the_hosts
from nemo_datastep.megatron.tying import TiedEmbedding, freeze_all_copies, tie
from nemo_datastep.running.backend import Finish
from nemo_datastep.running.loss import no_loss
from nemo_datastep.running.microbatches import Forward, Microbatch, Prepared

_replicas: weakref.WeakKeyDictionary[Chunk, weakref.ref[DistributedDataParallel]] = weakref.WeakKeyDictionary()


def default_ddp_config(chunks: Sequence[Chunk], distributed_optimizer: bool = False) -> DistributedDataParallelConfig:
    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=distributed_optimizer,
        overlap_grad_reduce=overlap.is_safe(chunks),
    )


class Stage(nn.Module):
    """A chunk as the schedule sees it."""

    def __init__(self, chunk: Chunk, filler: StageFiller) -> None:
        super().__init__()
        self.module, self.config, self.filler = chunk, chunk.config, filler
        self.model_type = getattr(chunk, "model_type", ModelType.encoder_or_decoder)
        self.received: list[Tensor] = []

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.received = [tensor for tensor in tensors if tensor is not None]
        self.module.set_input_tensor(tensors)

    def set_is_first_microbatch(self) -> None:
        """The schedule calls this, so that FP8 layers cast their weights anew."""
        if hasattr(self.module, "set_is_first_microbatch"):
            self.module.set_is_first_microbatch()


class Schedule:
    """`ddp` is empty without a `ddp_config`, which spares the gradient buffers."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        step_cuts: bool,
        ddp_config: DistributedDataParallelConfig | None,
        frozen: Sequence[Frozen] = (),
    ) -> None:
        if ddp_config is not None and ddp_config.overlap_param_gather:
            raise ValueError("overlap_param_gather is not supported: nothing would start the gather.")
        on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        check_chunks(chunks, step_cuts)
        for chunk in chunks:
            adapt(chunk, self.device)
        self.ranks = [dataclasses.replace(state.rank_of(chunk), device=str(self.device)) for chunk in chunks]
        self.world, self.vocab_size = World(self.ranks[0]), getattr(chunks[0], "vocab_size", None)
        self.fillers = [StageFiller(chunk, self.world, self.device) for chunk in chunks]
        self.stages = [Stage(filler.model, filler) for filler in self.fillers]
        self._tied, self._size = tie(chunks, self.world), self.ranks[0].topology
        self._parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
        self._shapes = {training: PipelineShapes(chunks[0]) for training in (False, True)}
        if any(chunk in model.chunks for model in frozen for chunk in chunks):
            raise ValueError("Frozen(...) holds the trained model itself, so nothing would train. Load a second one.")
        self._copies = freeze_all_copies(chunks, self.world) if ddp_config and self._size.pp > 1 else []
        self._without_buffers = [parameter for parameter in self._parameters if not parameter.requires_grad]
        self._frozen = [(model, Schedule(model.chunks, step_cuts, None)) for model in frozen]
        if self._tied and ddp_config and ddp_config.use_distributed_optimizer:
            raise ValueError("The distributed optimizer does not serve multi-token prediction on a stage of its own.")
        self.ddp = [_replica_of(stage, ddp_config) for stage in self.stages] if ddp_config else []
        for replica in self.ddp:
            replica.broadcast_params()
        self._overlap = overlap.Overlap(self.ddp) if ddp_config and ddp_config.overlap_grad_reduce else None

    def _unserved_change(self) -> str | None:
        if any(parameter.requires_grad for parameter in self._without_buffers):
            return "A parameter was unfrozen after the run began, and has no gradient buffer."
        if not all(weight.requires_grad for weight in self._copies):
            return "An embedding that is tied across stages was frozen after the run began. Freeze it as it is built."
        return None

    def seed(self, step: int) -> None:
        rank = self.world.rank
        model_parallel_cuda_manual_seed(mix(run_seed(), "step", step, rank.pp, rank.cp, rank.dp) >> 1)

    def proposal(self, prepared: Prepared) -> list[int]:
        return self._shapes[torch.is_grad_enabled()].proposal(prepared)

    def gradients(self) -> Iterator[Tensor]:
        return (buffer.grad_data for buffer in buffers_of(self.ddp))

    def gradients_for_the_update(self) -> Iterator[Tensor | None]:
        return (_gradient_for_the_update(parameter) for parameter in self._parameters)

    def scale_gradients(self, scale: Tensor) -> None:
        for replica in self.ddp:
            replica.scale_gradients(scale)

    def run(self, prepared: Prepared, counts: list[int], maxima: list[int], forward: Forward, finish: Finish) -> None:
        """The gradients are left in each `main_grad`. Fillers take the slots that are left."""
        training, may_fill = torch.is_grad_enabled(), self._size.dp * self._size.vp > 1
        if training and not self.ddp:
            raise RuntimeError("This MegatronParallel has trainable=False. Call it under torch.no_grad().")
        for parameter in self._parameters if training else ():
            parameter.grad = None
        for replica in self.ddp if training else ():
            replica.zero_grad_buffer()
        if training and (change := self._unserved_change()):
            for scope in prepared.scopes:
                scope.refusal = LayoutError(change)
        for model, schedule in self._frozen:
            schedule._run_frozen(model, prepared, counts, self.fillers)
        slots, group = max(counts), self.stages[0].config.microbatch_group_size_per_vp_stage
        while self._size.vp > 1 and (slots < group or 0 < slots % group < self._size.pp):  # what interleaving demands
            slots += 1
        (shapes := self._shapes[training]).settle(maxima, idles=min(counts) < slots)
        no_count = torch.zeros((), dtype=torch.int, device=torch.cuda.current_device())  # `finish` does the counting

        def forward_step(queue: Iterator[Microbatch], model: nn.Module, *_: object) -> tuple[Tensor, object]:
            stage = model if isinstance(model, Stage) else model.module
            assert isinstance(stage, Stage)
            if (microbatch := next(queue, None)) is None:
                return stage.filler.run(forward, stage.received), lambda zero: (zero, no_count, None)
            with live.inside(microbatch.scope), stage.filler.learning_from(microbatch) if may_fill else nullcontext():
                output = forward(stage.module, microbatch)
                if microbatch.scope.rank.is_last:
                    output = finish(output, microbatch)
                elif not isinstance(output, Tensor) or output.ndim != 3:
                    raise TypeError("Before the last stage, return the chunk's [S, B, H] output as it is.")
                shapes.see(microbatch.scope, output)
            return output, lambda total: (total.sum(), no_count, None)

        overlapping = self._overlap if training else None
        if overlapping is not None:
            overlapping.begin_step(slots, has_fillers=counts[self.world.rank.dp] < slots)
        no_sync = [replica.no_sync for replica in self.ddp] if overlapping else [None]
        for stage in self.stages:
            stage.config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
            stage.config.finalize_model_grads_func = functools.partial(_reduce_gradients, self._tied, overlapping)
            stage.config.variable_seq_lengths = shapes.fixed is None
        length, rows = shapes.fixed or (1, 1)
        try:
            with told_by_the_hosts(self.world):
                get_forward_backward_func()(
                    forward_step_func=forward_step,
                    data_iterator=[iter(queue) for queue in prepared.by_chunk],
                    model=self.ddp if training else self.stages,
                    num_microbatches=slots,
                    seq_length=length,
                    micro_batch_size=rows,
                    forward_only=not training,
                )
        finally:
            for stage in self.stages:
                stage.config.variable_seq_lengths, stage.config.finalize_model_grads_func = True, None
        if overlapping is not None and overlapping.came_too_late:
            prepared.scopes[0].refusal = LayoutError(overlap.LATE_GRADIENT)

    @torch.no_grad()
    def _run_frozen(self, model: Frozen, prepared: Prepared, counts: list[int], fillers: list[StageFiller]) -> None:
        def keep(output: object, microbatch: Microbatch) -> Tensor:
            microbatch.scope.outputs[model] = output
            return no_loss(None)

        for own, other in zip(self.fillers, fillers, strict=True):
            own.microbatch = own.microbatch or other.microbatch
            own.lender, own.borrowers = other.lender, other.borrowers
        maxima = [0] * len(self.proposal(prepared))  # its stages tell each other their shapes
        self.run(prepared, counts, maxima, lambda chunk, microbatch: model.step(chunk, microbatch.batch), keep)
        for scope in prepared.scopes:
            scope.running = None


def _replica_of(stage: Stage, config: DistributedDataParallelConfig) -> DistributedDataParallel:
    """An earlier replica of the same chunk, as from an earlier fit, still has hooks that would take the gradients."""
    if (earlier := _replicas.get(stage.module)) is not None and (alive := earlier()) is not None:
        alive.param_to_bucket_group.clear()
    replica = DistributedDataParallel(stage.config, config, stage)
    _replicas[stage.module] = weakref.ref(replica)
    return replica


def _gradient_for_the_update(parameter: nn.Parameter) -> Tensor | None:
    stepped = getattr(parameter, "main_param", parameter)
    return getattr(parameter, "main_grad", None) if stepped is None or stepped.grad is None else stepped.grad


def _reduce_gradients(
    tied: TiedEmbedding | None,
    overlapping: overlap.Overlap | None,
    chunks: list[nn.Module],
    _count: Tensor,
    **options: object,
) -> None:
    if overlapping is not None:
        overlapping.end_backward()
    with compat.without_own_embedding_sum() if tied else nullcontext():
        # Given a count, megatron-core would read it on the host, and it takes whole numbers only.
        finalize_model_grads(chunks, None, **options)
    if tied:
        tied.sum_gradients()
