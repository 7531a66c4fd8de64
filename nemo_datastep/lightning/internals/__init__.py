"""Every private name of Lightning's that is relied on, for releases 2.4 to 2.6."""

from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# Lightning's objects, of which this package uses more than their types show.
Trainer = Any
Private = Any
