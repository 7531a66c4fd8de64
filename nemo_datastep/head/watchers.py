"""Whether a hook of the user's would miss the logits that our head never makes. torch has no public list of hooks."""

from __future__ import annotations

from torch import nn

_KNOWN_PACKAGES = ("nemo_datastep.", "torch.distributed.")


def output_is_watched(module: nn.Module) -> bool:
    return not all(map(_is_known, module._forward_hooks.values()))


def is_watched(module: nn.Module) -> bool:
    others = (module._forward_pre_hooks, module._backward_pre_hooks, module._backward_hooks)
    return output_is_watched(module) or not all(_is_known(hook) for hooks in others for hook in hooks.values())


def _is_known(hook: object) -> bool:
    function = getattr(hook, "func", hook)  # It may be a partial.
    return str(getattr(function, "__module__", "")).startswith(_KNOWN_PACKAGES)
