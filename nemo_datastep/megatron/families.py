"""The families of transformers that `load_pretrained` knows: their settings, and their tensors' names."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from nemo_datastep.errors import LayoutError
from nemo_datastep.transformers.folder import CONFIG

if TYPE_CHECKING:
    from transformers import PretrainedConfig


@dataclass(frozen=True)
class Family:
    """Whether each part exists: always, never, or by the setting of that name."""

    architecture: str
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    query_key_norm: bool = False
    slides: bool = True


FAMILIES = {
    "llama": Family("LlamaForCausalLM", "attention_bias", "attention_bias", "mlp_bias", slides=False),
    "mistral": Family("MistralForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", "attention_bias", "attention_bias", query_key_norm=True),
}

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
# megatron-core's module in a layer, the modules of transformers that it joins, and the axis that TP cuts.
LAYER = {
    "input_layernorm": (("input_layernorm",), None),
    "self_attention.linear_qkv": (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), 0),
    "self_attention.q_layernorm": (("self_attn.q_norm",), None),
    "self_attention.k_layernorm": (("self_attn.k_norm",), None),
    "self_attention.linear_proj": (("self_attn.o_proj",), 1),
    "pre_mlp_layernorm": (("post_attention_layernorm",), None),
    "mlp.linear_fc1": (("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": (("mlp.down_proj",), 1),
}
SETTINGS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "layernorm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
}
_READ = (
    *("vocab_size", "max_position_embeddings", "tie_word_embeddings", "head_dim", "hidden_act", "attention_bias"),
    *("mlp_bias", "rope_theta", "rope_scaling", "rope_parameters", "layer_types", "sliding_window"),
    *("use_sliding_window", "max_window_layers", "is_causal", "partial_rotary_factor"),
)
_WITHOUT_EFFECT = (
    *("initializer_range", "pretraining_tp", "torch_dtype", "is_llama_config", "transformers.js_config"),
    *("max_sequence_length", "gradient_checkpointing", "tokenizer_class", "use_bfloat16", "output_past"),
)
# Further settings of megatron-core under which the weights would mean something else.
_FIXED = (
    *("window_size", "window_attn_skip_freq", "rotary_interleaved", "no_rope_freq", "num_moe_experts", "add_qkv_bias"),
    *("layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm", "mtp_num_layers"),
    *("glu_linear_offset", "activation_func_clamp_value", "activation_func_tanh_clamp_scale"),
)
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length


class Architecture:
    """A model's config, checked."""

    def __init__(self, folder: Path) -> None:
        import transformers

        given = json.loads((folder / CONFIG).read_bytes())
        family = FAMILIES.get(given.get("model_type"))
        if family is None or (given.get("architectures") or [family.architecture]) != [family.architecture]:
            known = ", ".join(one.architecture for one in FAMILIES.values())
            raise LayoutError(
                f"{folder} holds {given.get('architectures') or given.get('model_type')}. Known are {known}."
            )
        common = transformers.PretrainedConfig().to_dict().keys() | transformers.GenerationConfig().to_dict().keys()
        known_keys = {*common, *SETTINGS.values(), *_READ, *_WITHOUT_EFFECT}
        for key, value in given.items():
            if (
                value
                and key not in known_keys
                and not key.startswith(("_", "unsloth"))
                and not key.endswith("_token_id")
            ):
                raise _unknown(
                    folder, f"the setting {key}={value!r}. If it has no effect, remove it in a copy of the folder"
                )
        self.config: PretrainedConfig = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.family, config = family, self.config
        self.rope: dict[str, Any] = getattr(config, "rope_parameters", None) or config.rope_scaling or {}
        self.rope_type = self.rope.get("rope_type", self.rope.get("type", "default"))
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        for name, value, served in (
            ("hidden_act", config.hidden_act, ("silu", "swish")),
            ("rope_type", self.rope_type, _ROPE_TYPES),
            ("partial_rotary_factor", self.rope.get("partial_rotary_factor", 1), (1,)),
            ("partial_rotary_factor", given.get("partial_rotary_factor"), (None, 1)),
            ("is_causal", given.get("is_causal"), (None, True)),
            *(("layer_types", kind, ("full_attention", "sliding_attention")) for kind in kinds),
        ):
            if value not in served:
                raise _unknown(folder, f"{name}={value!r}")
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._sliding = [int(kind == "sliding_attention") for kind in kinds]

    def has(self, part: bool | str) -> bool:
        return bool(getattr(self.config, part)) if isinstance(part, str) else part

    def biases(self) -> dict[str, bool]:
        family = self.family
        own = {"self_attention.linear_qkv": family.qkv_bias, "self_attention.linear_proj": family.output_bias}
        own |= dict.fromkeys(("mlp.linear_fc1", "mlp.linear_fc2"), family.mlp_bias)
        return {module: self.has(part) for module, part in own.items()}

    def scaled_rope(self) -> tuple[Tensor | None, float]:
        """The frequencies, and the factor on queries and keys, as transformers computes them."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return (None, 1.0) if self.rope_type == "default" else ROPE_INIT_FUNCTIONS[self.rope_type](self.config, "cpu")

    def check_overrides(self, overrides: dict[str, object]) -> None:
        settings = self.megatron_settings()
        for name, value in overrides.items():
            is_fixed = name in (*settings, *_FIXED) and not name.endswith("dropout")
            if is_fixed and (value or None) != (settings.get(name) or None):
                raise LayoutError(f"{name}={value!r} would make another model than the one whose weights are loaded.")

    def megatron_settings(self) -> dict[str, object]:
        settings = {ours: getattr(self.config, theirs) for ours, theirs in SETTINGS.items()}
        if self.family.slides and (window := self.config.sliding_window) and any(self._sliding):
            settings |= {"window_size": (window - 1, 0), "window_attn_skip_freq": self._sliding}
        return settings | {
            "kv_channels": self.head_size,
            "softmax_scale": self.scaled_rope()[1] ** 2 / self.head_size**0.5,
            "normalization": "RMSNorm",
            "gated_linear_unit": True,
            "activation_func": F.silu,
            "hidden_dropout": 0.0,
            "add_bias_linear": any(self.biases().values()),
            "qk_layernorm": self.family.query_key_norm,
        }

    def shapes(self) -> dict[str, list[int]]:
        """Of every tensor that the model has."""
        config, biases = self.config, self.biases()
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = (self.head_size * n for n in (config.num_attention_heads, config.num_key_value_heads))
        sizes = {"q_proj": [queries, width], "o_proj": [width, queries], "down_proj": [width, inner]}
        sizes |= {
            "k_proj": [keys, width],
            "v_proj": [keys, width],
            "gate_proj": [inner, width],
            "up_proj": [inner, width],
        }
        sizes |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
        sizes |= {"q_norm": [self.head_size], "k_norm": [self.head_size]} if self.family.query_key_norm else {}
        shapes = {EMBEDDING: [config.vocab_size, width], HEAD: [config.vocab_size, width], FINAL_NORM: [width]}
        for layer in range(config.num_hidden_layers):
            for module, name in ((module, name) for module, (names, _) in LAYER.items() for name in names):
                if size := sizes.get(name.rpartition(".")[2]):
                    shapes[f"model.layers.{layer}.{name}.weight"] = size
                    shapes |= {f"model.layers.{layer}.{name}.bias": size[:1]} if biases.get(module) else {}
        return shapes


def _unknown(folder: Path, what: str) -> LayoutError:
    return LayoutError(f"load_pretrained cannot serve {folder}, which has {what}.")
