"""Make a saved model stop generating where its chats end."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from nemo_datastep.step.field import IGNORE_INDEX
from nemo_datastep.transformers.chats.tokenizing import GENERATION_CONFIG, tokenize_chat

log = logging.getLogger("nemo_datastep")

_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_SHORTEST_CHAT = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"})


def stop_at_the_end_of_a_turn(folder: Path) -> None:
    """A base model stops only at the end of a document, while its chat template may end turns with another token."""
    if (end_of_turn := _end_of_turn(folder)) is None:
        return
    from transformers import AutoConfig, GenerationConfig

    path = folder / GENERATION_CONFIG
    if path.is_file():
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:  # That is no reason to lose the weights.
            log.warning("The source's %s is no JSON, so it is saved as it is: %s", GENERATION_CONFIG, error)
            return
    else:
        settings = GenerationConfig.from_model_config(AutoConfig.from_pretrained(folder)).to_diff_dict()
    given = settings.get("eos_token_id")
    end_tokens = given if isinstance(given, list) else [] if given is None else [given]
    if end_of_turn not in end_tokens:
        settings["eos_token_id"] = [*end_tokens, end_of_turn]
        settings.pop("_from_model_config", None)  # With it, transformers may take the model's config for the truth.
        path.write_text(json.dumps(settings, indent=2) + "\n")


def _end_of_turn(folder: Path) -> int | None:
    """The token that `tokenize_chat` trains last, if the folder has a template that it can train with."""
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in _TEMPLATE_FILES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        labels = tokenize_chat(tokenizer, _SHORTEST_CHAT)["labels"]
    except Exception:  # Then no chat was trained with it either, and that is no reason to lose the weights.
        return None
    return next(label for label in reversed(labels) if label != IGNORE_INDEX)
