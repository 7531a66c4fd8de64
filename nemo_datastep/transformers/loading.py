"""`load_sharded`."""

from __future__ import annotations

import functools
import logging
import os
from typing import TYPE_CHECKING

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from nemo_datastep import live
from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.world import World
from nemo_datastep.transformers.attention import use_packed_attention
from nemo_datastep.transformers.shard_reading import placement_of, sharding_before_reading

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("nemo_datastep")


def load_sharded(
    name_or_folder: str | os.PathLike[str], mesh: DeviceMesh, *, recompute: bool = False
) -> PreTrainedModel:
    """A causal language model of transformers with packed attention, sharded by FSDP2 and ready to train.

    All ranks must call, and each reads only its shard. The weights are float32, and on a GPU it computes in bf16.

    Args:
        name_or_folder: as for `from_pretrained`. No remote code is run.
        mesh: of all ranks, such as `self.device_mesh["data_parallel"]` under `FSDP2Strategy`.
        recompute: keep only each layer's input, and run the layer again in the backward pass.

    Raises:
        LayoutError: if packed attention cannot serve the model, or the files lack one of its tensors.

    Example:
        self.model = load_sharded(NAME, self.device_mesh["data_parallel"], recompute=True)
    """
    from transformers import AutoModelForCausalLM

    world = World(live.current_rank())
    with world.together(), sharding_before_reading(functools.partial(_shard, mesh=mesh), mesh.size(-1)):
        # On a GPU, `use_kernels` would download code from the Hub and put it in the place of some layers.
        model, report = AutoModelForCausalLM.from_pretrained(
            name_or_folder, dtype=torch.float32, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise LayoutError(f"{name_or_folder} lacks {len(missing)} of the model's tensors, such as '{missing[0]}'.")
        if getattr(model.config, "tie_word_embeddings", False) and _has_a_head_of_its_own(model):
            raise LayoutError(
                f"The config of {name_or_folder} has tie_word_embeddings, but its head differs from its embedding. "
                "Set it to false."
            )
        if not isinstance(model, FSDPModule):
            log.warning("transformers cannot read shards of %s, so this rank has read all of it.", name_or_folder)
            _shard(model, mesh)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(mesh.device_type)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def _shard(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    if getattr(model.config, "quantization_config", None):
        raise LayoutError(f"{model.name_or_path} is quantized, and cannot be trained. Load a model of plain floats.")
    use_packed_attention(model)
    if next(model.parameters()).is_meta:  # FSDP2 must see which weights are one.
        model.tie_weights()
    on_a_gpu = mesh.device_type == "cuda"
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if on_a_gpu else MixedPrecisionPolicy()
    placement = functools.partial(placement_of, ranks=mesh.size(-1))
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy, shard_placement_fn=placement)

    layer_classes = model._no_split_modules or ()
    for module in reversed(list(model.modules())):  # FSDP2 wants the inner ones first.
        if type(module).__name__ in layer_classes:
            shard(module)
    # The root's weights stay gathered through the whole step, and these two are the largest.
    if _has_a_head_of_its_own(model):
        shard(model.get_input_embeddings())
        shard(model.get_output_embeddings(), reshard_after_forward=False)  # The backward pass begins with it.
    shard(model)


def _has_a_head_of_its_own(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight
