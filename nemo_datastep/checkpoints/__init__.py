"""Checkpoints of both strategies: how they lie on disk, and how they are written and read without losing one.

A checkpoint is a directory. It holds an index, `trainer.pt`, and the folder of shards that the index names. The shards
are torch's distributed checkpoint, and the index is Lightning's checkpoint dict with our part under `KEY`.
"""
