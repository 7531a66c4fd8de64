"""Compile device.cpp, once for each version of it and of torch. It does not import torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def built_library():
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    libraries = torch_folder / "lib"
    if (libraries / "libtorch_cuda.so").exists():
        sys.exit("The emulated device needs the CPU build of torch. With a GPU, run `make test-gpu`.")
    inputs = f"{SOURCE.read_text()} {torch_folder} {importlib.metadata.version('torch')}"
    library = Path(sys.prefix, f"emulated-cuda-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}.so")
    if library.exists():
        return library
    if shutil.which("g++") is None:
        sys.exit("The emulated device needs g++, which is not on PATH.")

    draft = library.with_suffix(f".{os.getpid()}")  # Several processes may build at once.
    compiling = ["-std=c++20", "-O1", "-fPIC", f"-I{torch_folder / 'include'}"]
    linking = ["-shared", f"-L{libraries}", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["g++", *compiling, SOURCE, *linking, "-o", draft], check=True)
    return draft.replace(library)


if __name__ == "__main__":
    built_library()
