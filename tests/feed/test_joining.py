"""A loader that was used before the ranks joined still gives each sample once."""

import itertools
import os

import lightning as L
import torch
import torch.distributed as dist
from feeds import on_each, staged
from processes import on_ranks
from runs import QUIET
from torch.utils.data import DataLoader

from nemo_datastep import PackedLoader, RoundRobin, current_rank


def samples():
    return [{"input_ids": [1, 2], "id": number} for number in range(12)]


def own_stream():
    rank = current_rank()
    return iter(DataLoader(samples()[rank.dp :: rank.topology.dp]))


LOADERS = {
    "packed": lambda: PackedLoader(samples(), max_tokens=8, samples_per_step=2, shuffle=False),
    "staged": lambda: staged(("a", 0, DataLoader(samples()))),
    "rotation": lambda: RoundRobin([DataLoader(samples())]),
}


def ids_of(batches):
    return [int(number) for batch in batches for number in batch["id"]]


def state_after_two_steps(make):
    list(itertools.islice(loader := make(), 2))
    return loader.state_dict()


class Notes(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def used_before_joining(states):
    loaders = {}
    for kind, make in LOADERS.items():
        next(iter(looked_at := make()))
        next(begun := iter(make()))
        loaders |= {(kind, "looked at"): looked_at, (kind, "begun"): begun}
    for kind, make in (LOADERS | {"stream": lambda: staged(("a", 0, own_stream))}).items():
        (loaded := make()).load_state_dict(states[kind][int(os.environ["RANK"])])
        loaders[kind, "loaded"] = loaded
    next(iter(under_ddp := LOADERS["packed"]()))
    assert not dist.is_initialized()
    L.Trainer(strategy="ddp", devices=2, max_epochs=1, **QUIET).fit(module := Notes(), under_ddp)
    return {case: ids_of(loader) for case, loader in loaders.items()} | {("packed", "DDP"): ids_of(module.seen)}


def test_a_look_or_a_loaded_state_before_the_process_group_exists_does_not_make_every_rank_read_all():
    makers = LOADERS | {"stream": lambda: staged(("a", 0, own_stream))}
    states = {kind: on_each(2, lambda make=make: state_after_two_steps(make)) for kind, make in makers.items()}
    first, second = on_ranks(2, used_before_joining, states)
    assert len(first) == 11
    for (kind, use), ids in first.items():
        assert sorted(ids + second[kind, use]) == list(range(4 if use == "loaded" else 0, 12)), (kind, use)
