"""The `nemo-datastep` command."""
