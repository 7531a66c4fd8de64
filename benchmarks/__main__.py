import importlib
import os
import platform
import sys
from importlib.metadata import version

import torch

PARTS = ("cuts", "gpu", "attention", "head", "finetuning", "memory", "large", "training", "packing", "reading", "scale")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no benchmark {sorted(unknown)}. Choose from {PARTS}.")
    os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would choose a number of its own
    torch.set_num_threads(1)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "megatron-core", "lightning", "numpy"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, one thread; Python {platform.python_version()}, {versions}")
    for part in sys.argv[1:] or PARTS:
        importlib.import_module(f"benchmarks.{part}").main()
