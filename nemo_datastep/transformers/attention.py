"""Our attention as one of transformers' implementations, and which models it can serve."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nemo_datastep.attention import Documents, attend, plan_segments
from nemo_datastep.errors import LayoutError
from nemo_datastep.head import Positions
from nemo_datastep.step import names
from nemo_datastep.transformers import head
from nemo_datastep.transformers.origin import origin_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

NAME = "nemo_datastep"
_OWN_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention", "flex_attention", "paged|", "kernels-")
_LAYER_TYPES = ("full_attention", "sliding_attention")
_SETTINGS = (
    *("is_encoder_decoder", "add_cross_attention", "attn_logit_softcapping", "alibi", "output_router_logits"),
    *("attn_temperature_tuning", "use_bidirectional_attention"),
)
_ARGUMENTS = ("softcap", "s_aux", "position_bias", "head_mask")


class Packing:
    """What `causal_lm_step` passes through the model, to its attention and its head.

    `calls` counts the layers that got it. It is no dataclass: FSDP2 copies those as it casts a layer's inputs, and the
    copies would get the count.
    """

    def __init__(self, documents: Documents, group: ProcessGroup | None, positions: Positions | None) -> None:
        self.documents, self.group, self.positions = documents, group, positions
        self.calls = 0


def use_packed_attention(model: PreTrainedModel) -> PreTrainedModel:
    """Make a causal language model attend inside documents, and over CP. Run it with `causal_lm_step`."""
    from transformers import AttentionInterface

    if (feature := next(_unserved(model), None)) is not None:
        raise _refusal(type(model).__name__, feature)
    AttentionInterface.register(NAME, _attention)
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        raise _refusal(type(model).__name__, "attention that bypasses transformers' AttentionInterface")
    head.add_hooks(model)
    origin_of(model)  # Its source is surest to be there now, right after loading.
    return model


def check_attends_over_cp(holder: nn.Module) -> None:
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return
    for model in holder.modules():
        # An image or audio encoder gets its input whole, and an attention function of the user's may gather.
        reads_text = isinstance(model, library.PreTrainedModel) and model.main_input_name in names.HUGGING_FACE_INPUTS
        config: Any = getattr(model, "config", None)
        if reads_text and (config._attn_implementation or "eager").startswith(_OWN_IMPLEMENTATIONS):
            raise LayoutError(
                f"{type(model).__name__} is a transformers model, whose attention would see only its own CP rank's "
                "tokens. Use cp=1, or nemo_datastep.transformers.use_packed_attention(model). If it is meant to get "
                "whole rows: DataStep(split=None)."
            )


def _unserved(model: PreTrainedModel) -> Iterator[str]:
    config = model.config
    yield from (setting for setting in _SETTINGS if getattr(config, setting, None))
    yield from (f"a '{part}'" for part in config.sub_configs if part in ("vision_config", "audio_config"))
    yield from (
        f"layers of '{kind}'" for kind in getattr(config, "layer_types", None) or () if kind not in _LAYER_TYPES
    )
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for own in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := own.get("rope_type")) in ("dynamic", "longrope"):
            yield f"rope_type '{kind}', which changes with the longest sample beside it"
    if getattr(config, "is_causal", True) is False:
        yield "is_causal=False"
    for name, module in model.named_modules():
        if hasattr(module, "create_position_ids_from_input_ids"):
            yield "positions that do not start at 0"
        if isinstance(module, (nn.Conv1d, nn.RNNBase)):
            yield f"'{name}', which mixes tokens outside attention"
        if getattr(module, "sinks", None) is not None:
            yield "attention sinks"
        if getattr(module, "is_causal", True) is False:
            yield f"'{name}', which is not causal"
    if not model.is_backend_compatible():
        yield "attention that transformers does not declare replaceable"


def _refusal(model: str, feature: str) -> LayoutError:
    return LayoutError(f"{model} has {feature}. Packed and context-parallel attention cannot serve that.")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    packing: Packing | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """[B, heads, S, dim] in, and [B, S, heads, dim] out."""
    if packing is None:
        raise LayoutError(
            "This model has packed attention, so run it with causal_lm_step(model, batch). To call it yourself, or to "
            "generate: model.set_attn_implementation('sdpa'). If you did use causal_lm_step, the model passes no "
            f"arguments on to its {type(module).__name__}, and cannot be served."
        )
    others["a mask of its own"] = attention_mask
    if unserved := [name for name in (*_ARGUMENTS, "a mask of its own") if others.get(name) is not None]:
        raise _refusal(type(module).__name__, unserved[0])
    if others.get("is_causal") is False:
        raise _refusal(type(module).__name__, "is_causal=False")
    if sliding_window is None and _slides(module):
        raise _refusal(type(module).__name__, "a sliding window that only its mask knows")
    packing.calls += 1
    size, rank = (packing.group.size(), packing.group.rank()) if packing.group else (1, 0)
    window = -1 if sliding_window is None else sliding_window - 1, 0
    segments = plan_segments(packing.documents, window, size, rank, query.device)
    rows = len(query)
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    output = attend(query, key, value, segments, packing.group, scale=scaling, dropout=dropout)
    return output.unflatten(0, (rows, -1)), None


def _slides(module: nn.Module) -> bool:
    config, layer = getattr(module, "config", None), getattr(module, "layer_idx", None)
    if (kinds := getattr(config, "layer_types", None)) and layer is not None:
        return kinds[layer] == "sliding_attention"
    return bool(getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True))
