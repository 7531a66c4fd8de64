"""Under FSDP2 the master weights are float32, whatever the model computes in."""

import pytest
import torch
from processes import Together
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from tuning import DP2, Tuning, llama, packed, trainer_for, tune, unbroken

from nemo_datastep.fsdp import FSDP2Parallel
from nemo_datastep.transformers import use_packed_attention

two_ranks = Together(2)


class InDtypes(Tuning):
    def __init__(self, own=torch.float32, computed_in=None):
        super().__init__("fsdp2")
        self.dtypes = own, computed_in

    def configure_model(self):
        own, computed_in = self.dtypes
        self.model = self.sharded(llama().to(own), mp_policy=MixedPrecisionPolicy(computed_in, torch.float32))


@two_ranks.test(DP2, {"cp": 2})
def test_a_mixed_precision_policy_trains_like_float32(layout):
    module = tune(InDtypes(computed_in=torch.bfloat16), packed(samples_per_step=4), layout)
    assert module.losses == pytest.approx(unbroken("fsdp2").expected, abs=0.03)
    assert module.losses != unbroken("fsdp2")
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}


@two_ranks.test()
def test_precisions_that_would_lose_updates_are_refused_with_the_fix():
    for module, precision, message in (
        (InDtypes(torch.bfloat16), "32-true", r"dtype=torch\.float32"),
        (InDtypes(torch.float16), "bf16-mixed", r"dtype=torch\.float32"),
        (InDtypes(computed_in=torch.float16), "32-true", "needs loss scaling"),
        (InDtypes(), "bf16-true", "precision='bf16-true'"),
        (InDtypes(), "16-true", "precision='16-true'"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*MixedPrecisionPolicy"):
            tune(module, layout=DP2, precision=precision)
    with pytest.raises(ValueError, match=r"dtype=torch\.float32"):
        FSDP2Parallel(fully_shard(use_packed_attention(llama().bfloat16())))(iter(packed()))


@two_ranks.test()
def test_half_precision_weights_may_be_evaluated():
    found = [trainer_for("fsdp2", DP2).validate(InDtypes(own), packed()) for own in (torch.bfloat16, torch.float32)]
    assert found[0][0]["val_loss"] == pytest.approx(found[1][0]["val_loss"], abs=0.03)
