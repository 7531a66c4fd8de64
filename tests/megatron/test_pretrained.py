"""Weights in and out, against transformers."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from pretrained import SAMPLES, loaded, mean_loss, random_model, reference_losses, write_data
from processes import ROOT, alone, on_ranks
from runs import as_main, logged
from safetensors.torch import load_file, save_file

from nemo_datastep import LayoutError, MegatronParallel, current_rank, gather_sequence
from nemo_datastep.megatron import load_pretrained, parallel_run, save_pretrained

LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
MODELS = {
    "llama": ("Llama", {"rope_scaling": LLAMA3, "attention_bias": True, "tie_word_embeddings": True}),
    "llama, one key head": ("Llama", {"mlp_bias": True, "num_key_value_heads": 1, "num_hidden_layers": 5}),
    "mistral": (
        "Mistral",
        {"sliding_window": 4, "head_dim": 16, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2, "rope_theta": 500.0}),
    "qwen3": (
        "Qwen3",
        {"head_dim": 16, "tie_word_embeddings": True, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    ),
}
IDS = torch.arange(3, 67, 4)[None]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for number, (name, (family, settings)) in enumerate(MODELS.items()):
        model = random_model(family, **settings)
        model.save_pretrained(root / name, max_shard_size="40KB" if number % 2 else "1GB")
    random_model().to(torch.bfloat16).save_pretrained(root / "bf16")
    return root


def tensors_in(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def logits_of(chunk, batch):
    output = chunk(batch["tokens"], None, None, runtime_gather_output=True)
    return gather_sequence(output) if current_rank().is_last else output


def in_and_out(layout, folders, out):
    results = {}
    with parallel_run(**layout, cuda=False):
        save_pretrained(load_pretrained(folders / "bf16"), out / "bf16", dtype=torch.bfloat16)
        for name in MODELS:
            chunks = load_pretrained(folders / name)
            logits = MegatronParallel(chunks, forward_step=logits_of).predict(iter([{"tokens": IDS}]))
            save_pretrained(chunks, out / name)
            model = MegatronParallel(chunks)
            optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
            for step in range(4):
                if step == 3:
                    save_pretrained(chunks, out / "trained" / name)
                losses.append(model(iter([{k: v[None] for k, v in one.items()} for one in SAMPLES]), 5).item())
                optimizer.step()
            results[name] = logits, losses
    return results


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2, "vp": 2}, {"cp": 2}], ids=str)
def test_logits_losses_and_saved_tensors_are_those_of_transformers(folders, tmp_path, layout):
    for name, ((logits,), losses) in on_ranks(2, in_and_out, layout, folders, tmp_path)[-1].items():
        source = loaded(folders / name, dtype=torch.float32)
        torch.testing.assert_close(logits, source(IDS).logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(tensors_in(tmp_path / name), tensors_in(folders / name), atol=0, rtol=0)
        assert losses == pytest.approx(reference_losses(source, 4, 1e-3), abs=1e-4), name
        trained = loaded(tmp_path / "trained" / name, dtype=torch.float32)
        assert mean_loss(trained).item() == pytest.approx(losses[3], abs=1e-4)
    torch.testing.assert_close(tensors_in(tmp_path / "bf16"), tensors_in(folders / "bf16"), atol=0, rtol=0)


def test_the_example_resumes_at_another_layout(folders, tmp_path):
    flags = ["--model", folders / "qwen3", "--data", write_data(tmp_path / "data.jsonl"), "--out", tmp_path / "out"]
    flags += ["--log-dir", tmp_path / "logs", "--samples-per-step", 5, "--max-tokens", 24, "--lr", 1e-3]
    for more in (["--tp", 2, "--dp", 2, "--steps", 2], ["--pp", 2, "--cp", 2, "--steps", 4, "--resume"]):
        assert not any(on_ranks(4, as_main, ROOT / "examples/finetune.py", *flags, *more))
    assert "--lr 0.001" in alone(as_main, ROOT / "examples/finetune.py", *flags, "--lr", 1e-6, "--resume")
    found = [*logged(tmp_path / "logs").values(), mean_loss(loaded(tmp_path / "out")).item()]
    assert found == pytest.approx(reference_losses(loaded(folders / "qwen3"), 5, 1e-3), abs=1e-4)


@contextmanager
def poisoned(parameter):
    parameter.data, kept = parameter.data / 0, parameter.data
    yield
    parameter.data = kept


def refusals(source):
    def changed(settings=None, tensors=lambda _: None):
        shutil.rmtree("model", ignore_errors=True)
        shutil.copytree(source, "model")
        with open("model/config.json", "w") as file:
            json.dump(json.loads((source / "config.json").read_text()) | (settings or {}), file)
        tensors(stored := tensors_in(source))
        save_file(stored, "model/model.safetensors")
        return "model"

    with parallel_run(cuda=False):
        for change, message in [
            (({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]},), "GemmaForCausalLM"),
            (({"architectures": ["LlamaForSequenceClassification"]},), "LlamaForSequenceClassification"),
            (({"auto_map": {"AutoConfig": "code.Config"}},), "the setting auto_map"),
            (({"quantization_config": {"bits": 4}},), "quantization_config"),
            (({"is_causal": False},), "is_causal=False"),
            (({"partial_rotary_factor": 0.5},), "partial_rotary_factor=0.5"),
            (({"hidden_act": "gelu"},), "hidden_act='gelu'"),
            (({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},), "rope_type='dynamic'"),
            (({"intermediate_size": 64},), "another shape .*down_proj"),
            (({}, lambda stored: stored.pop("model.norm.weight")), "lacks model.norm.weight"),
            (({}, lambda stored: stored.update(extra=torch.ones(1))), "no use for extra"),
            (({}, lambda stored: stored.update({"lm_head.weight": torch.ones(67, 32)})), "lm_head.weight differs"),
        ]:
            with pytest.raises(LayoutError, match=message):
                load_pretrained(changed(*change))
        with pytest.raises(LayoutError, match="num_layers=2 would make another model"):
            load_pretrained(changed(), num_layers=2)
        with pytest.raises(FileNotFoundError, match="neither a folder nor"):
            load_pretrained("./no/such/folder")
    return True


def test_what_is_unknown_is_refused_by_name(folders):
    assert alone(refusals, folders / "llama")


def failing_saves(source):
    with parallel_run(cuda=False):
        model = load_pretrained(shutil.copytree(source, "model"), hidden_dropout=0.1)
        shutil.rmtree("model")
        Path("project").mkdir()
        Path("project/config.json").write_text("{}")
        with pytest.raises(FileExistsError, match=r"would replace its config\.json"):
            save_pretrained(model, "project")
        save_pretrained(model, "out")
        Path("out/tokenizer_train.py").write_text("kept")
        model[0].value_head = torch.nn.Linear(1, 1)
        with pytest.raises(LayoutError, match=r"value_head\.bias' was added"):
            save_pretrained(model, "out")
        del model[0].value_head
        first = next(model.parameters())
        with poisoned(first), pytest.raises(ValueError, match="not finite"):
            save_pretrained(model, "out")
        first.data += 1
        with (
            patch("nemo_datastep.megatron.pretrained.save_file", side_effect=OSError("full")),
            pytest.raises(OSError, match="full"),
        ):
            save_pretrained(model, "out")
        assert mean_loss(loaded("out")) == mean_loss(loaded(source))
        with patch("pathlib.Path.replace", side_effect=OSError("killed")), pytest.raises(OSError, match="killed"):
            save_pretrained(model, "out", dtype=torch.float64)
        with pytest.raises(ValueError, match="config"):
            loaded("out")
        save_pretrained(model, "out")
        assert Path("out/tokenizer_train.py").read_text() == "kept"
        return mean_loss(loaded("out")) != mean_loss(loaded(source))


def test_a_save_that_fails_loses_nothing_and_never_loads_wrongly(folders):
    assert alone(failing_saves, folders / "llama")
