"""transformers' models on packed rows under CP, and chats as samples. It needs the extra `transformers`."""

from nemo_datastep.packing.items import ChatSamples
from nemo_datastep.transformers.attention import use_packed_attention
from nemo_datastep.transformers.causal_lm import causal_lm_step
from nemo_datastep.transformers.chats.tokenizing import chat_samples, tokenize_chat
from nemo_datastep.transformers.loading import load_sharded
from nemo_datastep.transformers.reading.read import read_samples
from nemo_datastep.transformers.saving import save_sharded

__all__ = [
    "ChatSamples",
    "causal_lm_step",
    "chat_samples",
    "load_sharded",
    "read_samples",
    "save_sharded",
    "tokenize_chat",
    "use_packed_attention",
]
