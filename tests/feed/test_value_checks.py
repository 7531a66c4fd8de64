"""Ids, labels and floats are checked at every step."""

import threading
from dataclasses import dataclass

import pytest
import torch
from batches import ids
from models import Module, fit, microbatch, samples, tiny_gpt
from processes import alone, on_ranks
from torch.nested import nested_tensor
from torch.utils.data import DataLoader

from nemo_datastep import BatchError, Checks, MegatronParallel, default_data_step
from nemo_datastep.megatron import parallel_run

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"rejected_input_ids": ids(start=60)}, r"'rejected_input_ids' holds 64 at \[0, 4\]"),
        ({"chosen_input_ids": ids(), "chosen_labels": ids() - 1}, "'chosen_labels' holds -1"),
        ({"input_ids": nested_tensor([ids()[0], ids(3, start=62)[0]], layout=torch.jagged)}, "'input_ids' holds 64"),
        ({"tokens": ids(start=60).to(torch.uint16)}, "'tokens' holds 64"),
        ({"advantages": torch.tensor([[0, -INF]]).bfloat16()}, r"'advantages' holds -inf at \[0, 1\]"),
        ({"attention_mask": torch.tensor([[INF, -INF, NAN]])}, r"holds nan at \[0, 2\]"),
        ({"scale": torch.tensor(NAN)}, "'scale' holds nan"),
    ],
)
def test_a_bad_value_is_named(batch, message):
    with pytest.raises(BatchError, match=message):
        Checks(vocab_size=64).check_values(batch)


@pytest.mark.parametrize(
    "batch",
    [
        {"chosen_input_ids": ids(), "chosen_labels": ids() - 1, "chosen_loss_mask": ids() > 0},
        {"attention_mask": torch.tensor([[INF, -INF]]), "large": torch.full((4,), 3e38), "empty": torch.ones(0)},
    ],
)
def test_what_is_not_trained_on_or_may_be_infinite_passes(batch):
    assert Checks(vocab_size=64).bad_value([batch], None) is None


threads = []


@dataclass(frozen=True)
class Noting(Checks):
    def check_values(self, batch):
        threads.append(threading.current_thread() is threading.main_thread())
        super().check_values(batch)


def late_label(layout, own_step):
    rows = samples(8 * layout.get("dp", 1))
    rows[6 * layout.get("dp", 1)]["labels"][0] = 9999
    module = Module((lambda batches: default_data_step(batches)) if own_step else None, num_layers=2)
    with pytest.raises(BatchError, match=r"Step 6 of 'train': .*holds 9999"):
        fit(DataLoader(rows), layout | {"checks": Noting()}, module)
    return len(module.losses), threads


@pytest.mark.parametrize("own_step", [False, True])
def test_a_late_label_is_refused_on_every_rank_by_the_thread_that_reads_ahead(own_step):
    for steps, in_main_thread in on_ranks(2, late_label, {"dp": 2}, own_step):
        assert (steps, in_main_thread[:7]) == (6, [True] * 3 + [False] * 4)


def plain_loop():
    with parallel_run(cuda=False):
        model, bad = MegatronParallel(tiny_gpt(num_layers=1)), microbatch(0) | {"extra": torch.tensor([NAN])}
        for _ in range(6):
            model(iter([microbatch(0)]))
        with pytest.raises(BatchError, match="Step 6: 'extra' holds nan"):
            model(iter([bad]))
        return MegatronParallel(model.chunks, checks=Checks(steps=0))(iter([bad])).item()


def test_a_plain_loop_checks_every_step_unless_checks_are_off():
    assert alone(plain_loop) > 0
