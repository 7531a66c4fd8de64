"""Emulated GPUs for the CPU build of torch, with NCCL and the flash kernel.

The values are real, and CUDA's rules hold: on mixing devices, on autocast, on waiting for the device. Its memory is
counted. Tests see all that through `torch.cuda`, so they run unchanged on real GPUs. Time, races between streams and
NCCL's hangs are not emulated.
"""

import ctypes
import sys
import warnings

from emulated_cuda.building import built_library


def install():
    """Call before torch is imported, which looks for CUDA only once."""
    assert "torch" not in sys.modules, "torch was imported before the emulated device was installed"
    library = ctypes.CDLL(str(built_library()), ctypes.RTLD_GLOBAL)

    from emulated_cuda import flash, nccl, norms, products, runtime

    library.register_operators()
    runtime.install(library)
    nccl.install()
    flash.install()
    norms.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that these kernels are replaced.
        products.install()
