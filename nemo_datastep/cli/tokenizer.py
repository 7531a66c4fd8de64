"""What `inspect` needs of a tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from nemo_datastep.errors import CaptureError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Tokenizer:
    """Without one, no id is known and each is shown as its number. `stops` are the ids that can end an answer."""

    size: int = 0
    decode_known: Callable[[list[int]], str] = str
    start: int | None = None
    end: int | None = None
    stops: frozenset[int] = frozenset()

    def decode(self, ids: Iterable[int]) -> str:
        runs = groupby(map(int, ids), lambda id_: 0 <= id_ < self.size)
        return "".join(self.decode_known(list(run)) if known else "".join(f"<{n}>" for n in run) for known, run in runs)

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
        special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        stops = special - {start, tokenizer.pad_token_id, tokenizer.unk_token_id} | {end} - {None}
        return cls(len(tokenizer), tokenizer.decode, start, end, frozenset(stops))

    @classmethod
    def named(cls, name: str) -> Tokenizer:
        if name == "bytes":
            return cls(256, lambda ids: bytes(ids).decode(errors="replace"))
        try:
            from transformers import AutoTokenizer

            return cls.of(AutoTokenizer.from_pretrained(name, trust_remote_code=False))
        except (ImportError, OSError, ValueError) as error:
            raise CaptureError(
                f"gave batches, but --tokenizer {name} cannot be loaded with transformers: {error}"
            ) from error
