"""The exceptions that users may want to catch."""


class BatchError(ValueError):
    """A batch cannot be used as it is. The message names the key and the fix."""


class LayoutError(ValueError):
    """The parallel layout does not fit the processes or the model."""


class DataExhausted(RuntimeError):
    """The data ran out where it was not meant to."""


class ResumeError(ValueError):
    """Saved state does not fit the run that is loading it."""


class CaptureError(RuntimeError):
    """A script gave no training batches."""


class DataEnded(StopIteration):
    """No rank has a batch left. Any other `StopIteration` inside a step is a mistake in the user's code."""
