"""Have `from_pretrained` read only this rank's shard of each tensor.

Given a model whose parameters are sharded, transformers reads the matching slices, and still renames, stacks and ties
tensors as the family needs. Its public way to that, `distributed_config`, makes a mesh and a device of its own. So this
file patches a private method, as it is in 5.27.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.distributed.tensor import Shard

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# transformers slices a tensor before it converts it. That is right for these conversions, each with its axis, which
# stack the experts and join their gates. A tensor that is cut or joined along the sharded axis would be scrambled.
_SLICEABLE = {("MergeModulelist", 0), ("Concatenate", 1)}


@contextmanager
def sharding_before_reading(shard: Callable[[PreTrainedModel], None], ranks: int) -> Iterator[None]:
    """`shard` gets the model on the meta device. It is not called if the model's shards cannot be read alone."""
    from transformers import PreTrainedModel

    if not _reads_slices():
        yield
        return
    read = PreTrainedModel._load_pretrained_model

    def shard_and_read(model: PreTrainedModel, tensors: Any, files: list[str], config: Any, **options: Any) -> object:
        if files[0].endswith(".safetensors"):
            tensors = _lazy_tensors(files)
            if _can_be_sliced(config.weight_mapping or (), tensors) and _has_a_part_for_all(model, ranks):
                shard(model)
        return read(model, tensors, files, config, **options)

    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(shard_and_read)):
        yield


def placement_of(parameter: nn.Parameter, ranks: int) -> Shard:
    """Stacked experts are cut along their last axis if some rank would get none, which transformers cannot read."""
    is_divisible = parameter.ndim > 0 and parameter.shape[-1] % ranks == 0
    return Shard(parameter.ndim - 1 if _has_too_few_experts(parameter, ranks) and is_divisible else 0)


def _has_too_few_experts(parameter: nn.Parameter, ranks: int) -> bool:
    if parameter.ndim != 3:
        return False
    of_a_rank = -(-len(parameter) // ranks)
    return of_a_rank * (ranks - 1) >= len(parameter)


def _has_a_part_for_all(model: PreTrainedModel, ranks: int) -> bool:
    few = [parameter for parameter in model.parameters() if _has_too_few_experts(parameter, ranks)]
    return all(placement_of(parameter, ranks).dim for parameter in few)


def _reads_slices() -> bool:
    return importlib.util.find_spec("transformers.distributed.sharding_utils") is not None


def _can_be_sliced(conversions: Collection[Any], names: Collection[str]) -> bool:
    for conversion in conversions:
        operations = {(type(one).__name__, getattr(one, "dim", None)) for one in getattr(conversion, "operations", ())}
        if operations <= _SLICEABLE:
            continue
        patterns = [pattern.replace(".*.", r"\..*\.") for pattern in conversion.source_patterns]
        if any(re.search(pattern, name) for pattern in patterns for name in names):
            return False
    return True


def _lazy_tensors(files: list[str]) -> dict[str, _LazyTensor]:
    from nemo_datastep.transformers.folder import stored_tensors

    return {name: _LazyTensor(one.path, name, one.shape) for name, one in stored_tensors(map(Path, files)).items()}


class _LazyTensor:
    """Like a slice of safetensors, but it opens the file for each read. Else all pages that were read stay mapped."""

    def __init__(self, path: Path, name: str, shape: list[int]) -> None:
        self._path, self._name, self._shape = path, name, shape

    def get_shape(self) -> list[int]:
        return self._shape

    def __getitem__(self, place: object) -> Tensor:
        from safetensors import safe_open

        with safe_open(self._path, "pt") as file:
            return file.get_slice(self._name)[place].clone()
