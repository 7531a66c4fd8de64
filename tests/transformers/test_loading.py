"""`load_sharded`, and `save_sharded` in parts, against transformers in one process."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from pretrained import SAMPLES, loaded, mean_loss, random_model
from processes import Together, preload
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from tuning import on_the_first_rank

from nemo_datastep import LayoutError, PackedLoader, use_mesh
from nemo_datastep.fsdp import FSDP2Parallel
from nemo_datastep.transformers import load_sharded, save_sharded, saving, shard_reading

preload("transformers.models.llama.modeling_llama", "nemo_datastep.lightning.fsdp")

three_ranks = Together(3)
EXPERTS = {"num_experts_per_tok": 2, "num_hidden_layers": 2}
FAMILIES = {
    "Llama": {},
    "Qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "GPT2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "Mixtral": EXPERTS | {"num_local_experts": 5},
    "Qwen3Moe": EXPERTS | {"num_experts": 2, "hidden_size": 48, "moe_intermediate_size": 12},  # fewer than ranks
    "Olmoe": EXPERTS | {"num_experts": 2, "eos_token_id": 1},  # and with no axis that the ranks divide
    "SarvamMoE": EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8, "head_dim": 8},  # Its files fuse q, k and v.
}


@contextmanager
def all_ranks():
    use_mesh(mesh := init_device_mesh("cpu", (3,), mesh_dim_names=("dp",)))
    yield mesh
    use_mesh(None)


def tensors_in(folder):
    return {name: values for path in Path(folder).glob("*.safetensors") for name, values in load_file(path).items()}


def assert_trains_like(model, reference):
    rows = next(PackedLoader(SAMPLES, max_tokens=32, samples_per_step=len(SAMPLES)).steps())
    (expected := mean_loss(reference)).backward()
    assert FSDP2Parallel(model)(iter(rows), len(rows)).item() == pytest.approx(expected.item(), abs=1e-5)
    for own, other in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(own.grad.full_tensor(), other.grad, atol=1e-5, rtol=1e-4)


@three_ranks.test(*FAMILIES)
def test_a_model_trains_as_in_transformers_and_is_saved_in_parts_as_it_came(family):
    with all_ranks() as mesh:
        source = random_model(family, **FAMILIES[family]).bfloat16()
        on_the_first_rank(lambda: source.save_pretrained("model", max_shard_size=20_000))
        model = load_sharded("model", mesh, recompute=family != "Llama")
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        assert_trains_like(model, loaded("model", dtype=torch.float32))
        with patch.object(saving, "_FEWEST_BYTES_OF_A_PART", 1):
            save_sharded(model, "out", torch.bfloat16)
    torch.testing.assert_close(tensors_in("out"), tensors_in("model"), atol=0, rtol=0, check_dtype=False)
    assert len(set(json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    assert loaded("out", dtype="auto").dtype is torch.bfloat16


@three_ranks.test()
def test_a_rank_reads_only_its_shard_and_recomputation_runs_each_layer_twice():
    read, calls = [], []

    def noting(lazy, place, get=shard_reading._LazyTensor.__getitem__):
        read.append(get(lazy, place))
        return read[-1]

    with all_ranks() as mesh, patch.object(shard_reading._LazyTensor, "__getitem__", noting):
        on_the_first_rank(lambda: random_model().save_pretrained("model"))
        model = load_sharded("model", mesh, recompute=True)
        assert sum(map(torch.numel, read)) == sum(parameter.to_local().numel() for parameter in model.parameters())
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
        FSDP2Parallel(model)(iter([{key: values[None] for key, values in SAMPLES[dist.get_rank()].items()}]))
    assert len(calls) == 2


def as_a_pickle(model):
    model.config.save_pretrained("model")
    torch.save(model.state_dict(), "model/pytorch_model.bin")


def tied_as_its_head(model):
    model.config.save_pretrained("model")
    save_file({name: one for name, one in model.state_dict().items() if "embed" not in name}, "model/model.safetensors")


SOURCES = {
    "pickle": as_a_pickle,
    "tied as its head": tied_as_its_head,
    "old transformers": lambda model: model.save_pretrained("model"),
}


@three_ranks.test(*SOURCES)
def test_other_sources_load_too(kind):
    reference = random_model(tie_word_embeddings=True)
    with all_ranks() as mesh, patch.object(shard_reading, "_reads_slices", lambda: kind != "old transformers"):
        on_the_first_rank(lambda: SOURCES[kind](reference))
        assert_trains_like(load_sharded("model", mesh), reference)


@three_ranks.test("lacks 1 of the model's tensors", "damaged or incomplete", "model.norm.weight", "head differs")
def test_a_bad_source_is_refused_on_every_rank(message):
    def write():
        random_model().save_pretrained("model")
        tensors, path = tensors_in("model"), Path("model/model.safetensors")
        if "damaged" in message:
            path.write_bytes(path.read_bytes()[:-9])
        elif "differs" in message:
            random_model(tie_word_embeddings=True).config.save_pretrained("model")
        elif "lacks" in message:
            save_file({name: one.clone() for name, one in tensors.items() if name != "model.norm.weight"}, path)
        else:  # The first ranks' slices have the right shape.
            save_file({name: one.clone() for name, one in tensors.items()} | {message: torch.ones(33)}, path)

    with all_ranks() as mesh:
        on_the_first_rank(write)
        with pytest.raises((LayoutError, OSError, RuntimeError), match=f"{message}|mismatch"):
            load_sharded("model", mesh)
        dist.barrier()
