"""What differs between the megatron-core releases that are supported (0.15 to 0.21)."""

from __future__ import annotations

import functools
import importlib
import inspect
import multiprocessing.dummy
import queue
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch.distributed as dist
from megatron import core
from torch import Tensor

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.router import TopKRouter

_RELEASE = tuple(map(int, core.__version__.split(".")[:2]))
ROUTER_TAKES_PADDING = _RELEASE >= (0, 16)

# The globals of `parallel_state` behind the DP getters. 0.21 reads the second of each pair.
DP_GROUPS = ("_DATA_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP_WITH_GTP_REMAT")
DP_CP_GROUPS = ("_DATA_PARALLEL_GROUP_WITH_CP", "_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT")

# All of `GPTModel` that runs between its last layer and its loss.
METHODS_AROUND_THE_HEAD = ("forward", "_postprocess", "compute_language_model_loss")


def logit_scaling(model: Any) -> Callable[[Tensor], Tensor] | None:
    """Later releases scale the logits for muP."""
    return model._scale_logits if getattr(model.config, "use_mup", False) else None


def saving_in_this_process() -> AbstractContextManager[Any]:
    """Give 0.16's checkpoint writer threads in place of processes, which a blocking save does not need.

    One of its processes would run the user's script again, and it waits for ever if another is killed.
    """
    try:
        writer = importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
    except ModuleNotFoundError:
        return nullcontext()
    if not hasattr(writer.FileSystemWriterAsync, "write_preloaded_data_multiproc"):
        return nullcontext()
    threads = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    return patch.multiple(writer, _get_write_results_queue=queue.Queue, mp=threads)


def forget_rotary_embeddings() -> None:
    """megatron-core caches their results by class, which keeps each one alive, and with it its CP group."""
    from megatron.core.models.common import embeddings

    for kind in (embeddings.RotaryEmbedding, embeddings.YarnRotaryEmbedding):
        for method in vars(kind).values():
            if hasattr(method, "cache_clear"):
                method.cache_clear()


def token_multiple(config: TransformerConfig) -> int:
    """What the matrix kernels of a low-precision recipe need a rank's number of tokens to be a multiple of."""
    if getattr(config, "fp8", None):
        return importlib.import_module("megatron.core.fp8_utils").get_fp8_align_size(config.fp8_recipe)
    if getattr(config, "fp4", None):
        align_size = getattr(importlib.import_module("megatron.core.fp4_utils"), "get_fp4_align_size", None)
        return align_size(config.fp4_recipe) if align_size else 128
    return 1


def without_own_embedding_sum() -> AbstractContextManager[Any]:
    """Keep `finalize_model_grads` from adding up the first and last stage's embedding gradients."""
    module = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    return patch.object(module, "_allreduce_word_embedding_grads", lambda *_, **__: None)


def leaving_standalone_mtp_untied() -> AbstractContextManager[Any]:
    """With MTP on a stage of its own, keep the build from adding an untied output layer to the embedding."""
    model = importlib.import_module("megatron.core.models.common.language_module.language_module").LanguageModule
    in_group = model._is_in_embd_group
    return patch.object(
        model, "_is_in_embd_group", lambda self: not getattr(self.config, "mtp_standalone", False) and in_group(self)
    )


def gating_without_transformer_engine() -> None:
    """0.16 looks this name up whether or not it could import it."""
    vars(importlib.import_module("megatron.core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)


@functools.cache
def mend_packed_rope(places: Callable[[Tensor, int, int, int], Tensor]) -> None:
    """Until it was told the longest length, unfused RoPE read the boundaries on the host, in every layer."""
    module: Any = importlib.import_module("megatron.core.models.common.embeddings.rope_utils")
    if "max_seqlen" in inspect.signature(module._apply_rotary_pos_emb_thd).parameters:
        return

    def rotate(
        t: Tensor, cu_seqlens: Tensor, freqs: Tensor, *, cp_group: dist.ProcessGroup, **options: object
    ) -> Tensor:
        own = freqs[places(cu_seqlens, len(freqs), cp_group.size(), cp_group.rank())]
        return module._apply_rotary_pos_emb_bshd(t.unsqueeze(1), own, **options).squeeze(1)

    module._apply_rotary_pos_emb_thd = rotate


def mend_router(router: TopKRouter) -> None:
    """Before 0.20, a router's losses shrink as CP and TP grow, and its expert bias fails on padding."""
    gating_without_transformer_engine()
    mends: dict[str, Callable[..., object]] = {}
    if router.is_aux_loss_enabled() and _RELEASE < (0, 20):
        mends["routing"] = _route
    if router.tp_cp_group.size() > 1 and _RELEASE < (0, 19):
        mends["apply_z_loss"] = _apply_z_loss
    if ROUTER_TAKES_PADDING and _RELEASE < (0, 20):
        mends["_apply_expert_bias"] = _count_tokens_per_expert
    if not ROUTER_TAKES_PADDING and router.get_aux_loss_coeff("global_aux_loss"):
        mends["_apply_global_aux_loss"] = _apply_global_aux_loss
    for name, mend in mends.items():
        setattr(router, name, functools.partial(mend, router))


@contextmanager
def uncounted(router: TopKRouter) -> Iterator[None]:
    """Route without a loss or a statistic. The global balance loss still meets the other DP ranks, with no tokens."""

    def unchanged(tensor: Tensor, *_: object, **__: object) -> Tensor:
        return tensor

    def meet(probs: Tensor, scores: Tensor, routing_map: Tensor, **options: object) -> Tensor:
        with patch.object(router, "attach_and_log_load_balancing_loss", unchanged):
            return type(router)._apply_global_aux_loss(router, probs, scores, routing_map & False, **options)

    losses: dict[str, Any] = dict.fromkeys(("_apply_aux_loss", "_apply_seq_aux_loss", "apply_z_loss"), unchanged)
    counts = router.local_tokens_per_expert
    before = None if counts is None else counts.clone()
    with patch.multiple(router, _apply_global_aux_loss=meet, **losses):
        yield
    if before is not None:
        counts.copy_(before)


def without_nan_in_the_mtp_log() -> AbstractContextManager[Any]:
    """0.16 logs 0 / 0 for a microbatch without targets."""
    helper = importlib.import_module("megatron.core.transformer.multi_token_prediction").MTPLossLoggingHelper
    if (save := getattr(helper, "save_loss_to_tracker", None)) is None:
        return nullcontext()
    return patch.object(helper, "save_loss_to_tracker", lambda loss, *a, **k: save(loss.nan_to_num(), *a, **k))


def _route(router: TopKRouter, logits: Tensor, **options: Tensor | None) -> object:
    """A rank holds its part of the whole rows' balance loss, which must weigh as much as all their tokens.

    The router's own count is of its rank alone or, given a mask, of all the ranks that it reduces over.
    """
    mask, (length, rows) = options.get("padding_mask"), logits.shape[:2]
    tokens: Tensor | int = length * rows * router.tp_cp_group.size()
    if mask is not None:
        dist.all_reduce(tokens := (~mask).sum(), group=router.tp_cp_group)

    def attach(probs: Tensor, coeff: float, loss: Tensor, name: str, *args: object, **kwargs: object) -> Tensor:
        weight = tokens / rows if name.startswith("seq_") and ROUTER_TAKES_PADDING else tokens  # as on one rank
        own = type(router).attach_and_log_load_balancing_loss
        with patch.object(router, "calculate_per_token_loss", False):
            return own(router, probs, coeff * weight, loss * weight, name, *args, **kwargs)  # it logs loss / coeff

    with patch.object(router, "attach_and_log_load_balancing_loss", attach):
        return type(router).routing(router, logits, **options)


def _apply_z_loss(router: TopKRouter, *args: object, **kwargs: object) -> Tensor:
    # It divides by the number of ranks, as a mean over them would need. Ours is a sum.
    coeff = router.config.moe_z_loss_coeff
    with patch.object(router.config, "moe_z_loss_coeff", coeff and coeff * router.tp_cp_group.size()):
        return type(router).apply_z_loss(router, *args, **kwargs)


def _apply_global_aux_loss(router: TopKRouter, *args: Tensor) -> Tensor:
    # It takes every DP rank to have as many tokens as this one, though it has just counted them.
    module = importlib.import_module("megatron.core.transformer.moe.router")
    balance_loss, before = module.switch_load_balancing_loss_func, router.global_tokens_per_expert.sum()

    def with_the_count(**options: object) -> Tensor:
        tokens = int(router.global_tokens_per_expert.sum() - before) // router.topk
        return balance_loss(**options | {"total_num_tokens": tokens})

    with patch.object(module, "switch_load_balancing_loss_func", with_the_count):
        return type(router)._apply_global_aux_loss(router, *args)


def _count_tokens_per_expert(router: TopKRouter, routing_map: Tensor, padding_mask: Tensor | None = None) -> None:
    type(router)._apply_expert_bias(
        router, routing_map if padding_mask is None else routing_map & ~padding_mask[:, None]
    )
