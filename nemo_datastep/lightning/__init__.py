"""`MegatronStrategy`, and the pieces of Lightning that it replaces."""
