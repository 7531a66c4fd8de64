"""transformers models on our attention, under FSDP2, against transformers on each sample alone."""

import dialects
import lightning as L
import pytest
import torch
import transformers
from lightning.fabric.strategies import ModelParallelStrategy
from pretrained import DOCUMENTS, SAMPLES, SMALL, loaded, mean_loss, random_model, reference_losses, write_data
from processes import ROOT, Launch, on_ranks, preload
from runs import QUIET, as_main, logged
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from nemo_datastep import (
    BatchError,
    DataStage,
    DataStep,
    FSDP2Strategy,
    LayoutError,
    PackedLoader,
    StagedLoader,
    gather_sequence,
    use_mesh,
)
from nemo_datastep.fsdp import FSDP2Parallel
from nemo_datastep.transformers import causal_lm_step, use_packed_attention

preload("transformers.models.llama.modeling_llama", "nemo_datastep.lightning.fsdp")

FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 4},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    "Qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "GPT2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
}


def sharded(model, mesh):
    return fully_shard(use_packed_attention(model), mesh=mesh)


def under_fabric():
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=ModelParallelStrategy(lambda m, _: m, 2, 1))
    fabric.launch()
    everyone = fabric.strategy.device_mesh["data_parallel"]
    use_mesh(init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "cp")))
    for family, settings in FAMILIES.items():
        reference, model = random_model(family, **settings), random_model(family, **settings)
        (expected := mean_loss(reference)).backward()
        model.gradient_checkpointing_enable() if family == "Mistral" else None
        model = fabric.setup_module(sharded(model, everyone))
        for names, layout in dialects.DIALECTS if family == "Llama" else [("hugging face", "positions, left")]:
            step = FSDP2Parallel(model, data_step=DataStep(labels=dialects.NAMES[names]))
            loss = step(iter([dialects.written(DOCUMENTS, names, layout)]))
            assert loss.item() == pytest.approx(expected.item(), abs=1e-5), (family, names, layout)
        for own, other in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(own.grad.full_tensor(), other.grad, atol=1e-5, rtol=1e-4)

    def logits(model, batch):
        return gather_sequence(causal_lm_step(model, batch))

    ids = SAMPLES[0]["input_ids"][None]
    (found,) = FSDP2Parallel(model, forward_step=logits).predict(
        iter([{"input_ids": ids, "attention_mask": ids * 0 + 1}])
    )
    torch.testing.assert_close(found, reference(ids).logits, atol=1e-4, rtol=0)
    with pytest.raises(BatchError, match="hides tokens inside"):
        FSDP2Parallel(model)(iter([{"input_ids": ids, "labels": ids, "attention_mask": (ids != ids[0, 1]).long()}]))
    with pytest.raises(LayoutError, match="use_packed_attention"):
        FSDP2Parallel(fully_shard(random_model(), mesh=everyone))
    with pytest.raises(LayoutError, match="one trained model that FSDP2 shards"):
        FSDP2Parallel(use_packed_attention(random_model()))
    with pytest.raises(LayoutError, match="a dimension named 'rows'"):
        use_mesh(init_device_mesh("cpu", (2,), mesh_dim_names=("rows",)))

    use_mesh(init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "cp")))
    step, loader = FSDP2Parallel(model), PackedLoader(SAMPLES, max_tokens=20, samples_per_step=4, shuffle=False)
    expected = [mean_loss(reference, part).item() for part in (SAMPLES[:4], SAMPLES[4:])]
    return [step(iter(rows), len(rows)).item() for rows in loader.steps()] == pytest.approx(expected, abs=1e-5)


def test_every_family_and_dialect_gives_transformers_loss_under_fabric():
    assert all(on_ranks(2, under_fabric))


class Tuning(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = None, []

    def configure_model(self):
        self.model = self.model or sharded(random_model(), self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return causal_lm_step(self.model, batch)

    validation_step = training_step

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5)


two_ranks = Launch(2)


@two_ranks.case
def under_lightning():
    def run(layout, path=None, **options):
        stages = [DataStage("a", 0, DataLoader(SAMPLES)), DataStage("b", 2, DataLoader(SAMPLES[:3]))]
        strategy = FSDP2Strategy(**layout, microbatches=4 // layout.get("dp", 1))
        trainer = L.Trainer(strategy=strategy, max_epochs=1, gradient_clip_val=0.3, **QUIET, **options)
        trainer.fit(module := Tuning(), StagedLoader(stages), DataLoader(SAMPLES[:1]), ckpt_path=path)
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt")
        return module.losses + [value.item() for key, value in trainer.callback_metrics.items() if key == "val_loss"]

    stored = run({"cp": 2}, ROOT / "tests/stored/format-2-fsdp2.ckpt")
    return run({"dp": 2}), run({"dp": 2}, max_steps=1) + run({"cp": 2}, "1.ckpt"), stored


def test_a_stored_checkpoint_goes_on_with_the_losses_of_the_run_that_wrote_it():
    assert [own[2] for own in two_ranks[under_lightning]] == [
        pytest.approx([4.504729, 3.593537, 3.222285], abs=1e-5)
    ] * 2


def test_uneven_stages_with_clipping_train_and_resume_at_another_layout_like_one_process():
    model, expected = random_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for step in (SAMPLES[:4], SAMPLES[4:], SAMPLES[:3]):
        optimizer.zero_grad()
        (loss := mean_loss(model, step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        expected.append(loss.item())
    expected.append(mean_loss(model, SAMPLES[:1]).item())
    assert [own[:2] for own in two_ranks[under_lightning]] == [(pytest.approx(expected, abs=1e-5),) * 2] * 2


def test_the_example_trains_resumes_and_writes_a_model_in_the_dtype_of_its_training(tmp_path):
    source = random_model(tie_word_embeddings=True).bfloat16()
    source.generation_config.max_new_tokens = 7
    source.save_pretrained(tmp_path / "source")
    flags = ["--model", tmp_path / "source", "--data", write_data(tmp_path / "data.jsonl"), "--out", tmp_path / "out"]
    flags += ["--log-dir", tmp_path / "logs", "--samples-per-step", 5, "--max-tokens", 24, "--lr", 1e-3, "--cp", 2]
    for world, more in ((4, ["--dp", 2, "--steps", 2]), (2, ["--steps", 4, "--resume"])):
        assert not any(on_ranks(world, as_main, ROOT / "examples/finetune_fsdp.py", *flags, *more))
    *expected, last = reference_losses(loaded(tmp_path / "source", dtype=torch.float32), 5, 1e-3)
    assert list(logged(tmp_path / "logs").values()) == pytest.approx(expected, abs=1e-4)
    trained = loaded(tmp_path / "out", dtype="auto")
    assert (trained.dtype, trained.generation_config.max_new_tokens) == (torch.float32, 7)
    assert mean_loss(trained).item() == pytest.approx(last, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "feature"),
    [
        ("Gemma2", {}, "attn_logit_softcapping"),
        ("Llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("Llama", {"is_causal": False}, "is_causal=False"),
        ("Roberta", {"is_decoder": True}, "positions that do not start at 0"),
        ("Llama4Text", {"attention_chunk_size": None, "num_local_experts": 2}, "attn_temperature_tuning"),
        ("Mamba", {}, "MambaForCausalLM has"),
        ("GptOss", {"num_local_experts": 4}, "attention sinks"),
        ("Bloom", {}, "BloomForCausalLM has"),
    ],
)
def test_what_our_attention_cannot_serve_is_refused_by_name(family, settings, feature):
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**SMALL | settings))
    with pytest.raises(LayoutError, match=feature):
        use_packed_attention(model)


def test_a_direct_call_is_refused_since_it_would_know_no_documents():
    with pytest.raises(LayoutError, match="causal_lm_step"):
        use_packed_attention(random_model())(SAMPLES[0]["input_ids"][None])
