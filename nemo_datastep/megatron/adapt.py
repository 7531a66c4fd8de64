"""Check that chunks fit the run, and set in them what `MegatronParallel` relies on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from nemo_datastep.errors import LayoutError
from nemo_datastep.megatron import head, moe, state
from nemo_datastep.megatron.chunks import Chunk, running_rank
from nemo_datastep.megatron.gpt import check_labels
from nemo_datastep.transformers.attention import check_attends_over_cp

ASKED_VARIABLE = "_built_with_variable_seq_lengths"
_ADAPTED = "_adapted_for_megatron_parallel"


def check_chunks(chunks: Sequence[Chunk], step_cuts: bool) -> None:
    size, vp = running_rank().topology, state.virtual_size()
    for chunk in chunks:
        if size.cp > 1 and step_cuts:
            check_attends_over_cp(chunk)
        if not hasattr(chunk, "set_input_tensor") or not hasattr(chunk, "config"):
            raise TypeError(
                f"{type(chunk).__name__} needs `config` and `set_input_tensor`, as megatron-core's models have."
            )
    if len(chunks) != vp:
        raise LayoutError(f"vp={vp} needs {vp} model chunk(s) on each process, not {len(chunks)}. Use ModelChunks.")
    wanted = {
        "tensor_model_parallel_size": size.tp,
        "pipeline_model_parallel_size": size.pp,
        "context_parallel_size": size.cp,
        "virtual_pipeline_model_parallel_size": vp,
        "expert_model_parallel_size": state.expert_size(),
    }
    for chunk, (name, value) in itertools.product(chunks, wanted.items()):
        if (found := getattr(chunk.config, name) or 1) != value:
            raise LayoutError(
                f"The model's config has {name}={found}, and this run has {value}. "
                "transformer_config(...) fills the layout in."
            )
        if state.expert_size() > 1 and chunk.config.moe_token_dispatcher_type == "allgather":
            raise LayoutError(
                "Ranks differ in their numbers of tokens, so ep needs moe_token_dispatcher_type='alltoall'."
            )
        if chunk.config.fp16:
            raise ValueError("fp16 is not supported, since it needs loss scaling. Use bf16.")
    for chunk in chunks:
        state.check_groups_last(chunk)


def adapt(chunk: Chunk, device: torch.device) -> None:
    config = chunk.config
    config.calculate_per_token_loss = True  # so the schedule and DDP sum, and divide by nothing
    vars(config).setdefault(ASKED_VARIABLE, config.variable_seq_lengths)
    config.variable_seq_lengths = True
    config.pipeline_dtype = config.pipeline_dtype or config.params_dtype
    config.batch_p2p_sync = False  # It waits for the device after every send, against a race in torch before 2.0.
    if config.virtual_pipeline_model_parallel_size and config.pipeline_model_parallel_size == 2:
        # The next and the previous stage are one process, where a batch of sends would cross over.
        config.overlap_p2p_comm, config.batch_p2p_comm = True, False
    if not hasattr(chunk, "share_embeddings_and_output_weights"):
        chunk.share_embeddings_and_output_weights = False  # megatron-core asks every model when it reduces
    chunk.to(device)
    if config.bf16:
        _cast_to_bf16(chunk)
    if not getattr(chunk, _ADAPTED, False):  # fit and validate each wrap the same chunks
        setattr(chunk, _ADAPTED, True)
        moe.adapt_routers(chunk)
        head.add_hooks(chunk)  # A rank may repeat a peer's call before it has made one of its own.
        for module in chunk.modules():
            if isinstance(module, GPTModel):
                module.register_forward_pre_hook(check_labels, with_kwargs=True)
            elif isinstance(module, TransformerBlock) and module.config.recompute_granularity:
                module.register_forward_pre_hook(_require_input_gradient, with_kwargs=True)


def _cast_to_bf16(chunk: nn.Module) -> None:
    """All but what megatron-core keeps in fp32: routers' statistics, rotary frequencies and what it has marked."""
    kept = {id(buffer) for router in moe.routers_of(chunk) for buffer in router.buffers()}
    for name, tensor in itertools.chain(chunk.named_parameters(), chunk.named_buffers()):
        stays = id(tensor) in kept or name.endswith("inv_freq") or getattr(tensor, "keep_in_fp32", False)
        if tensor.is_floating_point() and tensor.dtype is not torch.bfloat16 and not stays:
            tensor.data = tensor.data.bfloat16()


def _require_input_gradient(
    block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    """A recomputed layer has a backward pass only if its input needs one, which a frozen embedding's does not."""
    hidden = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(hidden, Tensor) or hidden.requires_grad or not (block.training and torch.is_grad_enabled()):
        return None
    hidden = hidden.detach().requires_grad_().clone()  # megatron-core swaps the data of what it is given
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})
