"""`capture`: run a training script in a process of its own, and take its first training batches."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from nemo_datastep.errors import CaptureError

_TAIL_LINES = 20


@dataclass(frozen=True)
class Request:
    """What the child process is to do. `then` names a function whose result comes back in place of the batches."""

    script: str
    args: list[str]
    batches: int
    mocks: dict[str, object] = field(default_factory=dict)
    loader: int | str | None = None
    dp_rank: int = 0
    then: str | None = None
    options: object = None


def capture(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    batches: int = 2,
    *,
    mock: Iterable[str] | Mapping[str, object] = (),
    loader: int | str | None = None,
    dp_rank: int = 0,
    timeout: float = 120,
) -> list[Any]:
    """The first training batches of an unmodified script (a path or a module name), as its loader gives them.

    The script runs on the CPU, starts no ranks, and is stopped before its first training step.

    mock: callables to replace, such as "transformers.AutoModelForCausalLM.from_pretrained" or the name
        of one in the script. They return a model without weights, or what a dict gives as their stand-in.
    loader: where several could be the training one, its number or key.
    dp_rank: whose batches to take, in a Lightning script.
    """
    if isinstance(args, str):
        raise TypeError(f"args is a list of words: args={args.split()}.")
    mocks: dict[str, object]
    mocks = dict(mock) if isinstance(mock, Mapping) else dict.fromkeys([mock] if isinstance(mock, str) else mock)
    found = run_script(Request(os.fspath(script), list(map(str, args)), batches, mocks, loader, dp_rank), timeout)
    if len(found) < batches:
        warnings.warn(f"Asked for {batches} batches, and {script} gave only {len(found)}.", stacklevel=2)
    return found


def run_script(request: Request, timeout: float) -> Any:
    if request.batches < 1:
        raise ValueError(f"batches must be 1 or more, not {request.batches}.")
    with tempfile.TemporaryDirectory() as folder:
        asked, answer, output = (Path(folder, name) for name in ("request", "answer", "output"))
        asked.write_bytes(pickle.dumps((sys.path, cloudpickle.dumps(request))))
        # A launcher's variables would make the script wait for ranks that nobody starts.
        environment = {name: value for name, value in os.environ.items() if not _is_launchers(name)}
        with output.open("wb") as file:
            child = subprocess.Popen(
                [sys.executable, "-u", "-m", "nemo_datastep.testing.child", asked, answer],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=environment | {"CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,
            )
        try:
            problem = f"ended with exit code {child.wait(timeout)} before it gave a training batch."
        except subprocess.TimeoutExpired:
            problem = f"gave no training batch within the timeout of {timeout:g} seconds."
        finally:
            kill_descendants(child.pid)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        if answer.exists():
            problem, result = pickle.loads(answer.read_bytes())
            if not problem:
                return result
        tail = output.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
    ending = "\n".join(["\nThe end of its output:", *(f"  {line[-300:]}" for line in tail)]) if tail else ""
    raise CaptureError(f"{request.script} {problem}{ending}")


def kill_descendants(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_launchers(name: str) -> bool:
    ranks = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    return name in ranks or name.startswith("TORCHELASTIC_")
