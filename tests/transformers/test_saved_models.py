"""A saved model gives the loss that training last saw, under both strategies."""

import functools
import hashlib
import http.server
import itertools
import json
import os
import shutil
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from pretrained import loaded
from processes import Together, alone, python
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import MixedPrecisionPolicy
from tuning import DP2, KINDS, Tuning, chats, llama, loss_alone, on_the_first_rank, packed, trainer_for, tune

from nemo_datastep import LayoutError
from nemo_datastep.megatron import load_pretrained
from nemo_datastep.transformers import save_sharded
from nemo_datastep.transformers.folder import weight_files

two_ranks = Together(2)


class FromFolder(Tuning):
    def __init__(self, kind, folder="source", **options):
        super().__init__(kind)
        self.folder, self.options = folder, options

    def configure_model(self):
        if self.kind == "megatron":
            self.model = load_pretrained(self.folder)
        else:
            self.model = self.sharded(loaded(self.folder, dtype=torch.float32).train(), **self.options)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-4)  # Its steps are smaller than bf16's.


def tensors_in(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def dtypes_in(folder):
    """What the config says, and what the files hold."""
    return transformers.AutoConfig.from_pretrained(folder).dtype, {one.dtype for one in tensors_in(folder).values()}


def tuned(module, steps=3, **options):
    if not Path("source").exists():
        tune("fsdp2", layout=DP2, max_steps=0)  # The ranks join.
    on_the_first_rank(lambda: Path("source").exists() or llama().bfloat16().save_pretrained("source"))
    return tune(module, packed(samples_per_step=12), DP2, max_steps=steps, **options)


@two_ranks.test(*KINDS)
def test_a_bf16_model_that_trained_in_float32_is_saved_with_all_its_gain(kind):
    tuned(FromFolder(kind)).save("out")
    first, *_, next_loss = tuned(FromFolder(kind), steps=4).losses
    assert dtypes_in("out") == (torch.float32, {torch.float32})
    assert loss_alone(loaded("out", dtype="auto"), chats()).item() == pytest.approx(next_loss, abs=1e-5)
    assert first - next_loss > 5e-3


@two_ranks.test("megatron", "fsdp2", "fsdp2 by its policy")
def test_a_model_that_computed_in_bf16_is_saved_so_unless_another_dtype_is_asked_for(case):
    if case in KINDS:
        module = tuned(FromFolder(case), precision="bf16-mixed")
    else:
        module = tuned(FromFolder("fsdp2", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))
    for asked, expected in ((None, torch.bfloat16), (torch.float32, torch.float32), (torch.float16, torch.float16)):
        module.save(f"out-{asked}", dtype=asked)
        assert dtypes_in(f"out-{asked}") == (expected, {expected})
    rounded = {name: values.bfloat16() for name, values in tensors_in("out-torch.float32").items()}
    torch.testing.assert_close(tensors_in("out-None"), rounded, atol=0, rtol=0)
    with pytest.raises(ValueError, match="no dtype for a model's weights"):
        module.save("out", dtype="bf16")


def kills_at_every_change_to_the_folder(kind):
    """Returns the models that the kills left, each as the number of the save that wrote it."""
    module, found = tune(kind, max_steps=1), set()

    def save(number, changes_allowed):
        for parameter in module.parameters():
            parameter.data.fill_(number)
        changes = itertools.count()

        def or_killed(change):
            def run(*args, **kwargs):
                if next(changes) == changes_allowed:
                    raise SystemExit
                return change(*args, **kwargs)

            return run

        with patch.multiple(Path, replace=or_killed(Path.replace), unlink=or_killed(Path.unlink)):
            module.save("out")

    for changes_allowed in itertools.count():
        save(1, None)
        try:
            save(2, changes_allowed)
        except SystemExit:
            found.add(tuple(torch.cat([one.flatten() for one in loaded("out").parameters()]).unique().tolist()))
        else:
            return found, sorted(Path("out").glob("*.safetensors")) == weight_files(Path("out"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_while_a_run_saves_again_leaves_the_old_model_or_the_new_one(kind):
    assert alone(kills_at_every_change_to_the_folder, kind) == ({(1,), (2,)}, True)


@two_ranks.test(*KINDS)
def test_a_model_from_a_checkpoint_is_saved_in_the_dtype_that_it_was_trained_in(kind):
    tuned(FromFolder(kind), precision="bf16-mixed").trainer.save_checkpoint("trained.ckpt")
    for path, next_path in (("trained.ckpt", "again.ckpt"), ("again.ckpt", "third.ckpt")):
        trainer, module = trainer_for(kind, DP2), FromFolder(kind)
        trainer.validate(module, packed(), path, verbose=False)
        trainer.save_checkpoint(next_path)
        module.save("out")
        assert dtypes_in("out") == (torch.bfloat16, {torch.bfloat16})


@two_ranks.test(*KINDS)
def test_a_fit_at_another_precision_changes_the_dtype_only_once_it_trains(kind):
    tuned(FromFolder(kind), precision="bf16-mixed").trainer.save_checkpoint("trained.ckpt")
    for steps, dtype in ((3, torch.bfloat16), (4, torch.float32)):
        tuned(FromFolder(kind), steps, ckpt_path="trained.ckpt").save("out")
        assert dtypes_in("out") == (dtype, {dtype})


@two_ranks.test()
def test_float32_weights_that_an_evaluation_has_rounded_are_not_saved_as_the_trained_ones():
    tuned(FromFolder("megatron")).trainer.save_checkpoint("trained.ckpt")
    module = FromFolder("megatron")
    trainer_for("megatron", DP2, precision="bf16-mixed").validate(module, packed(), "trained.ckpt", verbose=False)
    with pytest.raises(ValueError, match="has rounded small updates away"):
        module.save("out")


class KeepsSomeInFloat32(Tuning):
    def sharded(self, model):
        model._keep_in_fp32_modules_strict = {"input_layernorm"}
        model.register_buffer("statistics", torch.ones(2))
        return super().sharded(model)


@two_ranks.test()
def test_what_a_model_keeps_in_float32_stays_so_and_no_settings_come_from_the_working_directory():
    Path("tokenizer.json").write_text("another project's")
    tune(KeepsSomeInFloat32("fsdp2"), layout=DP2, max_steps=1, precision="bf16-mixed").save("out")
    in_float32 = {name for name, values in tensors_in("out").items() if values.dtype is torch.float32}
    assert in_float32 == {"statistics", *(f"model.layers.{layer}.input_layernorm.weight" for layer in (0, 1))}
    assert sorted(os.listdir("out")) == ["config.json", "generation_config.json", "model.safetensors"]


def write_base_model():
    """Its template ends a turn with a token at which its generation config does not stop."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    tokenizer.save_pretrained("source")
    llama(eos_token_id=2).save_pretrained("source")


@two_ranks.test(*KINDS)
def test_a_base_model_is_saved_without_its_source_and_stops_at_the_end_of_a_turn(kind):
    on_the_first_rank(write_base_model)
    module = tuned(FromFolder(kind))
    on_the_first_rank(lambda: shutil.rmtree("source"))
    with patch("socket.socket.connect", side_effect=AssertionError("Something was fetched.")):
        module.save("out")
    end_of_turn = transformers.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("<|end|>")
    assert loaded("out").generation_config.eos_token_id == [2, end_of_turn]


@two_ranks.test()
def test_a_model_that_its_config_does_not_describe_is_refused():
    import peft

    with pytest.raises(LayoutError, match="does not serve peft"):
        save_sharded(peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"])), "out")
    with_head, narrower = llama(), llama()
    with_head.value_head, narrower.lm_head = torch.nn.Linear(8, 1), torch.nn.Linear(8, 3, bias=False)
    for model, name in ((with_head, "value_head"), (narrower, "lm_head")):
        with pytest.raises(LayoutError, match=f"'{name}.* is not as in the LlamaForCausalLM"):
            save_sharded(model, "out")
    assert not Path("out").exists()


def write_with_the_head_alone():
    llama(tie_word_embeddings=True).save_pretrained("source")
    tensors = tensors_in("source")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, "source/model.safetensors", {"format": "pt"})


@two_ranks.test()
def test_a_tied_model_whose_file_holds_only_the_head_loads_and_saves():
    on_the_first_rank(write_with_the_head_alone)
    module = tune(FromFolder("megatron"), packed(samples_per_step=12), {"pp": 2}, max_steps=1)
    assert module.losses == pytest.approx([loss_alone(llama(tie_word_embeddings=True), chats()).item()], abs=1e-5)
    module.save("out")
    assert loss_alone(loaded("out"), chats()) < module.losses[0]


class Mirror(http.server.BaseHTTPRequestHandler):
    """It serves the files of one model, and no listing."""

    def __init__(self, folder, *args):
        self.folder = folder
        super().__init__(*args)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        file = self.folder / self.path.rpartition("/")[2]
        is_there = "/resolve/" in self.path and file.is_file()
        content = file.read_bytes() if is_there else b""
        self.send_response(200 if is_there else 404)
        if "/resolve/" in self.path:
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header(
                *(("ETag", hashlib.md5(content).hexdigest()) if is_there else ("X-Error-Code", "EntryNotFound"))
            )
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


FROM_THE_MIRROR = """
from nemo_datastep.megatron import load_pretrained, parallel_run, save_pretrained
with parallel_run(cuda=False):
    save_pretrained(load_pretrained("someone/model"), "out")
"""


def test_a_model_in_several_files_loads_from_a_mirror_that_lists_none(tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path / "source", max_shard_size="2KB")
    (tmp_path / "source/vocab.json").write_text(json.dumps({"a": 0}))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Mirror, tmp_path / "source")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        run = python("-c", FROM_THE_MIRROR, cwd=tmp_path)
        server.shutdown()
    assert run.returncode == 0, run.stderr
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "source"), atol=0, rtol=0)
    assert (tmp_path / "out/vocab.json").is_file()
