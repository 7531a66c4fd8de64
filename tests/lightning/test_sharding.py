"""The distributed optimizer and expert parallelism give the curve that a run without them has."""

import lightning as L
import pytest
import torch
from models import Module, fit, loader
from processes import Launch, alone, on_ranks
from torch.nn.utils import clip_grad_norm_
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


two_ranks = Launch(2)


@two_ranks.case
def off_and_on():
    return run({"dp": 2}), run({"dp": 2} | ON)


def test_the_distributed_optimizer_holds_a_slice_of_the_state():
    assert all(held < 0.55 * whole for (_, whole), (_, held) in two_ranks[off_and_on])


def test_the_distributed_optimizer_gives_the_plain_curve():
    for (plain, _), (sliced, _) in two_ranks[off_and_on]:
        assert sliced == pytest.approx(plain, abs=1e-5)


@two_ranks.case
def resumed():
    return legs({"dp": 2} | ON, {"pp": 2} | ON, {"cp": 2}), legs({"tp": 2}, {"cp": 2} | ON, {"tp": 2} | ON)


def test_a_checkpoint_loads_with_or_without_the_distributed_optimizer():
    (plain, _), _ = two_ranks[off_and_on][0]
    assert two_ranks[resumed] == [(pytest.approx(plain, abs=1e-5),) * 2] * 2


@two_ranks.case
def resumed_in_bf16():
    bf16 = {"precision": "bf16-mixed"}
    return legs({"dp": 2} | ON, {"dp": 2}, {"dp": 2} | ON, **bf16), run({"dp": 2}, **bf16)[0]


def test_master_weights_load_with_or_without_the_distributed_optimizer():
    for found, unbroken in two_ranks[resumed_in_bf16]:
        assert found == pytest.approx(unbroken, abs=1e-3)


@two_ranks.case
def unserved():
    messages = []
    for make in (lambda m: torch.optim.SGD(m.parameters()), lambda m: torch.optim.AdamW(list(m.parameters())[1:])):
        with pytest.raises(ValueError, match="distributed_optimizer=True") as caught:
            fit(loader(2), {"dp": 2} | ON, Module(optimizer=make))
        messages.append(str(caught.value))
    return messages


def test_an_optimizer_that_cannot_be_distributed_is_refused_by_name():
    for other_kind, incomplete in two_ranks[unserved]:
        assert "AdamW, and not SGD" in other_kind
        assert "word_embeddings.weight' in the optimizer" in incomplete


class Edits(Module):
    """Each way in which a hook may change gradients."""

    def on_after_backward(self):
        first, second, *_ = self.parameters()
        first.grad, second.grad = None, -second.grad.to(second.dtype)

    def on_before_optimizer_step(self, _):
        self.losses.append(torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01).item())


class EditsMasters(Module):
    """The same, on the tensors that the optimizer steps."""

    def on_after_backward(self):
        first, second = (parameter.main_param for parameter in list(self.parameters())[:2])
        first.grad = None
        second.grad.copy_(-second.grad.bfloat16())

    def on_before_optimizer_step(self, _):
        masters = [parameter.main_param for parameter in self.parameters()]
        self.losses.append(torch.nn.utils.clip_grad_norm_(masters, 0.01).item())


@two_ranks.case
def with_hooks():
    def curve(layout, module=Edits, **options):
        # With so large an epsilon, the update follows the gradient's size.
        module = module(optimizer=lambda m: torch.optim.AdamW(m.parameters(), lr=9, eps=1, weight_decay=1e-3))
        return fit(loader(8), {"dp": 2} | layout, module, **options).losses

    bf16 = {"precision": "bf16-mixed"}
    masters = curve({}, EditsMasters, **bf16)
    return [(curve(ON), curve({})), (curve({}, **bf16), masters), (curve(ON, **bf16), masters)]


def test_hooks_see_and_change_whole_gradients_with_bf16_and_the_distributed_optimizer():
    for found, expected in two_ranks[with_hooks][1]:
        assert found == pytest.approx(expected, rel=1e-5)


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


class FreezesLater(Module):
    name = "linear_fc1"

    def on_train_batch_start(self, *_):
        if self.global_step == 2:
            chosen = [parameter for name, parameter in self.named_parameters() if self.name in name]
            self.frozen = [(parameter.requires_grad_(False), parameter.detach().clone()) for parameter in chosen]


@two_ranks.case
def frozen_later():
    kept = []
    for layout, options in (({"pp": 2}, {}), ({"dp": 2} | ON, {}), ({"dp": 2}, {"precision": "bf16-mixed"})):
        module = FreezesLater(optimizer=lambda m: torch.optim.AdamW(m.parameters(), lr=0.1), **TIED)
        fit(loader(8), layout, module, gradient_clip_val=1.0, **options)
        kept.append({torch.equal(*pair) for pair in module.frozen})
    return kept


def test_a_parameter_that_is_frozen_during_the_run_stops_moving():
    assert two_ranks[frozen_later] == [[{True}] * 3] * 2


@two_ranks.case
def embedding_frozen_later():
    module = type("Embedding", (FreezesLater,), {"name": "word_embeddings"})
    untied = fit(loader(4), {"pp": 2}, module())
    with pytest.raises(LayoutError, match="tied across stages was frozen"):
        fit(loader(4), {"pp": 2}, tied := module(**TIED))
    return len(untied.losses), len(tied.losses)


def test_freezing_an_embedding_during_the_run_is_refused_only_if_it_has_copies():
    assert two_ranks[embedding_frozen_later] == [(4, 2)] * 2


@two_ranks.case
def own_clipping():
    def outcome(layout, clip):
        module = type("Clips", (Module,), {"on_before_optimizer_step": clip})(num_layers=2)
        try:
            return len(fit(loader(2), layout, module).losses)
        except ValueError as error:
            return "gradient_clip_val" in str(error) and "refused"

    return [
        outcome({"pp": 2}, lambda module, _: clip_grad_norm_(module.parameters(), 1)),
        outcome({"tp": 2}, lambda module, _: clip_grad_norm_(module.parameters(), 1)),
        outcome({"dp": 2} | ON, lambda _, optimizer: clip_grad_norm_(optimizer.param_groups[0]["params"], 1)),
        outcome({"pp": 2}, lambda module, _: [clip_grad_norm_(parameter, 1) for parameter in module.parameters()]),
        outcome({"tp": 2}, lambda module, _: clip_grad_norm_(module.parameters(), float("inf"))),
    ]


def test_clipping_by_the_norm_of_one_ranks_part_is_refused():
    assert two_ranks[own_clipping] == [["refused"] * 3 + [2, 2]] * 2


def test_an_expert_size_that_does_not_fit_is_refused():
    with pytest.raises(LayoutError, match="ep=2 adds no processes"):
        L.Trainer(strategy=MegatronStrategy(ep=2), accelerator="cpu")
