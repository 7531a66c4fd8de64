"""Which slices of transformers' tensors a chunk's parameters are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from nemo_datastep.megatron.chunks import Chunk
from nemo_datastep.megatron.families import EMBEDDING, FINAL_NORM, HEAD, LAYER, Architecture


class Slice(NamedTuple):
    """`values` is a view of a parameter, and lies at `place` in the tensor `name`."""

    name: str
    place: tuple[slice, ...]
    values: Tensor


def slices_of(chunk: Chunk, architecture: Architecture, tp_rank: int) -> Iterator[Slice]:
    """A tied output layer is given as the head, which the source may lack."""
    vocabulary = architecture.config.vocab_size
    if chunk.pre_process:
        yield from _rows(chunk.embedding.word_embeddings.weight.data, tp_rank, [(EMBEDDING, 0, vocabulary)])
    for layer in chunk.decoder.layers:
        for path, parameter in layer.named_parameters():
            module, _, kind = path.rpartition(".")
            names = [f"model.layers.{layer.layer_number - 1}.{name}.{kind}" for name in LAYER[module][0]]
            yield from _of_a_layer(parameter.data, names, LAYER[module][1], architecture, tp_rank)
    if chunk.post_process:
        yield Slice(FINAL_NORM, (slice(None),), chunk.decoder.final_layernorm.weight.data)
        head = (
            chunk.shared_embedding_or_output_weight()
            if chunk.output_layer.weight is None
            else chunk.output_layer.weight
        )
        yield from _rows(head.data, tp_rank, [(HEAD, 0, vocabulary)])


def _of_a_layer(
    values: Tensor, names: list[str], axis: int | None, architecture: Architecture, tp_rank: int
) -> Iterator[Slice]:
    if axis is None or axis >= values.ndim:  # every TP rank has all of it
        yield Slice(names[0], (slice(None),), values)
    elif len(names) == 3:  # each key and value head follows its queries
        config, size = architecture.config, architecture.head_size
        sizes = size * config.num_attention_heads // config.num_key_value_heads, size, size
        groups = range(config.num_key_value_heads)
        yield from _rows(
            values, tp_rank, [(name, g * n, n) for g in groups for name, n in zip(names, sizes, strict=True)]
        )
    else:  # a rank's part of the gate comes before its part of the other
        for name, part in zip(names, values.chunk(len(names), axis), strict=True):
            own = slice(tp_rank * part.shape[axis], (tp_rank + 1) * part.shape[axis])
            yield Slice(name, (*[slice(None)] * axis, own), part)


def _rows(values: Tensor, tp_rank: int, runs: list[tuple[str, int, int]]) -> Iterator[Slice]:
    """The whole parameter is `runs` of (tensor, first row, rows), one after the other, and then padding."""
    at = -tp_rank * len(values)
    for name, first, count in runs:
        if (start := max(at, 0)) < (stop := min(at + count, len(values))):
            yield Slice(name, (slice(first + start - at, first + stop - at),), values[start:stop])
        at += count
