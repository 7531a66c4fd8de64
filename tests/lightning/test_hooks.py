"""What the user's steps and hooks do counts on all ranks and at every step, under both strategies."""

import functools
import random
import threading
import time

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.random import rand
from processes import Together, alone
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset
from tuning import DP2, KINDS, Tuning, chats, llama, loss_alone, packed, trainer_for, tune, unbroken

from nemo_datastep import DataStep, ResumeError, gather_sequence, split_sequence
from nemo_datastep.transformers import causal_lm_step

two_ranks = Together(2)


def rows(count=12):
    return [{key: torch.tensor(ids) for key, ids in sample.items()} for sample in chats(count)]


@two_ranks.test(*KINDS)
def test_stop_iteration_from_a_step_or_a_hook_is_an_error(kind):
    hooks = ("training_step", "validation_step", "on_train_batch_end", "on_validation_batch_end", "on_train_epoch_end")
    for hook in hooks:
        module = type("Stops", (Tuning,), {hook: lambda self, batch=None, *_: next(iter(()))})(kind)
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            tune(module, layout=DP2, val=packed())


class StopsOneRank(L.Callback):
    def __init__(self, hook, step):
        def stop(trainer, *_):
            trainer.should_stop |= (trainer.global_rank, trainer.global_step) == (1, step)

        setattr(self, hook, stop)


@two_ranks.test(*KINDS)
def test_should_stop_on_one_rank_stops_all_after_that_step(kind):
    for hook, step, steps_made in (
        ("on_train_batch_start", 1, 2),
        ("on_after_backward", 0, 1),
        ("on_train_batch_end", 2, 2),
        ("on_train_batch_end", 3, 3),
        ("on_validation_end", 3, 3),
        ("on_train_epoch_end", 3, 3),
    ):
        module = tune(kind, layout=DP2, val=packed(chats(4)), callbacks=[StopsOneRank(hook, step)])
        assert module.losses == pytest.approx(unbroken(kind).expected[:steps_made], abs=1e-5), hook
    assert tune(kind, layout=DP2, min_steps=6, callbacks=[StopsOneRank("on_train_batch_end", 1)]).losses == unbroken(
        kind
    )


def with_one_target(row):
    return row | {"labels": row["labels"].masked_fill(torch.arange(row["labels"].shape[-1]) != 2, -100)}


class Edits(L.Callback):
    def __init__(self, how):
        self.how = how

    def on_train_batch_start(self, trainer, module, batches, *_):
        for at, batch in enumerate(batches):
            if self.how == "a key":
                batch["labels"] = with_one_target(batch)["labels"]
            elif self.how == "in place":
                batch["labels"].numpy()[:] = with_one_target(batch)["labels"].numpy()
            else:
                batches[at] = with_one_target(batch)

    on_validation_batch_start = on_train_batch_start


@two_ranks.test(*KINDS)
def test_a_hooks_change_to_a_batch_holds_at_every_step(kind):
    def run(data, **options):
        module = tune(
            kind, DataLoader(data), {"cp": 2}, val=DataLoader(data), max_steps=7, val_check_interval=7, **options
        )
        return module.losses, module.trainer.callback_metrics["val_loss"]

    expected = run([with_one_target(row) for row in rows(7)])
    for how in ("a key", "in place", "the batch"):
        assert run(rows(7), callbacks=[Edits(how)]) == expected, how


class Counting(Tuning):
    """Under FSDP2 its training step also calls a frozen model, which it keeps out of its checkpoints."""

    def __init__(self, kind):
        super().__init__(kind)
        self.trained = self.validated = 0

    def configure_model(self):
        super().configure_model()
        self.hidden = [self.sharded(llama().requires_grad_(False))] if self.kind == "fsdp2" else []
        self.reference = fully_shard(torch.nn.Linear(2, 2).requires_grad_(False)) if self.kind == "fsdp2" else None

    def training_step(self, batch):
        self.trained += 1
        for model in self.hidden:
            self.reference(torch.ones(2))
            self.loss_of(batch)  # as for a metric, with gradients on and no part in the loss
            with torch.no_grad():
                causal_lm_step(model, batch)
        return self.loss_of(batch)

    def validation_step(self, batch):
        self.validated += 1
        return self.loss_of(batch)


@two_ranks.test(*KINDS)
def test_a_rank_without_a_batch_joins_every_models_collectives_and_its_steps_count_nothing(kind):
    model, expected = llama(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, eps=1e-4)
    for samples in (chats(3)[:2], chats(3)[2:]):
        optimizer.zero_grad()
        (loss := loss_alone(model, samples)).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.8
        expected.append(loss.item())
    module = tune(
        Counting(kind), DataLoader(rows(3)), DP2, val=DataLoader(rows(1)), max_steps=2, num_sanity_val_steps=1
    )
    assert (module.trained, module.validated) == ((1, 0) if module.global_rank else (2, 2))
    assert module.losses == pytest.approx(expected, abs=1e-5)
    trained = loss_alone(model, chats(1)).item()
    assert module.trainer.callback_metrics["val_loss"].item() == pytest.approx(trained, abs=1e-5)


class Gathers(Tuning):
    def predict_step(self, batch):
        whole = gather_sequence(batch["input_ids"], length=8)
        assert torch.equal(split_sequence(whole), batch["input_ids"])
        return whole


@two_ranks.test(*KINDS)
def test_in_a_step_gathering_and_splitting_follow_the_cut_that_was_made(kind):
    ids = torch.arange(8)[None]
    for split, more in (("contiguous", {}), ("zigzag", {"position_ids": ids % 4})):
        module = Gathers(kind)
        module.data_step = DataStep(split=split)
        found = trainer_for(kind, {"cp": 2}).predict(module, DataLoader([{"input_ids": ids} | more], batch_size=None))
        assert [whole.tolist() for whole in found] == [ids.tolist()] * (module.global_rank == 0)


@two_ranks.test()
def test_a_position_that_the_user_loaded_is_refused_rather_than_lost():
    first, second = packed(), packed()
    next(first.steps())
    second.load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match="has a state loaded"):
        tune("fsdp2", second, DP2)


class DrawsLate(Dataset):
    """Its first steps draw nothing, so it is read in the thread. Its waits make the two threads overlap."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.005)
        ids = torch.randint(24, (6,)) if index >= 5 else torch.arange(6) + index
        time.sleep(0.005)
        return {"input_ids": ids, "labels": ids}


class HiddenDropout(Tuning):
    """It leaves the generator as it found it, as megatron-core's attention does."""

    def training_step(self, batch):
        with torch.random.fork_rng(devices=[]):
            kept = [time.sleep(0.002) or F.dropout(torch.ones(50)).mean() for _ in range(10)]
        total, count = self.loss_of(batch)
        return total * torch.stack(kept).mean(), count


def with_and_without_the_thread(kind):
    layouts = ({"prefetch": False}, {}, {})
    return [tune(HiddenDropout(kind), DataLoader(DrawsLate()), layout, max_steps=8).losses for layout in layouts]


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_beside_a_dataset_that_draws_in_the_thread_gives_the_same_run_every_time(kind):
    expected, *threaded = alone(with_and_without_the_thread, kind)
    assert threaded == [expected] * 2


DRAWS = {
    "python": lambda: random.random(),
    "python, imported by name": functools.partial(random.randrange, 10**9),
    "numpy": lambda: np.random.rand(),
    "numpy, imported by name": lambda: rand(),
    "torch": lambda: torch.rand(()).item(),
}


class StartsDrawing(Tuning):
    """Its first draw comes while the thread is inside the dataset."""

    def __init__(self, kind, draw):
        super().__init__(kind)
        self.draw, self.drawn = draw, []

    def training_step(self, batch):
        if self.global_step >= 3:
            time.sleep(0.02)
            self.drawn.append(self.draw())
        return self.loss_of(batch)


class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.05 * (threading.current_thread() is not threading.main_thread()))
        return super().__getitem__(index)


def late_draws(kind):
    def drawn(draw, prefetch):
        L.seed_everything(1)
        return tune(StartsDrawing(kind, draw), DataLoader(Slow(rows(8))), {"prefetch": prefetch}).drawn

    return [{name: drawn(draw, prefetch) for name, draw in DRAWS.items()} for prefetch in (False, True)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_begins_to_draw_late_gets_the_same_numbers_with_the_thread(kind):
    expected, threaded = alone(late_draws, kind)
    assert threaded == expected


@two_ranks.test()
def test_an_error_under_fsdp2_does_not_name_the_other_strategy():
    tune("fsdp2", layout=DP2, max_steps=1).trainer.save_checkpoint("saved.ckpt")
    for data, options in (
        (packed(chats(9)), {"ckpt_path": "saved.ckpt"}),
        (packed(), {"ckpt_path": "missing.ckpt"}),
        (packed(), {"accumulate_grad_batches": 2}),
        (DataLoader(rows(12 + torch.distributed.get_rank())), {}),
    ):
        with pytest.raises((ValueError, OSError)) as caught:
            tune("fsdp2", data, DP2, **options)
        assert "Megatron" not in str(caught.value)
