"""A parallel layout, and one place in it, as plain values."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from nemo_datastep.errors import LayoutError

_AXES = ("tp", "pp", "cp", "dp", "vp")


@dataclass(frozen=True)
class Topology:
    """The sizes of tensor, pipeline, context, data and virtual pipeline parallelism.

    `mtp_stage` is the stage that holds multi-token prediction, counted as `Rank.stage` is.
    `fixed_shapes` says that the pipeline was told its shapes before it saw the batch, as NeMo does.
    The step then refuses to pad or merge rows, since the next stage would wait for another shape.
    `token_multiple` is what each rank's number of tokens must be a multiple of, such as 16 for FP8.
    `ep` is over how many of the DP and CP ranks the experts are spread. It adds no ranks, and changes no batch.
    """

    tp: int = 1
    pp: int = 1
    cp: int = 1
    dp: int = 1
    vp: int = 1
    sequence_parallel: bool = False
    mtp_stage: int | None = None
    fixed_shapes: bool = False
    token_multiple: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        for axis in (*_AXES, "token_multiple", "ep"):
            size = getattr(self, axis)
            if not isinstance(size, int) or size < 1:
                raise LayoutError(f"{axis} must be a whole number of 1 or more, not {size!r}.")
        if self.vp > 1 and self.pp == 1:
            raise LayoutError(f"vp={self.vp} interleaves pipeline stages, so it needs pp=2 or more.")
        if self.mtp_stage is not None and self.mtp_stage not in range(self.stages):
            raise LayoutError(f"mtp_stage={self.mtp_stage!r}, but the stages are 0 to {self.stages - 1}.")

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.cp * self.dp

    @property
    def stages(self) -> int:
        return self.pp * self.vp

    def rank(
        self, *, tp: int = 0, pp: int = 0, cp: int = 0, dp: int = 0, vp: int = 0, device: str | None = None
    ) -> Rank:
        return Rank(self, tp=tp, pp=pp, cp=cp, dp=dp, vp=vp, device=device)

    def ranks(self) -> list[Rank]:
        """Every rank in megatron-core's order, once for each of its virtual chunks."""
        grid = itertools.product(*map(range, (self.pp, self.dp, self.cp, self.tp, self.vp)))
        return [self.rank(tp=tp, pp=pp, cp=cp, dp=dp, vp=vp) for pp, dp, cp, tp, vp in grid]


@dataclass(frozen=True)
class Rank:
    """One model chunk on one process.

    `device` is where its batches go. `None` means the current CUDA device, and no move without CUDA.
    """

    topology: Topology = Topology()
    tp: int = 0
    pp: int = 0
    cp: int = 0
    dp: int = 0
    vp: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        for axis in _AXES:
            index, size = getattr(self, axis), getattr(self.topology, axis)
            if not isinstance(index, int) or not 0 <= index < size:
                raise LayoutError(f"There is no rank {axis}={index!r} in a topology with {axis}={size}.")

    def __hash__(self) -> int:
        # The step looks its plan up by rank in every call, and hashing the topology too would cost more.
        return hash((self.pp, self.cp, self.vp))

    @property
    def stage(self) -> int:
        """The chunk's place in the model: a microbatch passes all processes once per virtual chunk."""
        return self.vp * self.topology.pp + self.pp

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.topology.stages - 1

    @property
    def has_mtp(self) -> bool:
        return self.stage == self.topology.mtp_stage

    def __str__(self) -> str:
        split = [f"{axis}={getattr(self, axis)}" for axis in _AXES if getattr(self.topology, axis) > 1]
        return " ".join(split) or "single"
