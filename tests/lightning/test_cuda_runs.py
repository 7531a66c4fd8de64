"""Whole runs on one GPU, in bf16, under both strategies. They skip without one; `make test-gpu` runs them."""

import signal
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from pretrained import loaded
from processes import alone
from torch.distributed.fsdp import MixedPrecisionPolicy
from tuning import Tuning, chats, loss_alone, packed, tune

from nemo_datastep.attention import flash

pytestmark = pytest.mark.cuda

WIDE = {"hidden_size": 16}  # The flash kernel needs heads of 8.


class WithPolicy(Tuning):
    def sharded(self, model):
        return super().sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


CASES = {
    "megatron": (lambda: Tuning("megatron", **WIDE), {"distributed_optimizer": True}, "bf16-mixed"),
    "fsdp2 under autocast": (lambda: Tuning("fsdp2", **WIDE), {}, "bf16-mixed"),
    "fsdp2 with a policy": (lambda: WithPolicy("fsdp2", **WIDE), {}, "32-true"),
}


class Terminates(L.Callback):
    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == 1:
            signal.raise_signal(signal.SIGTERM)


def stop_resume_and_save(case):
    make, layout, precision = CASES[case]

    def run(module, **options):
        data = packed(max_tokens=64, num_workers=1)
        return tune(module, data, layout, accelerator="cuda", devices=1, precision=precision, **options)

    with patch.object(flash, "flash_attention", wraps=flash.flash_attention) as kernel:
        whole = run(make()).losses
    assert kernel.call_count == 6 * 2  # in every step and layer
    with pytest.raises(SIGTERMException):
        run(make(), callbacks=[Terminates()], enable_checkpointing=True)
    module = run(make(), ckpt_path="checkpoints/last.ckpt", max_steps=4)
    module.trainer.fit_loop.epoch_loop.max_steps = 6
    module.trainer.fit(module, packed(max_tokens=64))
    assert module.losses == pytest.approx(whole[2:], abs=2e-3)
    (validated,) = module.trainer.validate(module, packed(), verbose=False)
    module.save("out")
    saved = loaded("out", dtype="auto")
    assert (saved.dtype, loss_alone(saved, chats()).item()) == (
        torch.bfloat16,
        pytest.approx(validated["val_loss"], abs=0.02),
    )
    return whole


def on_the_cpu():
    return tune(Tuning("fsdp2", **WIDE), packed(max_tokens=64), devices=1).losses


@pytest.mark.parametrize("case", CASES)
def test_a_run_in_bf16_uses_the_flash_kernel_and_survives_a_signal_a_second_fit_and_a_save(case):
    assert alone(stop_resume_and_save, case) == pytest.approx(alone(on_the_cpu), abs=0.05)
