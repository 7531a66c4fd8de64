"""Sums by document, a frozen second model, and DPO against plain transformers."""

import json

import dialects
import dpo
import pytest
import torch
import torch.nn.functional as F
from models import trainer
from pretrained import loaded, mean_loss, random_model, write_chat_model, write_data
from processes import ROOT, alone, on_ranks
from runs import as_main, logged

from nemo_datastep import DataStep, PackedLoader, Topology, current_rank, document_sums
from nemo_datastep.megatron import Frozen, load_pretrained, parallel_run
from nemo_datastep.megatron.slices import slices_of

DOCUMENTS = dialects.documents(2, count=6, longest=12)
SAMPLES = [{"input_ids": ids, "labels": ids.masked_fill(weights == 0, -100)} for ids, weights in DOCUMENTS]


def sums_in_every_dialect(cp):
    with parallel_run(cp=cp, cuda=False):
        for layout in (layout for layout in dialects.LAYOUTS if "nested" not in layout):
            step = DataStep(labels="unshifted")
            batch = step(iter([dialects.written(DOCUMENTS, "hugging face", layout)]))
            weight = torch.ones((), requires_grad=True)
            sums = document_sums(weight * (batch["input_ids"] + 1), batch)
            assert sums.tolist() == [(ids + 1).sum() for ids, _ in DOCUMENTS], layout
            sums[1].backward()
            torch.distributed.all_reduce(weight.grad)
            assert weight.grad == cp * sums[1]
    return True


@pytest.mark.parametrize("cp", [1, 3])
def test_each_document_gets_its_own_sum_and_gradient(cp):
    assert all(on_ranks(cp, sums_in_every_dialect, cp))


class Watched(dpo.DPO):
    def configure_model(self):
        self.model = load_pretrained(self.name / "policy")
        self.reference = Frozen(load_pretrained(self.name / "reference"), dpo.log_probabilities)

    def on_before_optimizer_step(self, optimizer):
        assert len(optimizer.param_groups[0]["params"]) == len(list(self.model.parameters()))
        for parameter in self.parameters():
            parameter.data = parameter.grad.clone()
        slices = [part for chunk in self.model for part in slices_of(chunk, self.model.architecture, current_rank().tp)]
        self.gradients = [(part.name, part.place, part.values.clone()) for part in slices]


def one_step(layout, folder):
    run = trainer(layout)
    run.fit(module := Watched(folder, 0.0), PackedLoader(dpo.as_pairs(SAMPLES), max_tokens=32, samples_per_step=3))
    return run.callback_metrics["train_loss"].item(), module.gradients


@pytest.mark.parametrize("layout", [{"pp": 2, "cp": 2}, {"dp": 2}, {"dp": 4}], ids=str)
def test_the_dpo_loss_and_gradients_are_those_of_plain_transformers(tmp_path, layout):
    policy, reference = random_model(pad_token_id=int(DOCUMENTS[0][0][0])), random_model(num_hidden_layers=2)
    policy.save_pretrained(tmp_path / "policy")
    reference.save_pretrained(tmp_path / "reference")

    def log_probabilities(model):
        return torch.stack([-mean_loss(model, [one]) * (one["labels"][1:] != -100).sum() for one in SAMPLES])

    rewards = log_probabilities(policy) - log_probabilities(reference).detach()
    (expected := -F.logsigmoid(dpo.BETA * (rewards[::2] - rewards[1::2])).mean()).backward()
    for loss, gradients in on_ranks(Topology(**layout).world_size, one_step, layout, tmp_path):
        assert loss == pytest.approx(expected.item(), abs=1e-5)
        for name, index, values in gradients:
            torch.testing.assert_close(values, policy.get_parameter(name).grad[index], atol=1e-5, rtol=1e-4)


def test_the_example_learns_the_preference(tmp_path):
    random_model().save_pretrained(tmp_path / "source")
    flags = ["--model", tmp_path / "source", "--data", write_data(tmp_path / "pairs.jsonl", SAMPLES), "--lr", 1e-3]
    flags += ["--out", tmp_path / "out", "--log-dir", tmp_path, "--steps", 3, "--pp", 2]
    assert not any(on_ranks(2, as_main, ROOT / "examples/dpo.py", *flags))
    first, _, last = logged(tmp_path).values()
    assert first == pytest.approx(0.6931, abs=1e-4)
    assert last < first - 0.01
    loaded(tmp_path / "out")


def test_the_example_reads_preference_lines_resumes_and_names_a_checkpoint_of_the_released_script(tmp_path):
    write_chat_model(tmp_path / "source")
    lines = [{"prompt": [{"role": "user", "content": "Q" * n}], "chosen": "Yes", "rejected": "No"} for n in (1, 2, 3)]
    (tmp_path / "pairs.json").write_text(json.dumps(lines))
    flags = ["--model", tmp_path / "source", "--data", tmp_path / "pairs.json", "--lr", 1e-3, "--out", tmp_path / "out"]

    def run(log_dir, *more):
        return alone(as_main, ROOT / "examples/dpo.py", *flags, "--samples-per-step", 4, "--log-dir", log_dir, *more)

    assert [run(tmp_path / "a", "--steps", 3), run(tmp_path / "b", "--steps", 1)] == [None, None]
    assert run(tmp_path / "b", "--steps", 3, "--resume") is None
    assert logged(tmp_path / "b") == pytest.approx(logged(tmp_path / "a"), abs=1e-6)
    assert logged(tmp_path / "a")[2] < 0.68
    assert "Use dpo.py" in alone(as_main, ROOT / "examples/finetune.py", *flags, "--log-dir", tmp_path / "c")
    for path in (tmp_path / "b").rglob("flags.txt"):
        path.write_text(path.read_text().replace("DPO on groups", "DPO"))
    assert "from the dpo.py of 0.2.0" in run(tmp_path / "b", "--steps", 4, "--resume")
