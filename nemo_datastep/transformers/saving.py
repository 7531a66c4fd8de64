"""Write a model that FSDP2 shards as a folder that transformers loads."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from nemo_datastep import live
from nemo_datastep.feed.world import World

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_sharded(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """In the dtype of the folder that it came from, with that one's tokenizer and settings. All ranks must call.

    Rank 0 holds the whole model on the host meanwhile.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    from nemo_datastep.transformers import folder as folders

    world, source = World(live.current_rank()), folders.local_folder(model.name_or_path)
    if any(source.glob("model*.safetensors")):
        dtype = max(folders.stored_tensors(source).values(), key=lambda tensor: tensor.nbytes).dtype
    else:
        dtype = AutoConfig.from_pretrained(source, trust_remote_code=False).dtype or torch.float32
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    with folders.replacing(Path(folder), folders.read_settings(source), world) as draft:
        if world.is_first:
            with torch.device("meta"):
                empty = AutoModelForCausalLM.from_config(
                    copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager"
                )
            empty.generation_config = model.generation_config
            kept = {
                name: value for name, value in weights.items() if name not in tied and isinstance(value, torch.Tensor)
            }
            cast = {name: value.to(dtype) if value.is_floating_point() else value for name, value in kept.items()}
            folders.check_finite(cast)
            empty.save_pretrained(draft, state_dict=cast)
