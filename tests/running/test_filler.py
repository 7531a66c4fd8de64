"""A rank that is short of data runs the model too, and changes nothing by it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import MegatronModule
from models import Module, assert_same_shards, fit, loader, microbatch, shards, tiny_gpt, trainer
from processes import alone, on_ranks
from variants import BALANCE, moe_gpt, mtp_gpt

from nemo_datastep import MegatronParallel, Topology, current_rank
from nemo_datastep.megatron import ModelChunks, gpt_forward_step, parallel_run, transformer_config

RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
OVERLAP = {"ddp_config": DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=500)}
CASES = {  # a model, the wrapper's options, and each step's number of batches
    "balance": (partial(moe_gpt, **BALANCE), {}, [1, 3]),
    "by sequence": (partial(moe_gpt, **BALANCE, moe_router_load_balancing_type="seq_aux_loss"), {}, [1, 3]),
    # Over several microbatches, this loss depends on how they are grouped.
    "global": (partial(moe_gpt, **BALANCE, moe_router_load_balancing_type="global_aux_loss"), {}, [1, 1]),
    "recomputed": (partial(moe_gpt, **BALANCE, **RECOMPUTED), {}, [3]),
    "MTP": (mtp_gpt, {}, [1, 3]),
    "overlap": (partial(tiny_gpt, num_layers=2), OVERLAP, [1, 3, 1]),
}


def short_steps(layout):
    results = {}
    with parallel_run(**layout, cuda=False) as rank:
        for name, (build, options, counts) in CASES.items():
            shown = []

            def forward_step(chunk, batch):
                shown.append(int(batch["id"]))  # noqa: B023
                return gpt_forward_step(chunk, batch)

            model = MegatronParallel(build(), forward_step=forward_step, **options)
            for step, count in enumerate(counts):
                own = range(10 * step + rank.dp, 10 * step + count, rank.topology.dp)
                loss = model(map(microbatch, own), 3).item()
                biases = [buffer.tolist() for key, buffer in model.named_buffers() if key.endswith("expert_bias")]
                results[name, step] = loss, shards(model.chunks, lambda parameter: parameter.grad), biases
                assert shown == list(own)
                shown.clear()
    return results


@pytest.mark.parametrize("layout", [{"dp": 2}, {"dp": 2, "pp": 2}], ids=str)
def test_a_filler_changes_no_loss_gradient_or_expert_bias(layout):
    of_ranks = on_ranks(Topology(**layout).world_size, short_steps, layout)
    for case, (loss, gradients, biases) in alone(short_steps, {}).items():
        assert [own[case][0] for own in of_ranks] == pytest.approx([loss] * len(of_ranks), abs=1e-5), case
        assert_same_shards([own[case][1] for own in of_ranks], gradients)
        assert [bias for own in of_ranks[1::2] for bias in own[case][2]] == biases, case


class Meets(MegatronModule):
    def __init__(self, config, **_):
        super().__init__(config)
        self.norm, self.pre_process, self.post_process = torch.nn.BatchNorm1d(1), True, True

    def set_input_tensor(self, _):
        pass

    def forward(self, tokens):
        if self.training:
            dist.all_reduce(torch.ones(1), group=parallel_state.get_data_parallel_group())
        return self.norm(tokens[:, None].float())[:, 0] ** 2


class Custom(Module):
    def configure_model(self):
        config = transformer_config(num_layers=1, hidden_size=8, num_attention_heads=1)
        self.model = self.model or ModelChunks(partial(Meets, config))

    def training_step(self, batch):
        self.log("rows", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
        return self.model(batch["tokens"])

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()
        return self.model(batch["tokens"])


class Balanced(Module):
    def configure_model(self):
        self.model = self.model or moe_gpt(**BALANCE, moe_router_load_balancing_type="global_aux_loss")

    def predict_step(self, batch):
        return batch["id"]


def under_the_strategy():
    layout = {"dp": 2}
    balanced = fit(loader(5), layout, Balanced(), val=loader(1))
    predicted = trainer(layout).predict(balanced, loader(1, 7))
    custom = fit(loader(1), layout, Custom(), val=loader(1), num_sanity_val_steps=1)
    assert custom.trainer.callback_metrics["rows"] == 1
    assert custom.model[0].norm.num_batches_tracked == 1 - current_rank().dp
    return balanced.seen, balanced.validated, predicted, custom.validated


def test_steps_logs_and_predictions_do_not_see_a_filler():
    assert on_ranks(2, under_the_strategy) == [([[0], [2], [4]], [0], [7], [0, 0]), ([[1], [3]], [], [], [])]
