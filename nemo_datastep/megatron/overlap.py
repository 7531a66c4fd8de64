"""Reduce gradients over DP while the last microbatch's backward pass still runs.

megatron-core's own bookkeeping expects every step to give each parameter as many gradients as the first did, in the
same order on all ranks. A filler or a frozen parameter breaks that. So here all ranks begin their buckets in one fixed
order, each as early as it safely can, and what is left begins when the backward pass has ended.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from torch import nn

from nemo_datastep.megatron.chunks import Chunk, running_rank

LATE_GRADIENT = (
    "A parameter got another gradient after its reduction had begun, so the step is not applied. The forward step uses "
    "the weights more often than in earlier steps. Use them equally often in all, or turn recomputation off."
)


def is_safe(chunks: Sequence[Chunk]) -> bool:
    """Experts and multi-token prediction have collectives over DP of their own, which must not cross with these."""
    size = running_rank().topology
    return size.dp * size.cp > 1 and all(map(_is_a_dense_gpt, chunks))


def _is_a_dense_gpt(chunk: Chunk) -> bool:
    if type(chunk) is not GPTModel:
        return False
    config = chunk.config
    delays_gradients = config.defer_embedding_wgrad_compute or getattr(config, "delay_wgrad_compute", False)
    return not (config.num_moe_experts or config.mtp_num_layers or delays_gradients)


class Overlap:
    """It takes over the buckets of replicas that have `overlap_grad_reduce`.

    The schedule calls `begin_step` and `end_backward` in each step, and then refuses the step if `came_too_late`.
    """

    def __init__(self, replicas: Sequence[DistributedDataParallel]) -> None:
        # The backward pass ends in the last chunk first, and a chunk lists its buckets from the last layer on.
        self._buckets = [
            bucket
            for replica in reversed(replicas)
            for bucket in (*replica.bucket_groups, *replica.expert_parallel_bucket_groups)
        ]
        for bucket in self._buckets:
            bucket.register_grad_ready = functools.partial(self._note_gradient, bucket)
        self._waiting: deque[Any] = deque()
        self._all_gradients: Counter[nn.Parameter] = Counter()
        self._last_gradients: set[nn.Parameter] = set()
        # Whether each weight has so far got one gradient in each microbatch. It is `None` until a step has shown it.
        self._is_regular: bool | None = None
        self._has_fillers = False
        self._may_begin_early = False
        self._microbatches = 0
        self.came_too_late = False

    def begin_step(self, microbatches: int, has_fillers: bool) -> None:
        self._waiting = deque(self._buckets)
        self._all_gradients.clear()
        self._last_gradients.clear()
        self._microbatches, self._has_fillers = microbatches, has_fillers
        self._may_begin_early = bool(self._is_regular) and not has_fillers
        self.came_too_late = False

    def end_backward(self) -> None:
        while self._waiting:
            self._waiting.popleft().start_grad_sync()
        if not self._has_fillers:
            # A recomputed layer has a backward pass of its own, so a weight that is used twice gets two gradients.
            has_one_each = set(self._all_gradients.values()) <= {self._microbatches}
            self._is_regular = has_one_each and self._is_regular is not False

    def _note_gradient(self, bucket: Any, parameter: nn.Parameter, *_: object) -> None:
        self._all_gradients[parameter] += 1
        if not self._may_begin_early or not bucket.is_last_microbatch:
            return
        if parameter in self._last_gradients and bucket not in self._waiting:
            self.came_too_late = True
        self._last_gradients.add(parameter)
        while self._waiting and self._last_gradients.issuperset(self._waiting[0].params):
            self._waiting.popleft().start_grad_sync()
