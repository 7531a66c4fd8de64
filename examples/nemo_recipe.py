"""The model config of a NeMo 2.7 recipe, with a data step that knows a key of your own.

Give the step to the config's constructor or `run.Config`. NeMo does not save one that is assigned later.
"""

import nemo_run as run
from nemo.collections import llm

from nemo_datastep import DataStep, Field


def model() -> run.Config:
    advantages = run.Config(Field, on="last", seq_dim=1)
    step = run.Config(DataStep, fields={"advantages": advantages}, required=("tokens", "labels", "loss_mask"))
    config = run.Config(
        llm.GPTConfig, num_layers=2, hidden_size=64, num_attention_heads=4, seq_length=128, data_step_fn=step
    )
    return run.Config(llm.GPTModel, config=config)  # recipe.model = model()
