"""Run a step's microbatches through megatron-core's schedules: no pipeline, 1F1B or interleaved."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from nemo_datastep import live
from nemo_datastep.feed.world import World
from nemo_datastep.megatron import compat
from nemo_datastep.megatron.chunks import Chunk
from nemo_datastep.megatron.filler import Filler
from nemo_datastep.megatron.microbatches import Forward, Microbatch, Prepared
from nemo_datastep.megatron.shapes import PipelineShapes
from nemo_datastep.megatron.tying import TiedEmbedding, tie


class Stage(nn.Module):
    """A chunk as the schedule sees it."""

    def __init__(self, chunk: Chunk) -> None:
        super().__init__()
        self.module, self.config, self.filler = chunk, chunk.config, Filler(chunk)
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

    def __init__(self, chunks: Sequence[Chunk], world: World, ddp_config: DistributedDataParallelConfig | None) -> None:
        if ddp_config is not None and ddp_config.overlap_param_gather:
            raise ValueError("overlap_param_gather is not supported: nothing would start the gather.")
        self.stages, self._size, self._tied = (
            [Stage(chunk) for chunk in chunks],
            world.rank.topology,
            tie(chunks, world),
        )
        self.ddp = [DistributedDataParallel(s.config, ddp_config, s) for s in self.stages] if ddp_config else []
        for replica in self.ddp:
            replica.broadcast_params()

    def slots_for(self, microbatches: int) -> int:
        """The next number that interleaving allows."""
        slots, group = microbatches, self.stages[0].config.microbatch_group_size_per_vp_stage
        while self._size.vp > 1 and (slots < group or 0 < slots % group < self._size.pp):
            slots += 1
        return slots

    def run(
        self,
        prepared: Prepared,
        slots: int,
        shapes: PipelineShapes,
        forward: Forward,
        finish: Callable[[object, Microbatch], Tensor],
    ) -> None:
        """`finish` turns the last stage's output into the sum to derive. Fillers take the slots that are left."""
        training, may_fill = torch.is_grad_enabled(), self._size.dp * self._size.vp > 1
        no_count = torch.zeros((), dtype=torch.int, device=torch.cuda.current_device())  # `finish` does the counting

        def forward_step(queue: Iterator[Microbatch], model: nn.Module, *_: object) -> tuple[Tensor, object]:
            stage = model if isinstance(model, Stage) else model.module
            assert isinstance(stage, Stage)
            if (microbatch := next(queue, None)) is None:
                return stage.filler.run(forward, stage.received), lambda zero: (zero, no_count, None)
            with live.inside(microbatch.scope), stage.filler.learning_from(microbatch) if may_fill else nullcontext():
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

        overlaps = training and self.ddp[0].ddp_config.overlap_grad_reduce
        no_sync = [replica.no_sync for replica in self.ddp] if overlaps else [None]
        for stage in self.stages:
            stage.config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
            stage.config.finalize_model_grads_func = functools.partial(_reduce_gradients, self._tied)
            stage.config.variable_seq_lengths = shapes.fixed is None
        length, rows = shapes.fixed or (1, 1)
        try:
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


def _reduce_gradients(tied: TiedEmbedding | None, chunks: list[nn.Module], _count: Tensor, **options: object) -> None:
    with compat.without_own_embedding_sum() if tied else nullcontext():
        # Given a count, megatron-core would read it on the host, and it takes whole numbers only.
        finalize_model_grads(chunks, None, **options)
    if tied:
        tied.sum_gradients()
