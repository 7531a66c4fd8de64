"""Random documents give the loss and gradients of each document alone, however they are written down."""

import functools
import random

import dialects
import pytest
from dialects import DIALECTS, NAMES
from models import assert_same_shards, shards, tiny_gpt
from processes import alone, on_ranks

from nemo_datastep import DataStep, MegatronParallel, Topology
from nemo_datastep.megatron import parallel_run
from nemo_datastep.testing import check_step

SEEDS = range(3)


def trained(model, batches):
    return model(iter(batches), len(batches)).item(), shards(model.chunks, lambda parameter: parameter.grad)


def gpt(positions):
    # Learned positions show a wrong offset, which rotary ones forgive.
    return tiny_gpt(num_layers=3 if positions == "rope" else 2, model={"position_embedding_type": positions})


def each_alone(positions):
    with parallel_run(cuda=False):
        model = MegatronParallel(gpt(positions))
        return [trained(model, dialects.alone(dialects.documents(seed))) for seed in SEEDS]


@functools.cache
def expected(positions):
    return alone(each_alone, positions)


def in_dialects(layout, positions, cases, own_step):
    with parallel_run(**layout, cuda=False):
        model, results = MegatronParallel(gpt(positions)), []
        for seed, names, written in cases:
            step = DataStep(labels=NAMES[names])
            model.data_step = (lambda batches, step=step: copied(step(batches))) if own_step else step
            results.append(trained(model, [dialects.written(dialects.documents(seed), names, written)]))
        return results


def copied(batch):
    return {key: value.clone() if hasattr(value, "clone") else value for key, value in batch.items()}


@pytest.mark.parametrize(
    ("layout", "positions", "share", "own_step"),
    [
        ({}, "learned_absolute", 1, False),
        ({"cp": 2}, "learned_absolute", 1, False),
        ({"cp": 3}, "rope", 1 / 4, False),
        ({"pp": 3}, "rope", 1 / 4, False),
        ({"pp": 2, "cp": 2}, "learned_absolute", 1 / 4, True),
    ],
    ids=str,
)
def test_every_dialect_gives_the_loss_and_gradients_of_each_document_alone(layout, positions, share, own_step):
    cases = [(seed, *dialect) for seed in SEEDS for dialect in DIALECTS]
    cases = random.Random(str(layout)).sample(cases, int(len(cases) * share))
    of_ranks = on_ranks(Topology(**layout).world_size, in_dialects, layout, positions, cases, own_step)
    for number, case in enumerate(cases):
        loss, gradients = expected(positions)[case[0]]
        assert [own[number][0] for own in of_ranks] == pytest.approx([loss] * len(of_ranks), abs=1e-5), case
        assert_same_shards([own[number][1] for own in of_ranks], gradients)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("topology", [Topology(pp=2), Topology(pp=2, cp=3)], ids=["pp", "pp and cp"])
def test_check_step_follows_every_dialect(topology):
    for seed, (names, layout) in enumerate(DIALECTS):
        check_step(DataStep(labels=NAMES[names]), dialects.written(dialects.documents(seed), names, layout), topology)
