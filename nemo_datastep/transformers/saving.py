"""Write a model that FSDP2 shards as a folder that transformers loads."""

from __future__ import annotations

import copy
import fnmatch
import itertools
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor

from nemo_datastep import live
from nemo_datastep.checkpoints.files import plain_name
from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.world import World
from nemo_datastep.transformers.chats.tokenizing import GENERATION_CONFIG
from nemo_datastep.transformers.origin import origin_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FEWEST_BYTES_OF_A_PART = 2**22  # so that a tiny model is one file


def save_sharded(model: PreTrainedModel, folder: str | os.PathLike[str], dtype: torch.dtype | None = None) -> None:
    """Write the model, with its source's tokenizer and settings, as a folder that transformers loads.

    All ranks must call, and the first holds one file's tensors at a time. Nothing is downloaded.

    Args:
        model: a causal language model of transformers, sharded or not.
        folder: a model that is in it is replaced, and other files stay.
        dtype: of the weights. By default it is the one that training computed in or, where that is not known, each
            parameter's own. Tensors that the model keeps in float32 stay so.

    Raises:
        LayoutError: if transformers would not load all of its tensors, as with a peft model's adapters.
        ValueError: if a weight is not finite in that dtype.

    Example:
        save_sharded(module.model, "tuned")
    """
    from nemo_datastep.transformers import folder as folders

    folders.check_dtype(dtype)
    world, origin = World(live.current_rank()), origin_of(model, may_fetch=False)
    if getattr(model, "peft_config", None):
        raise LayoutError(
            "save_sharded does not serve peft models: the folder would load as random weights. Save a checkpoint, or "
            "gather the adapter with torch's get_model_state_dict and pass it to peft's save_pretrained."
        )
    dtypes = _parameter_dtypes(model, origin.compute_dtypes, dtype)
    empty = _empty_like(model, dtype or _main_dtype(model, dtypes))
    _check_loadable(model, empty)
    tied = _parameter_names(model, with_tied=True) - _parameter_names(model, with_tied=False)
    state = get_model_state_dict(model)
    shards = {name: value for name, value in state.items() if name not in tied and isinstance(value, Tensor)}
    dtypes = {name: dtypes.get(name, value.dtype) for name, value in shards.items()}
    with folders.replacing(Path(folder), origin.settings, world) as draft:
        _write_weights(empty, shards, dtypes, draft, world)
        if world.is_first:
            # Not through save_pretrained, which refuses settings that from_pretrained has taken.
            model.generation_config.to_json_file(draft / GENERATION_CONFIG)


def _write_weights(
    empty: PreTrainedModel, shards: dict[str, Tensor], dtypes: dict[str, torch.dtype], draft: Path, world: World
) -> None:
    from nemo_datastep.transformers import folder as folders

    sizes = {name: value.numel() * dtypes[name].itemsize for name, value in shards.items()}
    total = sum(sizes.values())
    parts = _in_parts(sizes, max(folders.bytes_of_a_file(total), _FEWEST_BYTES_OF_A_PART))
    files: dict[str, str] = {}
    for number, names in enumerate(parts, 1):
        file = folders.SINGLE if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
        whole = {name: _on_the_first_rank(shards[name], dtypes[name], world) for name in names}
        with world.together():
            if world.is_first:
                files |= dict.fromkeys(_write_part(empty, whole, draft / file), file)
        del whole  # Or it would still be held while the next part is gathered.
    if world.is_first and len(parts) > 1:
        folders.write_index(draft, files, total)


def _in_parts(sizes: dict[str, int], least_bytes: int) -> list[list[str]]:
    """A layer's tensors stay in one part, since transformers may join some of them as it writes."""
    parts: list[list[str]] = [[]]
    for _, names in itertools.groupby(sizes, _layer_of):
        if sum(sizes[name] for name in parts[-1]) >= least_bytes:
            parts.append([])
        parts[-1].extend(names)
    return parts


def _layer_of(name: str) -> str:
    """Such as "model.layers.3.". A tensor outside the layers stands for itself."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name


def _on_the_first_rank(tensor: Tensor, dtype: torch.dtype, world: World) -> Tensor:
    """All ranks must call, and the others get an empty tensor."""
    cast = tensor.detach().to(dtype)
    whole = cast.full_tensor() if isinstance(cast, DTensor) else cast
    return whole.cpu() if world.is_first else torch.empty(0)


def _write_part(empty: PreTrainedModel, tensors: dict[str, Tensor], path: Path) -> list[str]:
    """Through transformers, which gives them the names and shapes of the family's files. Returns those names."""
    from nemo_datastep.transformers import folder as folders

    folders.check_finite(tensors)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        empty.save_pretrained(scratch, state_dict=tensors, max_shard_size=sys.maxsize)
        Path(scratch, folders.SINGLE).replace(path)
        Path(scratch, folders.CONFIG).replace(path.with_name(folders.CONFIG))
    return list(folders.stored_tensors([path]))


def _parameter_dtypes(
    model: PreTrainedModel, computed_in: dict[str, torch.dtype], asked: torch.dtype | None
) -> dict[str, torch.dtype]:
    """Buffers are not among them: neither autocast nor FSDP2 casts those, so they keep their own."""
    declared = (getattr(model, name, None) or () for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    kept_in_float32 = [f"*{pattern}*" for patterns in declared for pattern in patterns]
    dtypes = {}
    for wrapped_name, parameter in model.named_parameters():
        name = plain_name(wrapped_name)
        stays = parameter.dtype is torch.float32 and any(fnmatch.fnmatchcase(name, one) for one in kept_in_float32)
        if stays or not parameter.is_floating_point():
            dtypes[name] = parameter.dtype
        else:
            dtypes[name] = asked or computed_in.get(name, parameter.dtype)
    return dtypes


def _main_dtype(model: PreTrainedModel, dtypes: dict[str, torch.dtype]) -> torch.dtype:
    """That of most of the weights, which the config is to name."""
    sizes: Counter[torch.dtype] = Counter()
    for name, parameter in model.named_parameters():
        sizes[dtypes[plain_name(name)]] += parameter.numel() * parameter.is_floating_point()
    return sizes.most_common(1)[0][0]


def _empty_like(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """The model that transformers will build from the folder, without weights."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager")
    empty.generation_config = GenerationConfig()
    return empty


def _check_loadable(model: PreTrainedModel, empty: PreTrainedModel) -> None:
    own = {plain_name(name): parameter.shape for name, parameter in model.named_parameters()}
    expected = {name: parameter.shape for name, parameter in empty.named_parameters()}
    if odd := sorted(name for name, _ in own.items() ^ expected.items()):
        raise LayoutError(
            f"'{odd[0]}' is not as in the {type(empty).__name__} that the model's config describes, so the folder "
            "would not load as this model. Merge or remove what was added, or make the config say what was changed."
        )


def _parameter_names(model: PreTrainedModel, with_tied: bool) -> set[str]:
    return {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=not with_tied)}
