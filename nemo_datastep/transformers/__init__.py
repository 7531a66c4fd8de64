"""transformers' models on packed rows under CP, and chats as samples. It needs the extra `transformers`."""

from nemo_datastep.transformers.attention import use_packed_attention
from nemo_datastep.transformers.causal_lm import causal_lm_step
from nemo_datastep.transformers.chat import tokenize_chat
from nemo_datastep.transformers.jsonl import read_samples
from nemo_datastep.transformers.saving import save_sharded

__all__ = ["causal_lm_step", "read_samples", "save_sharded", "tokenize_chat", "use_packed_attention"]
