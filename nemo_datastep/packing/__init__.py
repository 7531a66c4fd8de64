"""Pack ragged samples into balanced steps."""
