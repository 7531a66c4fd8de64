"""The distributed optimizer and expert parallelism give the curve that a run without them has."""

import lightning as L
import pytest
import torch
from models import Module, fit, loader
from processes import alone, on_ranks
from variants import BALANCE, moe_gpt, two_groups

from nemo_datastep import LayoutError, MegatronStrategy

TIED = {"gated_linear_unit": True, "model": {"share_embeddings_and_output_weights": True}}
ON = {"distributed_optimizer": True}


class Experts(Module):
    def configure_model(self):
        self.model = self.model or moe_gpt(**BALANCE)


def run(layout, steps=None, start=None, module=Module, **options):
    """Seven batches, of which a step has two: the last one is short."""
    module = module(optimizer=two_groups, num_layers=2, **TIED)
    limits = {"max_steps": steps} if steps else {"max_epochs": 2}
    layout = layout | {"microbatches": 2 // layout.get("dp", 1)}
    fit(loader(7), layout, module, ckpt_path=start, gradient_clip_val=0.5, **limits, **options)
    if steps:
        module.trainer.save_checkpoint(f"{steps}.ckpt")
    held = sum(state["exp_avg"].numel() for state in module.trainer.optimizers[0].state.values())
    return module.losses, held


def legs(*layouts, **options):
    stops = list(zip(layouts, (2, 5, None), (None, "2.ckpt", "5.ckpt"), strict=True))
    return [loss for layout, steps, start in stops for loss in run(layout, steps, start, **options)[0]]


def distributed():
    (plain, whole), (sliced, held) = run({"dp": 2}), run({"dp": 2} | ON)
    assert held < 0.55 * whole
    assert sliced == pytest.approx(plain, abs=1e-5)
    assert legs({"dp": 2} | ON, {"pp": 2} | ON, {"cp": 2}) == pytest.approx(plain, abs=1e-5)
    assert legs({"tp": 2}, {"cp": 2} | ON, {"tp": 2} | ON) == pytest.approx(plain, abs=1e-5)
    bf16 = {"precision": "bf16-mixed"}
    assert legs({"dp": 2} | ON, {"dp": 2}, {"dp": 2} | ON, **bf16) == pytest.approx(run({"dp": 2}, **bf16)[0], abs=1e-3)
    with pytest.raises(ValueError, match="AdamW, and not SGD"):
        fit(loader(2), {"dp": 2} | ON, Module(optimizer=lambda module: torch.optim.SGD(module.parameters())))
    with pytest.raises(ValueError, match=r"word_embeddings\.weight' in the optimizer"):
        fit(loader(2), {"dp": 2} | ON, Module(optimizer=lambda m: torch.optim.AdamW(list(m.parameters())[1:])))
    return True


def test_the_distributed_optimizer_holds_a_slice_and_its_checkpoints_load_with_or_without_it():
    assert all(on_ranks(2, distributed))


def with_experts(*layouts):
    return legs(*layouts, module=Experts)


@pytest.mark.parametrize(
    ("world", "layouts"),
    [
        (2, [{"dp": 2, "ep": 2}, {"dp": 2}, {"cp": 2, "ep": 2}]),
        (4, [{"tp": 2, "dp": 2, "ep": 2} | ON, {"tp": 2, "dp": 2, "ep": 2}, {"cp": 4, "ep": 2}]),
        (4, [{"dp": 2, "pp": 2, "ep": 2} | ON, {"dp": 2, "cp": 2, "ep": 2} | ON, {"dp": 2, "cp": 2, "ep": 4}]),
    ],
)
def test_experts_that_are_spread_give_the_curve_of_one_process(world, layouts):
    expected = pytest.approx(alone(with_experts, {}, {}, {}), abs=2e-5)
    assert on_ranks(world, with_experts, *layouts) == [expected] * world


class FrozenEmbedding(Module):
    def configure_model(self):
        super().configure_model()
        for name, parameter in self.named_parameters():
            parameter.requires_grad_("word_embeddings" not in name)


class Unfreezing(FrozenEmbedding):
    def on_train_batch_end(self, *_):
        self.requires_grad_()


def frozen(layout):
    with pytest.raises(LayoutError, match="unfrozen after the run began"):
        run(layout, module=Unfreezing)
    return run(layout, module=FrozenEmbedding)[0]


def test_a_frozen_embedding_freezes_its_tied_copy_and_stays_frozen():
    assert on_ranks(2, frozen, {"pp": 2}) == [pytest.approx(alone(frozen, {}), abs=1e-5)] * 2


def test_an_expert_size_that_does_not_fit_is_refused():
    with pytest.raises(LayoutError, match="ep=2 adds no processes"):
        L.Trainer(strategy=MegatronStrategy(ep=2), accelerator="cpu")
