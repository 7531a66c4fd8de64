"""GPTs with experts or multi-token prediction, and an optimizer with groups."""

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from models import Norm, tiny_gpt

from nemo_datastep import (
    current_rank,
)
from nemo_datastep.megatron import gpt_layer_spec


def moe_gpt(**settings):
    def spec(config):
        layer = gpt_layer_spec(num_experts=4)
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
        return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), Norm)

    base = {"num_layers": 2, "num_moe_experts": 4, "add_bias_linear": False, "moe_token_dispatcher_type": "alltoall"}
    return tiny_gpt(spec, **base | {"sequence_parallel": current_rank().topology.tp > 1} | settings)


def mtp_gpt(tied=False, positions="rope", **settings):
    # Without Transformer Engine, this function of megatron-core 0.21 fails as MTP is built.
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    model = {
        "mtp_block_spec": lambda config: get_gpt_mtp_block_spec(config, gpt_layer_spec(), False),
        "share_embeddings_and_output_weights": tied,
        "position_embedding_type": positions,
    }
    return tiny_gpt(num_layers=2, mtp_num_layers=1, mtp_loss_scaling_factor=0.5, model=model, **settings)


BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "moe_z_loss_coeff": 0.1}


BALANCE = BIAS | {"moe_aux_loss_coeff": 0.5}


def two_groups(module):
    vectors, matrices = ([p for p in module.parameters() if (p.ndim > 1) == wanted] for wanted in (False, True))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=3e-3)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]
