"""The data step: from a raw batch and a `Rank` to that rank's share, on its device."""
