"""For the processes that tests start."""

import gc
import os

gc.set_threshold(50_000)  # Collecting garbage at the default rate takes a fifth of their imports' time.

if os.environ.get("NEMO_DATASTEP_EMULATE_CUDA"):
    import emulated_cuda

    emulated_cuda.install()
