"""The public names that need only torch.

They load together, so that any one of them makes checkpoints holding steps and stages safe to open.
"""

