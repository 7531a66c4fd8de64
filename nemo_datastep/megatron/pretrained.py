"""Load a model of transformers as this rank's chunks of a `GPTModel`, and write it back."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.world import World
from nemo_datastep.megatron import state
from nemo_datastep.megatron.attention import gpt_layer_spec
from nemo_datastep.megatron.chunks import UNEVEN_STAGES, Chunk, ModelChunks, running_rank, transformer_config
from nemo_datastep.megatron.families import EMBEDDING, HEAD, Architecture
from nemo_datastep.megatron.gate import swiglu
from nemo_datastep.megatron.head import hide_padding
from nemo_datastep.megatron.norm import RMSNorm
from nemo_datastep.megatron.slices import Slice, slices_of
from nemo_datastep.topology import Rank
from nemo_datastep.transformers import folder as folders


class Pretrained(ModelChunks):
    """It remembers where it came from."""

    settings: dict[Path, bytes]
    parameter_names: set[str]
    architecture: Architecture
    tensor_names: set[str]  # what a saved folder holds
    rank: Rank  # Its process groups may have ended by the time that it is saved.


def load_pretrained(name_or_folder: str | os.PathLike[str], **config_overrides: object) -> ModelChunks:
    """This rank's chunks of a Llama, Mistral, Qwen2 or Qwen3. All ranks must call, and each reads only its slices.

    `config_overrides` go to `transformer_config`.
    """
    rank, source = running_rank(), folders.local_folder(name_or_folder)
    architecture = Architecture(source)
    architecture.check_overrides(config_overrides)
    stored, given = folders.stored_tensors(folders.weight_files(source)), architecture.config
    if given.tie_word_embeddings and HEAD in stored and EMBEDDING not in stored:
        stored[EMBEDDING] = stored.pop(HEAD)  # A file holds tied tensors once, under either name.
    _check_tensors(source, stored, architecture)
    # Not perform_initialization=False, which would leave the parameters without their marks of tensor parallelism.
    settings = dict.fromkeys(("init_method", "output_layer_init_method", "embedding_init_method"), nn.init.zeros_)
    stages = {} if any(map(config_overrides.get, UNEVEN_STAGES)) else _stages(given.num_hidden_layers)
    config = transformer_config(
        TransformerConfig, **architecture.megatron_settings() | settings | stages | config_overrides
    )
    layer = gpt_layer_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm)

    def build(vp_stage: int | None, **ends: bool) -> GPTModel:
        # Given only a layer, megatron-core would choose the last norm itself.
        layers = TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), RMSNorm)
        return GPTModel(
            config,
            layers,
            given.vocab_size + -given.vocab_size % rank.topology.tp,
            given.max_position_embeddings,
            position_embedding_type="rope",
            rotary_base=architecture.rope.get("rope_theta") or given.rope_theta,
            share_embeddings_and_output_weights=given.tie_word_embeddings,
            vp_stage=vp_stage,
            **ends,
        )

    model = Pretrained(build)
    model.settings, model.architecture, model.rank = folders.read_settings(source), architecture, rank
    model.tensor_names = stored.keys() & architecture.shapes().keys()
    with World(rank).together():
        for chunk in model:
            _fit(chunk, architecture, rank.tp)
            for name, parts in _by_name(chunk, architecture, rank.tp):
                _read(name, parts, stored, given.tie_word_embeddings)
    model.parameter_names = set(dict(model.named_parameters()))
    return model


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], dtype: torch.dtype | None = None) -> None:
    """Write the model, with its source's tokenizer and settings, as a folder that transformers loads.

    All ranks must call. A rank holds one file at a time beside its own parameters. Nothing is downloaded.

    Args:
        model: what `load_pretrained` returned.
        folder: a model that is in it is replaced, and other files stay.
        dtype: of the weights. By default it is the one that training computed in, or else the parameters' own.

    Raises:
        LayoutError: if a parameter was added or removed since loading.
        ValueError: if a weight is not finite in that dtype, or was rounded as its checkpoint was loaded.

    Example:
        save_pretrained(module.model, "tuned")
    """
    if not isinstance(model, Pretrained):
        raise TypeError(f"save_pretrained takes what load_pretrained returned, not a {type(model).__name__}.")
    folders.check_dtype(dtype)
    world, rank, shapes = World(model.rank), model.rank, model.architecture.shapes()
    with world.together():
        if odd := model.parameter_names ^ dict(model.named_parameters()).keys():
            raise LayoutError(f"'{min(odd)}' was added or removed since loading, and would be lost. Merge it first.")
    dtype = dtype or _dtype_of_training(model)
    total = sum(math.prod(shapes[name]) for name in model.tensor_names) * dtype.itemsize
    written: dict[str, str] = {}
    with folders.replacing(Path(folder), folders.with_dtype(model.settings, dtype), world) as draft:
        tensors = _whole_tensors(model, dtype, world)
        with world.together():
            try:
                for number, own in enumerate(_in_files(tensors, folders.bytes_of_a_file(total))):
                    folders.check_finite(own)
                    save_file(own, draft / (file := f"model-{rank.pp:03}-{number:05}.safetensors"), {"format": "pt"})
                    written |= dict.fromkeys(own, file)
            finally:
                for _ in tensors:  # TP peers are waiting to send the rest
                    pass
        if files := {name: file for own in world.gather_on_first(written) for name, file in own.items()}:
            folders.write_index(draft, files, total)


def _dtype_of_training(model: Pretrained) -> torch.dtype:
    own = next(model.parameters()).dtype
    trained_in = model.trained_in or own
    if trained_in.itemsize > own.itemsize:
        raise ValueError(
            f"The model was trained in {trained_in}, and loading it as {own} has rounded small updates away. Load the "
            f"checkpoint at the precision of its run, or pass dtype={own}."
        )
    return trained_in


def _check_tensors(source: Path, stored: dict[str, folders.Stored], architecture: Architecture) -> None:
    shapes = architecture.shapes()
    if architecture.config.tie_word_embeddings and HEAD not in stored:
        del shapes[HEAD]
    unused = {name for name in stored.keys() - shapes.keys() if not name.endswith("rotary_emb.inv_freq")}
    misshapen = {name for name in stored.keys() & shapes.keys() if stored[name].shape != shapes[name]}
    not_floats = {name for name, one in stored.items() if not one.dtype.is_floating_point or one.dtype.itemsize < 2}
    for fault, names in (
        ("lacks", shapes.keys() - stored.keys()),
        ("has no use for", unused),
        ("has another shape than its config says for", misshapen),
        ("has no plain floats in", not_floats),
    ):
        if names:
            more = f" and {len(names) - 3} more" * (len(names) > 3)
            raise LayoutError(f"{source} {fault} {', '.join(sorted(names)[:3])}{more}.")


def _stages(layers: int) -> dict[str, object]:
    """Layers that do not divide go to the stages in the middle, since those at the ends hold the vocabulary."""
    count = running_rank().topology.pp * state.virtual_size()
    if layers % count == 0 or layers < count:
        return {}
    layout = [["decoder"] * (layers // count + (0 < stage <= layers % count)) for stage in range(count)]
    return {"pipeline_model_parallel_layout": [["embedding", *layout[0]], *layout[1:-1], [*layout[-1], "loss"]]}


def _fit(chunk: Chunk, architecture: Architecture, tp_rank: int) -> None:
    """What megatron-core's settings cannot say."""
    for layer, (module, has_bias) in itertools.product(chunk.decoder.layers, architecture.biases().items()):
        if not has_bias:
            layer.get_submodule(module).bias = None
    if not chunk.config.bias_activation_fusion:
        chunk.config.use_te_activation_func = True  # The MLP then leaves all of its gating to `activation_func`.
        for layer in chunk.decoder.layers:
            layer.mlp.activation_func = swiglu
    if (frequencies := architecture.scaled_rope()[0]) is not None:
        chunk.rotary_pos_emb.inv_freq = frequencies.to(chunk.rotary_pos_emb.inv_freq)
    if chunk.pre_process and (pad := architecture.config.pad_token_id) is not None:
        hook = functools.partial(_detach_pad_token, pad % architecture.config.vocab_size, tp_rank)
        chunk.embedding.word_embeddings.register_forward_hook(hook)
    padded, chunk.vocab_size = chunk.vocab_size, architecture.config.vocab_size
    if chunk.post_process and padded > chunk.vocab_size:
        hide_padding(chunk, padded, tp_rank)


def _detach_pad_token(pad: int, tp_rank: int, embedding: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    """transformers gives its row no gradient."""
    is_pad = args[0] == pad
    if embedding.reduce_scatter_embeddings:
        is_pad = is_pad.T.split(len(output))[tp_rank]
    return torch.where(is_pad[..., None], output.detach(), output)


def _by_name(chunk: Chunk, architecture: Architecture, tp_rank: int) -> list[tuple[str, list[Slice]]]:
    found: dict[str, list[Slice]] = {}
    for part in slices_of(chunk, architecture, tp_rank):
        found.setdefault(part.name, []).append(part)
    return list(found.items())


def _read(name: str, parts: list[Slice], stored: dict[str, folders.Stored], is_tied: bool) -> None:
    def read(name: str) -> Iterator[Tensor]:
        with safe_open(stored[name].path, "pt") as file:  # for each tensor, or the pages that were read stay mapped
            yield from (file.get_slice(stored[name].name)[part.place] for part in parts)

    if is_tied and name == HEAD and HEAD in stored and not all(map(torch.equal, read(HEAD), read(EMBEDDING))):
        raise LayoutError(f"The config has tie_word_embeddings, but {HEAD} differs from {EMBEDDING}. Set it to false.")
    for values, part in zip(read(EMBEDDING if is_tied and name == HEAD else name), parts, strict=True):
        part.values.copy_(values)


def _whole_tensors(model: Pretrained, dtype: torch.dtype, world: World) -> Iterator[tuple[str, Tensor]]:
    """Those of this stage, one after the other, on its first rank. All ranks must go through it."""
    rank, shapes = model.rank, model.architecture.shapes()
    own = {name: parts for chunk in model for name, parts in _by_name(chunk, model.architecture, rank.tp)}
    # One copy of this stage: by process, the names that each of its TP ranks has slices of.
    holders = {
        process: names
        for process, (other, names) in enumerate(world.gather((rank, list(own))))
        if (other.pp, other.cp, other.dp) == (rank.pp, 0, 0)
    }
    first, *others = holders
    names = set(itertools.chain(*holders.values())) & model.tensor_names
    for name in sorted(names) if rank.cp == rank.dp == 0 else ():
        parts = [(part.place, part.values.to("cpu", dtype, copy=True)) for part in own.get(name, [])]
        if rank.tp:
            world.send(parts, first)
            continue
        whole = torch.empty(shapes[name], dtype=dtype, device="cpu")
        for place, values in itertools.chain(parts, *map(world.receive, others)):
            whole[place] = values
        yield name, whole


def _in_files(tensors: Iterator[tuple[str, Tensor]], least_bytes: int) -> Iterator[dict[str, Tensor]]:
    file: dict[str, Tensor] = {}
    for name, values in tensors:
        file[name] = values
        if sum(tensor.nbytes for tensor in file.values()) >= least_bytes:
            yield file
            file.clear()
    if file:
        yield file
