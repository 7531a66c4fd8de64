"""Under both strategies: a save changes nothing else, and what is loaded is what was saved, or it is refused."""

import os
import random
import resource
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from processes import ROOT, Together, on_ranks
from torch.utils.data import DataLoader, Dataset
from tuning import (
    DP2,
    KINDS,
    Tuning,
    assert_goes_on,
    chats,
    llama,
    loss_alone,
    on_the_first_rank,
    packed,
    trainer_for,
    tune,
    unbroken,
)

from nemo_datastep import Checks, ResumeError, newest_checkpoint

two_ranks = Together(2)


def saved_after(kind, steps, path="saved.ckpt", **options):
    module = tune(kind, layout=DP2, max_steps=steps, **options)
    module.trainer.save_checkpoint(path)
    return module


def every_step(**options):
    return ModelCheckpoint("run", every_n_train_steps=1, **options)


def zero_some_bytes(file):
    content, start = file.read_bytes(), file.stat().st_size // 3
    file.write_bytes(content[:start] + bytes(start // 3) + content[start + start // 3 :])


@contextmanager
def files_of_at_most(size):
    """The kernel then refuses a write as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@two_ranks.test(*KINDS)
def test_a_full_disk_on_one_rank_leaves_the_last_checkpoint_and_no_draft(kind):
    saved_after(kind, 2, "run/last.ckpt")
    later = tune(kind, layout={"pp": 2} if kind == "megatron" else DP2, max_steps=4)  # Both ranks write.
    for limits in ((2**30, 2000), (5000, 2**30), (100, 100)):
        with files_of_at_most(limits[later.global_rank]), pytest.raises(OSError, match=r"too large|could not write"):
            later.trainer.save_checkpoint("run/last.ckpt")
    assert_goes_on(kind, "run/last.ckpt", 2)
    assert os.listdir("run") == ["last.ckpt"]


@two_ranks.test(*KINDS)
def test_damage_is_refused_by_the_files_name_and_the_newest_whole_checkpoint_is_found(kind):
    tune(kind, layout=DP2, max_steps=5, callbacks=[every_step(filename="{step}", save_top_k=-1)])
    os.utime("run/step=1.ckpt/trainer.pt")  # as a copy would
    assert newest_checkpoint(".") == Path("run/step=5.ckpt")
    for step, pattern, damage in (
        (5, "*/__0_0.distcp", zero_some_bytes),
        (4, "*/.metadata", Path.unlink),
        (3, "trainer.pt", zero_some_bytes),
        (2, "trainer.pt", Path.unlink),
    ):
        (file,) = Path(f"run/step={step}.ckpt").glob(pattern)
        on_the_first_rank(lambda: damage(file))  # noqa: B023
        with pytest.raises(ResumeError, match=f"{file} is missing"):
            tune(kind, layout=DP2, ckpt_path=f"run/step={step}.ckpt")
        assert newest_checkpoint(".") == Path(f"run/step={step - 1}.ckpt")
    on_the_first_rank(lambda: shutil.rmtree("run/step=1.ckpt"))
    with pytest.raises(ResumeError, match=r"No checkpoint in \. is whole"):
        newest_checkpoint(".")
    assert newest_checkpoint("elsewhere") is None


@two_ranks.test()
def test_a_stored_fsdp2_checkpoint_is_checked_without_sums_and_is_replaced_like_any_other():
    stored = ROOT / "tests/stored/format-2-packed-fsdp2.ckpt"
    on_the_first_rank(lambda: [shutil.copytree(stored, name) for name in ("last.ckpt", "damaged.ckpt")])
    on_the_first_rank(lambda: zero_some_bytes(Path("damaged.ckpt/__1_0.distcp")))
    with pytest.raises(ResumeError, match=r"damaged\.ckpt/__1_0\.distcp is missing or is not as it was saved"):
        tune("fsdp2", layout=DP2, ckpt_path="damaged.ckpt")
    saved_after("fsdp2", 3, "last.ckpt", ckpt_path="last.ckpt")
    assert sorted(name.partition("-")[0] for name in os.listdir("last.ckpt")) == ["shards", "trainer.pt"]
    assert_goes_on("fsdp2", "last.ckpt", 3)


@two_ranks.test(*KINDS)
def test_another_model_is_refused(kind):
    saved_after(kind, 1)
    others = [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 16}, {"vocab_size": 32}]
    for settings in [*others, {"num_attention_heads": 4}, {"attention_bias": True}, {"rope_theta": 50.0}]:
        with pytest.raises(ResumeError, match="holds another model"):
            tune(Tuning(kind, **settings), layout=DP2, ckpt_path="saved.ckpt")
    with pytest.raises(ResumeError, match="holds another model"):
        trainer_for(kind, DP2).validate(Tuning(kind, num_hidden_layers=1), packed(), ckpt_path="saved.ckpt")
    with pytest.raises(ResumeError, match="is a checkpoint for"):
        tune(KINDS[kind == KINDS[0]], layout=DP2, ckpt_path="saved.ckpt")


@two_ranks.test(*KINDS)
def test_without_strict_loading_the_weights_that_fit_are_loaded(kind):
    trained = saved_after(Tuning(kind, attention_bias=True), 2)
    lenient = Tuning(kind, rope_theta=10001.0)
    lenient.strict_loading = False
    modules = (trained, None), (lenient, "saved.ckpt"), (Tuning(kind), None)
    losses = [trainer_for(kind, DP2).validate(m, packed(), path, False)[0]["val_loss"] for m, path in modules]
    assert abs(losses[1] - losses[0]) < 0.1 < losses[2] - losses[1]


@two_ranks.test(*KINDS)
def test_other_samples_of_the_same_lengths_are_refused_unless_the_data_begins_anew(kind):
    for steps in (2, 3):  # inside an epoch, and at its end
        saved_after(kind, steps)
        with pytest.raises(ResumeError, match=r"holds other samples.*resume_data=False"):
            tune(kind, packed(chats(start=1)), DP2, "saved.ckpt")
    assert len(tune(kind, packed(chats(start=1)), DP2 | {"resume_data": False}, "saved.ckpt").losses) == 3


@two_ranks.test()
def test_samples_that_were_mended_in_place_resume_if_the_user_says_so():
    saved_after("fsdp2", 2)
    layout = DP2 | {"checks": Checks(same_data=False)}
    assert len(tune("fsdp2", packed(chats(start=1)), layout, "saved.ckpt").losses) == 4


class Levels(Dataset):
    level = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {key: torch.tensor(ids) for key, ids in chats(start=self.level)[index].items()}


class Curriculum(L.Callback):
    def __init__(self, data):
        self.data = data

    def on_train_epoch_end(self, *_):
        self.data.level += 1

    def state_dict(self):
        return {"level": self.data.level}

    def load_state_dict(self, state):
        self.data.level = state["level"]


@two_ranks.test()
def test_a_dataset_that_the_run_changes_and_restores_is_no_other_data():
    def run(steps, **options):
        data = Levels()
        return tune("fsdp2", DataLoader(data), DP2, callbacks=[Curriculum(data)], max_steps=steps, **options)

    whole = run(9).losses
    for steps in (3, 6):
        run(steps).trainer.save_checkpoint("saved.ckpt")
        assert run(9, ckpt_path="saved.ckpt").losses == whole[steps:]


class SetsTheLevel(L.Callback):
    def __init__(self, data, *hooks):
        for hook in hooks:
            setattr(self, hook, lambda trainer, _: setattr(data, "level", trainer.current_epoch))


@two_ranks.test()
def test_a_change_to_the_dataset_that_a_resume_inside_the_epoch_would_miss_is_refused():
    def run(steps, *hooks, **options):
        data = Levels()
        return tune("fsdp2", DataLoader(data), DP2, callbacks=[SetsTheLevel(data, *hooks)], max_steps=steps, **options)

    run(4, "on_train_epoch_start").trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(ResumeError, match="make the change in on_train_start too"):
        run(7, "on_train_epoch_start", ckpt_path="saved.ckpt")
    resumed = run(7, "on_train_epoch_start", "on_train_start", ckpt_path="saved.ckpt")
    assert resumed.losses == run(7, "on_train_epoch_start").losses[4:]


class Optimized(Tuning):
    def __init__(self, kind, optimizer, order=1):
        super().__init__(kind)
        self.optimizer, self.order = optimizer, order

    def configure_optimizers(self):
        groups = [{"params": [p for p in self.parameters() if p.ndim == ndim], "lr": ndim / 100} for ndim in (1, 2)]
        return self.optimizer(groups[:: self.order])


@two_ranks.test(*KINDS)
def test_another_optimizer_and_groups_in_another_order_are_refused(kind):
    saved_after(Optimized(kind, torch.optim.SGD), 1)
    with pytest.raises(ResumeError, match="trained with SGD, and this run has AdamW"):
        tune(Optimized(kind, torch.optim.AdamW), layout=DP2, ckpt_path="saved.ckpt")
    with pytest.raises(ResumeError, match="is in parameter group 0, and was saved in another"):
        tune(Optimized(kind, torch.optim.SGD, order=-1), layout=DP2, ckpt_path="saved.ckpt")


class KeepsAShard(Tuning):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = {"head": self.model.lm_head.weight.detach()}


@two_ranks.test()
def test_a_sharded_tensor_outside_the_shards_is_refused():
    with pytest.raises((ValueError, RuntimeError), match=r"checkpoint\['average'\]\['head'\] is a sharded tensor"):
        saved_after(KeepsAShard("fsdp2"), 1)


class NewDataInEveryEpoch(Tuning):
    def train_dataloader(self):
        return packed(chats(start=self.current_epoch))


@two_ranks.test()
def test_loaders_that_are_reloaded_may_bring_other_samples_in_a_new_epoch():
    def run(**options):
        module = NewDataInEveryEpoch("fsdp2")
        path = options.pop("ckpt_path", None)
        trainer_for("fsdp2", DP2, reload_dataloaders_every_n_epochs=1, **options).fit(module, ckpt_path=path)
        return module

    run(max_steps=3).trainer.save_checkpoint("saved.ckpt")
    assert run(ckpt_path="saved.ckpt").losses == run().losses[3:]


class SavesEverywhere(L.Callback):
    HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_after_backward")
    HOOKS += ("on_before_optimizer_step", "on_train_batch_end", "on_validation_end", "on_train_epoch_end")

    def __init__(self):
        self.steps = {}
        for hook in self.HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.save(trainer, hook))

    def save(self, trainer, hook):
        if trainer.global_step in (0, 3):
            trainer.save_checkpoint(path := f"{hook}-{trainer.global_step}.ckpt")
            self.steps[path] = trainer.global_step


@two_ranks.test(*KINDS)
def test_a_save_from_any_hook_leaves_the_run_as_it_was_and_resumes(kind):
    saves = SavesEverywhere()
    assert tune(kind, layout=DP2, val=packed(chats(2)), callbacks=[saves]).losses == unbroken(kind)
    assert len(saves.steps) == 12
    for path, step in saves.steps.items():
        assert_goes_on(kind, path, step)


class SavesTooSoon(Tuning):
    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.trainer.save_checkpoint("torn.ckpt")


@two_ranks.test(*KINDS)
def test_a_save_between_the_update_and_its_count_is_refused(kind):
    with pytest.raises(RuntimeError, match="the step is not counted yet"):
        tune(SavesTooSoon(kind), layout=DP2)


@contextmanager
def after_the_third_update(action):
    step, steps = torch.optim.AdamW.step, iter(range(1, 99))

    def acting(*args, **kwargs):
        step(*args, **kwargs)
        if next(steps) == 3:
            action()

    with patch.object(torch.optim.AdamW, "step", acting):
        yield


@two_ranks.test(*KINDS)
def test_ctrl_c_inside_the_optimizers_step_is_saved_as_a_whole_update(kind):
    saving = ModelCheckpoint("run", save_on_exception=True, save_last=True, every_n_train_steps=5)
    with after_the_third_update(lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit, match="1"):
        tune(kind, layout=DP2, callbacks=[saving])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    for name in ("last", "epoch=1-step=3"):
        assert_goes_on(kind, f"run/{name}.ckpt", 3)


@two_ranks.test(*KINDS)
def test_an_error_inside_the_optimizers_step_saves_nothing_and_keeps_the_link(kind):
    saving = ModelCheckpoint("run", save_on_exception=True, save_last="link", every_n_train_steps=1)
    saving._should_save_on_exception = lambda _: True  # Otherwise Lightning sees that step 2 has been saved.
    with after_the_third_update(lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        tune(kind, layout=DP2, callbacks=[saving])
    assert_goes_on(kind, "run/last.ckpt", 2)


@two_ranks.test(*KINDS)
def test_a_link_always_leads_to_a_whole_checkpoint_and_a_save_to_it_changes_no_other(kind):
    rmtree, link_was_whole = shutil.rmtree, []

    def watching(path, **options):
        if Path(path).name.startswith(".removing") and Path(path).exists():
            link_was_whole.append(Path("run/last.ckpt/trainer.pt").is_file())
        rmtree(path, **options)

    with patch("shutil.rmtree", watching):
        module = tune(kind, layout=DP2, max_steps=3, callbacks=[every_step(filename="{step}", save_last="link")])
    assert link_was_whole == [True] * (0 if module.global_rank else 2)
    saved_after(kind, 1, "run/last.ckpt")
    assert_goes_on(kind, "run/step=3.ckpt", 3)
    assert_goes_on(kind, "run/last.ckpt", 1)


@two_ranks.test(*KINDS)
def test_the_best_weights_alone_load_for_an_evaluation_and_are_refused_for_a_resume(kind):
    best = ModelCheckpoint("run", monitor="val_loss", save_top_k=1, save_weights_only=True)
    tune(kind, layout=DP2, val=packed(), callbacks=[best])
    (found,) = trainer_for(kind, {"cp": 2}).validate(Tuning(kind), packed(), best.best_model_path, verbose=False)
    assert (found["val_loss"], len(os.listdir("run"))) == (pytest.approx(best.best_model_score.item(), abs=1e-5), 1)
    with pytest.raises(KeyError, match="only the model"):
        tune(kind, layout=DP2, ckpt_path=best.best_model_path)
    with pytest.raises(ResumeError, match="holds only weights"):
        newest_checkpoint("run")


@two_ranks.test(*KINDS)
def test_a_folder_of_the_users_is_not_replaced(kind):
    module = tune(kind, layout=DP2, max_steps=1)
    on_the_first_rank(lambda: [Path("mine").mkdir(), Path("mine/notes.txt").touch()])
    with pytest.raises(OSError, match="exists and is no checkpoint"):
        module.trainer.save_checkpoint("mine")
    assert os.listdir("mine") == ["notes.txt"]


class Note:
    pass


class WithNote(Tuning):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = Note()


@two_ranks.test(*KINDS)
def test_a_checkpoint_with_the_users_own_objects_resumes_when_it_is_trusted(kind):
    saved_after(WithNote(kind), 2)
    module = Tuning(kind)
    trainer_for(kind, DP2).fit(module, packed(), ckpt_path=newest_checkpoint("."), weights_only=False)
    assert module.losses == pytest.approx(unbroken(kind).expected[2:], abs=1e-5)


class WithLateHead(Tuning):
    """One parameter never gets a gradient, and one gets its first in the fourth step."""

    def sharded(self, model):
        model.unused, model.late = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        torch.nn.init.ones_(model.late.weight)
        model.register_forward_hook(self.add_the_late_one)
        return super().sharded(model)

    def add_the_late_one(self, model, _, output):
        if self.global_step >= 3:
            output.logits = output.logits * model.late.weight.mean()


@two_ranks.test()
def test_parameters_without_a_gradient_so_far_resume_without_a_state():
    saved_after(WithLateHead("fsdp2"), 2)
    resumed = tune(WithLateHead("fsdp2"), layout=DP2, ckpt_path="saved.ckpt")
    assert resumed.losses == tune(WithLateHead("fsdp2"), layout=DP2).losses[2:]
    assert resumed.model.unused.weight not in resumed.trainer.optimizers[0].state


class OnMeta(Tuning):
    def __init__(self, then):
        super().__init__("fsdp2")
        self.then = then

    def configure_model(self):
        with torch.device("meta"):
            model = type(plain := llama())(plain.config)
        self.model = self.sharded(model)
        if "empties" in self.then:
            model.to_empty(device=self.device)
            model.model.rotary_emb.inv_freq.fill_(7.0)  # Whatever the memory held.
        if "initialises" in self.then:
            model.init_weights()


@two_ranks.test()
def test_a_model_from_the_meta_device_resumes_with_its_rope_or_is_refused():
    saved_after("fsdp2", 2)
    with pytest.raises(ValueError, match=r"inv_freq' would be left as uninitialised memory.*init_weights"):
        tune(OnMeta(""), layout=DP2, ckpt_path="saved.ckpt")
    with pytest.raises(ValueError, match="would be left as uninitialised memory"):
        tune(OnMeta(""), layout=DP2)
    with pytest.raises(ResumeError, match="inv_freq"):
        tune(OnMeta("empties"), layout=DP2, ckpt_path="saved.ckpt")
    resumed = tune(OnMeta("empties and initialises"), layout=DP2, ckpt_path="saved.ckpt")
    assert resumed.losses == pytest.approx(unbroken("fsdp2").expected[2:], abs=1e-5)


class Stock(Tuning):
    """For Lightning's own strategies, where each rank trains on all the samples."""

    def configure_model(self):
        self.model = llama()
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            torch.distributed.fsdp.fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, _):
        return loss_alone(self.model, chats())


@two_ranks.test("single file", "sharded")
def test_fsdp2_resumes_what_lightnings_own_strategies_saved(form):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 2}

    def stock(steps):
        strategy = ModelParallelStrategy(2, 1) if form == "sharded" else "ddp"
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", max_steps=steps, **quiet)
        trainer.fit(module := Stock("fsdp2"), DataLoader(range(99)))
        return module

    stock(2).trainer.save_checkpoint("stock.ckpt")
    resumed = tune("fsdp2", packed(samples_per_step=12), DP2, "stock.ckpt", max_steps=4)
    assert resumed.losses == pytest.approx(stock(4).losses[2:], abs=1e-5)


class Killer(L.Callback):
    """Saves after every step. In the save of `step` it kills a rank, after a share of the time that the last took."""

    def __init__(self, path, step, rank, share):
        self.path, self.step, self.rank, self.share, self.seconds = path, step, rank, share, 0.0

    def on_train_batch_end(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (self.step, self.rank):
            threading.Timer(self.share * self.seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
        for _ in range(1000 if trainer.global_step == self.step else 1):  # Until it is killed, should this be quicker.
            started = time.perf_counter()
            trainer.save_checkpoint(self.path)
            self.seconds = time.perf_counter() - started


def resume_and_be_killed(kind, folder, trial, moment):
    """One launch checks the trial before it and then makes its own, which halves their number."""
    if trial:
        losses = tune(kind, layout=DP2, ckpt_path=folder / f"{trial - 1}.ckpt").losses
        on_the_first_rank(lambda: torch.save(losses, folder / f"{trial - 1}.losses"))
    if moment is None:
        return unbroken(kind).expected
    tune(kind, layout=DP2, callbacks=[Killer(folder / f"{trial}.ckpt", *moment)])


@pytest.mark.parametrize("kind", KINDS)
def test_runs_that_are_killed_at_random_moments_of_a_save_resume_with_the_unbroken_curve(kind, tmp_path):
    draws = random.Random(kind)
    moments = [(draws.randint(3, 4), draws.randint(0, 1), (tenth + draws.random()) / 9) for tenth in range(10)]
    for trial, moment in enumerate(moments):
        with pytest.raises((ChildProcessError, AssertionError), match=r"died with -9|Connection (closed|reset)"):
            on_ranks(2, resume_and_be_killed, kind, tmp_path, trial, moment)
    whole = on_ranks(2, resume_and_be_killed, kind, tmp_path, len(moments), None)[0]
    for trial, (step, _, _) in enumerate(moments):
        losses = torch.load(tmp_path / f"{trial}.losses")
        assert losses in (whole[step - 1 :], whole[step:]), trial
