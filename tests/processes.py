"""Run a function on real gloo ranks. A fork server pays for the imports once."""

import functools
import gc
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
_context = multiprocessing.get_context("forkserver")


def preload(*modules):
    _context.set_forkserver_preload(
        ["nemo_datastep.lightning.strategy", "megatron.core.models.gpt", "pytest", *modules]
    )


preload()


def _rank_main(function, args, rank, world, port, folder):
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` would have it ignored.
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    os.chdir(folder)
    warnings.simplefilter("ignore")
    try:
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, f"{rank}.part").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.part").rename(Path(folder, f"{rank}.out"))
    time.sleep(600)  # leaving early would cut off peers that are still in a collective


def _kill_tree(pid):
    try:
        processes = [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]
    except psutil.NoSuchProcess:
        return
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def _free_port():
    """Below the ports that the kernel hands out, or another test's gloo could take it before rank 0 does."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + secrets.randbelow(12000)))
            return probe.getsockname()[1]


def on_ranks(world, function, *args, timeout=180):
    """Each rank's result. Raises on the first failure, and if a rank dies or hangs."""
    port = _free_port()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ranks = [
            _context.Process(target=_rank_main, args=(function, args, r, world, port, folder)) for r in range(world)
        ]
        try:
            for process in ranks:
                process.start()
            results, deadline = {}, time.monotonic() + timeout
            while len(results) < world:
                for rank, process in enumerate(ranks):
                    if rank not in results and (file := Path(folder, f"{rank}.out")).exists():
                        succeeded, results[rank] = pickle.loads(file.read_bytes())
                        assert succeeded, f"rank {rank} failed:\n{results[rank]}"
                    elif not process.is_alive():
                        raise ChildProcessError(f"rank {rank} died with {process.exitcode}")
                assert time.monotonic() < deadline, f"ranks {set(range(world)) - set(results)} hang"
                time.sleep(0.02)
            return [results[rank] for rank in range(world)]
        finally:
            for process in ranks:
                if process.pid:
                    _kill_tree(process.pid)


def alone(function, *args):
    return on_ranks(1, function, *args)[0]


def _each(functions):
    return [function() for function in functions]


class Launch:
    """Several tests share one launch: `@launch.case` adds a function, and `launch[function]` has each rank's result."""

    def __init__(self, world):
        self._world, self._cases = world, []

    def case(self, function):
        self._cases.append(function)
        return function

    def __getitem__(self, function):
        return [own[self._cases.index(function)] for own in self._results]

    @functools.cached_property
    def _results(self):
        return on_ranks(self._world, _each, self._cases)


def _outcomes(cases):
    outcomes = []
    for number, (function, args) in enumerate(cases):
        Path(folder := f"case-{number}").mkdir(exist_ok=True)
        with chdir(folder):
            try:
                function(*args)
                outcomes.append(None)
            except (AssertionError, pytest.fail.Exception):
                outcomes.append(traceback.format_exc())
    return outcomes


class Together:
    """Tests that do their own asserting on every rank, in one launch, and each in a folder of its own.

    `@together.test(*values)` makes a function into one test, or into one for each value of its argument.
    """

    def __init__(self, world):
        self._world, self._cases = world, []

    def test(self, *values):
        def register(function):
            # The ranks find the function by its name, which the test is about to take.
            function.__qualname__ = f"on_a_rank_{function.__name__}"
            function.__globals__[function.__qualname__] = function
            cases = [(function, (value,)) for value in values] or [(function, ())]
            numbers = range(len(self._cases), len(self._cases) + len(cases))
            self._cases += cases

            @pytest.mark.parametrize("number", numbers, ids=[str(value) for value in values] or ["ranks"])
            def test(number):
                assert isinstance(self._results, list), self._results
                failures = [own[number] for own in self._results if own[number]]
                assert not failures, failures[0]

            return test

        return register

    @functools.cached_property
    def _results(self):
        try:
            return on_ranks(self._world, _outcomes, self._cases, timeout=400)
        except (AssertionError, ChildProcessError) as error:
            return str(error)


def python(*args, cwd=None, timeout=240):
    """Run a real command. It must end, and leave no process holding its output open."""
    process = subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | {"MASTER_PORT": str(_free_port())},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        _kill_tree(process.pid)
    return subprocess.CompletedProcess(args, process.returncode, out, err)
