"""Steps and stages under Lightning and Fabric without `MegatronStrategy`."""

import itertools
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from batches import ids
from lightning.pytorch.cli import LightningCLI
from models import Module, loader
from processes import Launch, alone, on_ranks, python
from runs import QUIET
from torch.utils.data import DataLoader

from nemo_datastep import (
    BatchError,
    Checks,
    DataExhausted,
    DataStage,
    DataStep,
    Field,
    RoundRobin,
    StagedLoader,
    current_rank,
    default_data_step,
)


def rows(start=0):
    return DataLoader([{"tokens": row} for row in ids(2, 4, start)])


def later_rows():
    return rows(100)


class Stock(L.LightningModule):
    def __init__(self, data_step: DataStep = default_data_step, stages: list[DataStage] | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.data_step, self.stages = data_step, stages
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def train_dataloader(self):
        return StagedLoader(self.stages) if self.stages else rows()

    def training_step(self, dataloader_iter):
        tokens = self.data_step(dataloader_iter)["tokens"]
        assert tokens.device == self.device
        self.seen.append(tokens[0, 0].item())
        return self.weight * tokens.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def stock_fit(devices, stages=None):
    module = Stock(stages=stages)
    L.Trainer(devices=devices, max_epochs=1, **QUIET).fit(module)
    return module.seen


def test_the_step_works_on_one_device_and_under_ddp():
    assert alone(stock_fit, 1) == [0, 2, 4, 6]
    first, second = on_ranks(2, stock_fit, 2)
    assert (len(first), sorted(first + second)) == (2, [0, 2, 4, 6])


def test_stages_are_divided_among_ddps_ranks():
    assert on_ranks(2, stock_fit, 2, [DataStage("a", 0, rows), DataStage("b", 1, later_rows)]) == [
        [0, 100, 104],
        [2, 102, 106],
    ]


def on_another_device():
    class Elsewhere(Stock):
        def training_step(self, dataloader_iter):
            self.trainer.strategy._root_device = torch.device("meta")
            raise LookupError(default_data_step(dataloader_iter)["tokens"].device.type)

    with pytest.raises(LookupError) as caught:
        L.Trainer(**QUIET).fit(Elsewhere())
    return str(caught.value)


def test_the_batch_follows_the_trainers_device():
    assert alone(on_another_device) == "meta"


def under_fabric():
    fabric = L.Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    batches, seen = iter(fabric.setup_dataloaders(rows(), move_to_device=False)), []
    with pytest.raises(StopIteration):  # noqa: PT012
        while True:
            seen += default_data_step(batches, device=fabric.device)["tokens"].tolist()
    return seen


def test_the_step_works_under_fabric():
    assert on_ranks(2, under_fabric) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


class TakesBatches(Stock):
    def training_step(self, batch):
        return super().training_step(iter([batch]))


def stock_resumes(module_class, make_loader):
    def run(steps, path=None):
        trainer, module = L.Trainer(max_steps=steps, **QUIET), module_class()
        trainer.fit(module, make_loader(), ckpt_path=path)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return module.seen

    return [run(stop) + run(5, f"{stop}.ckpt") for stop in range(1, 5)]


def two_stages():
    return StagedLoader([DataStage("a", 0, rows), DataStage("b", 3, later_rows)])


def rotation():
    return RoundRobin([rows, later_rows])


def every_stock_resume():
    stages = [stock_resumes(module, two_stages) for module in (Stock, TakesBatches)]
    in_epochs = TakesBatches()
    L.Trainer(max_steps=5, limit_train_batches=2, **QUIET).fit(in_epochs, two_stages())
    return stages, in_epochs.seen, stock_resumes(TakesBatches, rotation)


def test_no_batch_is_lost_to_lightnings_prefetching():
    stages, in_epochs, rotating = alone(every_stock_resume)
    assert (in_epochs, stages) == ([0, 2, 4, 100, 102], [[in_epochs] * 4] * 2)
    assert rotating == [[0, 100, 2, 102, 4]] * 4


CONFIG = """
model:
  data_step:
    split: contiguous
    fields:
      advantages: {on: [first, last], seq_dim: 1}
  stages:
    - {name: a, start_step: 0, loader: "test_stock_lightning:rows"}
    - {name: b, start_step: 2, loader: test_stock_lightning.later_rows}
trainer: {accelerator: cpu, max_steps: 3, enable_progress_bar: false}
"""
STEP = DataStep({"advantages": Field(on=("first", "last"), seq_dim=1)}, split="contiguous")


def from_yaml():
    Path("config.yaml").write_text(CONFIG)
    sys.argv[1:] = []
    cli = LightningCLI(Stock, args=["fit", "--config", "config.yaml"])
    loaded = Stock.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    again = LightningCLI(Stock, args=["fit", "--config", f"{cli.trainer.log_dir}/config.yaml"])
    return cli.model.seen, again.model.seen, loaded.data_step, [stage.name for stage in loaded.stages]


def test_steps_and_stages_come_from_lightning_cli_yaml():
    assert alone(from_yaml) == ([0, 2, 100], [0, 2, 100], STEP, ["a", "b"])


class Configured(Module):
    def __init__(self):
        super().__init__(num_layers=1)

    def train_dataloader(self):
        return loader(4)


def strategy_from_yaml():
    settings = "{class_path: nemo_datastep.MegatronStrategy, init_args: {microbatches: 2, checks: {steps: 9}}}"
    Path("config.yaml").write_text(f"trainer: {{accelerator: cpu, max_epochs: 1, strategy: {settings}}}")
    sys.argv[1:] = []
    cli = LightningCLI(Configured, args=["fit", "--config", "config.yaml"])
    return cli.model.seen, cli.trainer.strategy.checks


def test_the_strategy_comes_from_lightning_cli_yaml():
    assert alone(strategy_from_yaml) == ([[0, 1], [2, 3]], Checks(steps=9))


def save_with_hyperparameters(folder):
    trainer = L.Trainer(max_steps=1, accelerator="cpu", default_root_dir=folder)
    trainer.fit(Stock(STEP, [DataStage("a", 0, rows)]))
    trainer.save_checkpoint(folder / "a.ckpt")


def test_saved_hyperparameters_load_under_the_safe_default_in_a_new_process(tmp_path):
    alone(save_with_hyperparameters, tmp_path)
    code = "import torch; from nemo_datastep import DataStep; print(torch.load('a.ckpt')['hyper_parameters'])"
    run = python("-c", code, cwd=tmp_path)
    assert repr(STEP) in run.stdout, run.stderr
    assert "loader='test_stock_lightning:rows'" in run.stdout


two_ranks = Launch(2)


def under_ddp(data, module_class=TakesBatches, path=None, **limits):
    trainer, module = L.Trainer(devices=2, **limits or {"max_epochs": 1}, **QUIET), module_class()
    trainer.fit(module, StagedLoader([DataStage("a", 0, data)]), ckpt_path=path)
    trainer.save_checkpoint("last.ckpt")
    return module.seen


@two_ranks.case
def uneven_ranks():
    def stream():
        return itertools.islice(rows(), current_rank().dp, 3, 2)

    seen = []
    for data, module_class in itertools.product((DataLoader(rows().dataset[:3]), stream), (Stock, TakesBatches)):
        with pytest.raises(DataExhausted, match="Step 1 in stage 'a': the data ends on some DP ranks"):
            under_ddp(data, module_class)
        seen += under_ddp(data, module_class, max_steps=1)
    return seen


def test_under_ddp_only_a_step_that_some_ranks_lack_is_refused():
    assert two_ranks[uneven_ranks] == [[0] * 4, [2] * 4]


@two_ranks.case
def sharded_dataset():
    with pytest.raises(BatchError) as caught:
        under_ddp(lambda: DataLoader(rows().dataset[current_rank().dp :: 2]))
    return str(caught.value)


def test_under_ddp_a_dataset_that_is_sharded_already_is_refused():
    assert all("another dataset on each DP rank" in message for message in two_ranks[sharded_dataset])


@two_ranks.case
def resumed_under_ddp():
    kinds = Stock, TakesBatches
    return [under_ddp(rows, kind, max_steps=1) + under_ddp(rows, kind, "last.ckpt", max_steps=2) for kind in kinds]


def test_under_ddp_every_rank_resumes():
    assert two_ranks[resumed_under_ddp] == [[[0, 4]] * 2, [[2, 6]] * 2]
