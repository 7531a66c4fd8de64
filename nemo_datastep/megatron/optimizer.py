"""The user's optimizer inside megatron-core's. Schedulers go on working on the inner one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from nemo_datastep.megatron import state
from nemo_datastep.megatron.chunks import buffers_of, running_rank

_CLIPPING_EPSILON = 1e-6  # as in torch


class Part(NamedTuple):
    """A trained parameter, and the tensor that is stepped for it: itself, a master copy, or a flat slice of either.

    span, among: with the distributed optimizer, this rank's slice, and the ranks that have the others.
    """

    parameter: nn.Parameter
    group: int
    stepped: Tensor | None
    span: slice | None = None
    among: dist.ProcessGroup | None = None

    @property
    def has_master(self) -> bool:
        return self.parameter.dtype is not torch.float32

    def own(self, whole: Tensor) -> Tensor:
        return whole if self.span is None else whole.view(-1)[self.span]

    @property
    def gradient(self) -> Tensor:
        return vars(self.parameter)["main_grad"]

    def join_gradient(self) -> None:
        """Outside its slice, a rank holds only its own microbatches' gradient."""
        if self.span is not None:
            flat = self.gradient.view(-1)
            flat[: self.span.start or 0], flat[self.span.stop :] = 0, 0
            dist.all_reduce(flat, group=self.among)

    def show_gradient(self) -> None:
        self.parameter.grad = alias = self.parameter.detach()
        alias.data = self.gradient  # torch refuses to assign a gradient of another dtype


class Updater:
    def __init__(self, optimizer: torch.optim.Optimizer, ddp: Sequence[DistributedDataParallel], bf16: bool) -> None:
        self.optimizer, self.is_distributed = optimizer, ddp[0].ddp_config.use_distributed_optimizer
        self._shown: list[Part] = []
        self._device = next(ddp[0].parameters()).device
        group_of = {
            p: at for at, group in enumerate(optimizer.param_groups) for p in group["params"] if p.requires_grad
        }
        dtype = torch.bfloat16 if bf16 else torch.float32
        config = megatron.OptimizerConfig(
            bf16=bf16, params_dtype=dtype, clip_grad=0.0, use_distributed_optimizer=self.is_distributed
        )
        trained = [p for replica in ddp for p in replica.parameters() if p in group_of]
        if self.is_distributed:
            self._outer = _distributed(optimizer, ddp, config)
            self.parts = self._slices(trained, group_of, ddp)
            return
        if bf16:
            self._outer = megatron.Float16OptimizerWithFloat16Params(optimizer, config, None, None)
        else:
            self._outer = megatron.FP32Optimizer(optimizer, config, None)
        self.parts = [Part(p, group_of[p], p.main_param if p.dtype is torch.bfloat16 else p) for p in trained]

    def take_gradients(self, show: bool) -> None:
        """`show` also gives each parameter its whole fp32 gradient, in the memory that the update reads."""
        self._outer.prepare_grads()
        for part in self.parts:
            if not part.parameter.requires_grad and part.stepped is not None:
                part.stepped.grad = None  # with zeros, momentum and weight decay would go on moving it
        trained = (part for part in self.parts if show and part.parameter.requires_grad)
        self._shown = [part for part in trained if part.stepped is not part.parameter]
        for part in self._shown:
            part.join_gradient()
            part.show_gradient()

    @torch.no_grad()
    def take_replaced_gradients(self) -> None:
        for part in self._shown:
            if (gradient := part.parameter.grad) is None and part.stepped is not None:
                part.stepped.grad = None
            elif gradient is not None and gradient.data_ptr() != part.gradient.data_ptr():
                part.gradient.copy_(gradient)
                part.show_gradient()

    @functools.cached_property
    def _slice_ids(self) -> set[int]:
        return {id(part.stepped) for part in self.parts if part.span is not None}

    def are_partial(self, tensors: Sequence[Tensor]) -> bool:
        """Whether other ranks hold what one process would have among these."""
        size = running_rank().topology
        is_cut = size.tp > 1 and any(getattr(tensor, "tensor_model_parallel", False) for tensor in tensors)
        return (
            is_cut
            or (size.pp * state.expert_size() > 1 and len(tensors) > 1)
            or not self._slice_ids.isdisjoint(map(id, tensors))
        )

    def clip(self, most: float) -> None:
        """By the norm of the whole model, in which every value counts once."""
        gradients = {
            part.parameter: part.stepped.grad
            for part in self.parts
            if part.stepped is not None and part.stepped.grad is not None
        }
        counted = [one for one in gradients if param_is_not_shared(one) and param_is_not_tensor_parallel_duplicate(one)]
        # Not megatron-core's own clipping, which without Apex reads each tensor's norm on the host.
        squares = []
        for is_dense, group in state.groups_of_a_whole_model(self.is_distributed):
            of_the_kind = [gradients[one] for one in counted if is_dense in (None, getattr(one, "allreduce", True))]
            square = get_total_norm(of_the_kind).square() if of_the_kind else torch.zeros((), device=self._device)
            dist.all_reduce(square, group=group)
            squares.append(square)
        norm = torch.stack(squares).sum().sqrt()
        if gradients:
            torch._foreach_mul_(list(gradients.values()), (most / (norm + _CLIPPING_EPSILON)).clamp(max=1.0))

    @torch.no_grad()
    def step(self) -> None:
        """First take over weights that were set since the last update, which would otherwise put the old ones back.

        No counter shows a write to `.data`, so the values are compared, on the device and without a wait.
        """
        for part in self.parts:
            # A quantized parameter never equals its master.
            if part.has_master and (master := part.stepped) is not None and type(part.parameter) is nn.Parameter:
                weights = part.own(part.parameter)
                torch.where(master.to(weights.dtype) == weights, master, weights, out=master)
        self._outer.step_with_ready_grads()

    def _slices(
        self, trained: list[nn.Parameter], group_of: dict[nn.Parameter, int], ddp: Sequence[DistributedDataParallel]
    ) -> list[Part]:
        outer = self._outer
        stepped: dict[nn.Parameter, Tensor] = {}
        for wholes, slices in (
            *zip(outer.model_fp32_groups, outer.shard_fp32_groups, strict=True),
            *zip(outer.model_float16_groups, outer.shard_fp32_from_float16_groups, strict=True),
        ):
            stepped |= dict(zip(wholes, slices, strict=True))
        among = {p: buffer.data_parallel_group for buffer in buffers_of(ddp) for p in buffer.params}
        spans = {p: outer._get_model_param_range_map(p)["param"] for p in stepped}
        return [
            Part(
                p,
                group_of[p],
                stepped.get(p),
                slice(spans[p].start, spans[p].end) if p in spans else slice(0),
                among[p],
            )
            for p in trained
        ]


@torch.no_grad()  # or the slices would be no leaves
def _distributed(
    optimizer: torch.optim.Optimizer, ddp: Sequence[DistributedDataParallel], config: megatron.OptimizerConfig
) -> DistributedOptimizer:
    """One for dense and expert parameters together, since each buffer knows the ranks that it is divided among."""
    if type(optimizer) is not torch.optim.AdamW:
        raise ValueError(f"distributed_optimizer=True serves torch.optim.AdamW, and not {type(optimizer).__name__}.")
    for group in optimizer.param_groups:
        group.pop("param_names", None)  # they would no longer fit
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in (item for replica in ddp for item in replica.module.module.named_parameters()):
        if parameter.requires_grad and parameter not in given:
            raise ValueError(
                f"distributed_optimizer=True needs '{name}' in the optimizer, or with requires_grad=False."
            )
    return DistributedOptimizer(
        optimizer,
        config,
        None,
        None,
        model_chunks=list(ddp),
        per_model_buffers=dict(enumerate([buffer] for buffer in buffers_of(ddp))),
        data_parallel_group=state.dp_cp_group(),
        data_parallel_group_gloo=None,
        data_parallel_group_idx=0,
        distributed_optimizer_instance_id=0,
    )
