"""One module in several runs, under both strategies: nothing that it has learned is lost, and nothing piles up."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers
from processes import Together, on_ranks
from torch.utils.data import DataLoader
from tuning import DP2, KINDS, Tuning, chats, loss_alone, packed, trainer_for, tune, unbroken

from nemo_datastep import LayoutError, current_rank, live

two_ranks = Together(2)


def loss_of_the_saved(module):
    module.save("out")
    return pytest.approx(loss_alone(transformers.AutoModelForCausalLM.from_pretrained("out"), chats()).item(), abs=1e-5)


@two_ranks.test(*KINDS)
def test_evaluations_after_fit_see_the_trained_model(kind):
    module = tune(kind, layout=DP2)
    trained, model = loss_of_the_saved(module), module.model
    assert module.trainer.validate(module, packed(), verbose=False) == [{"val_loss": trained}]
    assert trainer_for(kind, DP2).test(module, packed(), verbose=False) == [{"test_loss": trained}]
    assert module.model is model


@two_ranks.test(*KINDS)
def test_the_trained_model_stays_when_it_is_wrapped_or_a_frozen_one_is_dropped(kind):
    module = Tuning(kind)
    module.reference = torch.nn.Linear(1, 1).requires_grad_(False)
    trained = loss_of_the_saved(tune(module, layout=DP2))
    del module.reference
    if kind == "fsdp2":
        module.model = torch.compile(module.model, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert module.trainer.validate(module, packed(), verbose=False) == [{"val_loss": trained}]


@two_ranks.test(*KINDS)
def test_weights_that_one_evaluation_loaded_stay_for_the_next(kind):
    first = tune(kind, layout=DP2)
    first.trainer.save_checkpoint("saved.ckpt")
    trainer, module = trainer_for(kind, DP2), Tuning(kind)
    trainer.validate(module, packed(), "saved.ckpt", verbose=False)
    assert trainer.test(module, packed(), verbose=False) == [{"test_loss": loss_of_the_saved(first)}]


@two_ranks.test()
def test_at_another_layout_fsdp2_keeps_the_model_and_megatron_refuses_to_replace_it():
    module = tune("fsdp2", layout=DP2)
    trained = loss_of_the_saved(module)
    assert trainer_for("fsdp2", {"cp": 2}).validate(module, packed(), verbose=False) == [{"val_loss": trained}]
    module = tune("megatron", layout={"tp": 2})
    module.trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(ValueError, match="would replace the trained 'model'"):
        trainer_for("megatron", {"pp": 2}).validate(module, packed())
    assert loss_of_the_saved(module).expected == trained
    found = trainer_for("megatron", {"pp": 2}).validate(module, packed(), "saved.ckpt", verbose=False)
    assert found == [{"val_loss": trained}]


@two_ranks.test()
def test_a_model_whose_groups_have_ended_is_refused_a_checkpoint():
    earlier = tune("megatron", layout={"pp": 2}, max_steps=1)
    tune("megatron", layout=DP2, max_steps=1)
    with pytest.raises(LayoutError, match="process groups have ended"):
        earlier.trainer.save_checkpoint("saved.ckpt")


def fit_on(module, steps, data):
    module.trainer.fit_loop.epoch_loop.max_steps = steps
    module.trainer.fit(module, data)


def rows():
    return [{key: torch.tensor(ids) for key, ids in sample.items()} for sample in chats()]


def own_rows():
    yield from DataLoader(rows()[current_rank().dp :: 2])


@two_ranks.test(*KINDS)
def test_further_fits_with_a_larger_max_steps_give_the_unbroken_run(kind):
    module = tune(kind, layout=DP2, max_steps=2)
    fit_on(module, 2, packed())  # It has nothing to do.
    fit_on(module, 3, packed())  # It began inside an epoch, and ends one.
    module.trainer.validate(module, packed(), verbose=False)
    fit_on(module, 4, loader := packed())
    fit_on(module, 6, loader)
    assert (module.losses, module.current_epoch) == (unbroken(kind), 2)


@two_ranks.test("shuffled", "generator")
def test_a_second_fit_goes_on_in_any_kind_of_loader(name):
    make = own_rows if name == "generator" else lambda: DataLoader(rows(), shuffle=True)
    module = tune("fsdp2", data := make(), DP2, max_steps=4)
    fit_on(module, 6, data)
    assert module.losses == tune("fsdp2", make(), DP2).losses


@two_ranks.test()
def test_a_second_fit_keeps_master_weights_and_the_distributed_optimizers_slices():
    options = {"layout": DP2 | {"distributed_optimizer": True}, "precision": "bf16-mixed"}
    module = tune("megatron", max_steps=2, **options)
    fit_on(module, 6, packed())
    assert module.losses == tune("megatron", **options).losses


class Seeing(Tuning):
    def on_train_batch_start(self, batches, _):
        self.first_ids = batches[0]["input_ids"][0].tolist()


@two_ranks.test()
def test_a_second_fit_on_other_data_reads_it_from_its_beginning_with_a_new_schedule():
    module = tune(Seeing("fsdp2"), DataLoader(rows()), DP2, max_steps=2)
    fit_on(module, 3, DataLoader(other := rows()[::-1]))
    assert module.first_ids == other[module.global_rank]["input_ids"].tolist()
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.03 * 0.8)


def threads_after_each_round(layouts):
    counts = []
    for _ in range(3):
        for kind, layout in layouts:
            tune(kind, layout=layout, max_steps=1)
        counts.append(len(os.listdir("/proc/self/task")))
    return counts


@two_ranks.test()
def test_threads_do_not_pile_up_across_fits():
    counts = threads_after_each_round([("fsdp2", DP2), ("megatron", {"pp": 2}), ("megatron", {"cp": 2})])
    assert counts == counts[:1] * 3, counts


class Timed(Tuning):
    def on_train_start(self):
        self.timeout = live.cp_group()._get_backend(torch.device("cpu")).options._timeout


def groups_of_cp_and_dp():
    layout = {"cp": 2, "dp": 2, "timeout": timedelta(seconds=80)}
    tune("fsdp2", layout=layout, max_steps=1)
    before = len(dist.distributed_c10d._world.pg_map)
    fsdp2 = tune(Timed("fsdp2"), packed(samples_per_step=3), layout)
    left = len(dist.distributed_c10d._world.pg_map) - before
    megatron = tune(Timed("megatron"), packed(samples_per_step=3), layout)
    assert fsdp2.losses == pytest.approx(megatron.losses, abs=1e-5)
    return left, fsdp2.timeout.total_seconds(), megatron.timeout.total_seconds()


def test_cp_groups_have_the_strategys_timeout_and_those_of_fsdp2_end_with_the_run():
    assert on_ranks(4, groups_of_cp_and_dp) == [(0, 80, 80)] * 4
