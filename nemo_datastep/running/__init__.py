"""One step of microbatches, whatever runs the model."""
