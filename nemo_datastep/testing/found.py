"""What watching a script yields."""

from __future__ import annotations

import copy
import itertools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from torch import nn

from nemo_datastep.feed.checks import Checks
from nemo_datastep.testing.placeholders import Placeholder
from nemo_datastep.testing.trace import Step
from nemo_datastep.topology import Topology

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CAUSAL_MODELS = ("ForCausalLM", "GPT2LMHeadModel", "GPTModel")


class Planned(NamedTuple):
    """The arguments of `plan_step` for the first packed step."""

    lengths: list[int]
    options: dict[str, Any]


class ModelFacts(NamedTuple):
    """`failure` is what kept `configure_model` from ending."""

    vocab_size: int | None = None
    data_step: Step | None = None
    failure: str | None = None
    predicts_next: bool = False

    @classmethod
    def of(cls, *models: nn.Module) -> ModelFacts:
        parts = [part for model in models for part in model.modules()]
        names = [base.__name__ for part in parts for base in type(part).__mro__]
        configs = [vars(part).get("config") for part in parts if isinstance(part, Placeholder)]
        names += [name for config in configs for name in getattr(config, "architectures", None) or ()]
        return cls(_vocab_size(parts), predicts_next=any(name.endswith(_CAUSAL_MODELS) for name in names))


@dataclass
class Found:
    """The batches, and what the script says about how they are used. `tokenizer` is its only one."""

    batches: list[object]
    source: str
    topology: Topology = field(default_factory=Topology)
    look_at_model: Callable[[], ModelFacts] = ModelFacts
    checks: Checks = field(default_factory=Checks)
    in_lightning: bool = False
    repeats: bool = False
    crash: str | None = None  # of the script, on the first of the batches
    planned: Planned | None = None
    tokenizer: PreTrainedTokenizerBase | None = None


Finish = Callable[[Found | str], NoReturn]


def take(batches: Iterator[object], count: int, finish: Finish) -> list[object]:
    """Copies, since the script or the loader may change a batch afterwards."""
    try:
        return [copy.deepcopy(batch) for batch in itertools.islice(batches, count)]
    except Exception as error:
        traceback.print_exc()
        finish(f"has a loader that failed with {type(error).__name__}.")


def _vocab_size(parts: list[nn.Module]) -> int | None:
    """The largest that a model declares or, without one, the largest embedding: no id can lie beyond that."""
    declared = [getattr(holder, "vocab_size", None) for part in parts for holder in (part, vars(part).get("config"))]
    tables = [part.num_embeddings for part in parts if isinstance(part, (nn.Embedding, nn.EmbeddingBag))]
    return max([size for size in declared if isinstance(size, int)] or tables, default=None)
