"""A model that torch's FSDP2 shards over all ranks, with context parallelism."""

from nemo_datastep.fsdp.parallel import FSDP2Parallel

__all__ = ["FSDP2Parallel"]
