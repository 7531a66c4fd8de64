"""Attention inside documents, over CP. It needs neither megatron-core nor transformers."""

from nemo_datastep.attention.function import attend
from nemo_datastep.attention.segments import Documents, Segments, plan_segments

__all__ = ["Documents", "Segments", "attend", "plan_segments"]
