"""The optimizer under `MegatronStrategy`: master weights, and what a checkpoint could not hold."""

import pytest
import torch
from models import Module, fit, loader
from processes import alone
from torch.distributed.optim import ZeroRedundancyOptimizer

from nemo_datastep.megatron import init_weights


class Reinitialised(Module):
    def __init__(self, hook):
        super().__init__(optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=1e-3), num_layers=1)
        self.hook = hook

    def reinitialise(self, hook):
        if hook == self.hook:
            init_weights(self.model, seed=7)

    def configure_model(self):
        super().configure_model()
        self.reinitialise("configure_model")

    def on_fit_start(self):
        self.reinitialise("on_fit_start")

    def on_train_batch_start(self, *_):
        self.reinitialise(self.global_step)


def weights_set_in(*hooks):
    modules = [fit(loader(3), module=Reinitialised(hook), precision="bf16-mixed") for hook in hooks]
    masters = [parameter.main_param for parameter in modules[0].parameters()]
    assert any((master != master.bfloat16()).any() for master in masters)  # small updates are not rounded away
    return [module.losses for module in modules]


def test_bf16_weights_that_are_set_outside_an_update_are_kept():
    early, at_start, at_step_0, never = alone(weights_set_in, "on_fit_start", "configure_model", 0, None)
    assert early == pytest.approx(at_start, abs=0.02)
    assert early == at_step_0
    assert all(abs(a - b) > 0.1 for a, b in zip(early[1:], never[1:], strict=True))


def zero_redundancy():
    module = Module(optimizer=lambda module: ZeroRedundancyOptimizer(module.parameters(), torch.optim.Adam))
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer") as caught:
        fit(loader(1), module=module)
    return str(caught.value)


def test_an_optimizer_that_shards_its_own_state_is_refused():
    assert "moments" in alone(zero_redundancy)
