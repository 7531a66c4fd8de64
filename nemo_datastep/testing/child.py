"""The process in which `capture` runs a script. It ends the moment that it has the batches."""

from __future__ import annotations

import ast
import importlib.util
import os
import pickle
import pkgutil
import sys
import traceback
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from unittest.mock import patch

import cloudpickle

from nemo_datastep.errors import CaptureError
from nemo_datastep.megatron import cpu
from nemo_datastep.packing import source
from nemo_datastep.packing.plan import StepPlan, plan_step
from nemo_datastep.testing import watch_lightning
from nemo_datastep.testing.captured import Request, kill_descendants
from nemo_datastep.testing.found import Found, Planned
from nemo_datastep.testing.placeholders import stand_in_for
from nemo_datastep.testing.watch_loaders import LoaderWatch, wrap_on_import
from nemo_datastep.topology import Topology

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def main() -> None:
    callers_path, pickled = pickle.loads(Path(sys.argv[1]).read_bytes())
    answer, own_path = Path(sys.argv[2]), list(sys.path)
    sys.path += callers_path  # a stand-in may come from one of the caller's modules
    request: Request = pickle.loads(pickled)
    sys.path[:] = own_path

    planned: list[Planned] = []
    tokenizers: dict[tuple[type, str], PreTrainedTokenizerBase] = {}

    def note_plan(lengths: list[int], topology: Topology, **options: Any) -> StepPlan:
        planned.append(Planned(lengths, options))
        return plan_step(lengths, topology, **options)

    def note_tokenizer(original: Callable[..., None], made: PreTrainedTokenizerBase, args: tuple, kwargs: dict) -> None:
        original(*args, **kwargs)
        tokenizers[type(made), made.name_or_path] = made

    vars(source)["plan_step"] = note_plan
    wrap_on_import("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.__init__", note_tokenizer)

    def finish(outcome: Found | str) -> NoReturn:
        # No exception is raised, since the script might catch it and train after all.
        patch.stopall()  # pickling a tensor calls torch.save, which may be among the mocks
        try:
            if isinstance(outcome, str):
                raise CaptureError(outcome)
            if not outcome.batches:
                raise CaptureError("has a training loader that gave no batch.")
            outcome.planned = next(iter(planned), None)
            outcome.tokenizer = next(iter(tokenizers.values())) if len(tokenizers) == 1 else None
            result = pkgutil.resolve_name(request.then)(outcome, request.options) if request.then else outcome.batches
            pickled = cloudpickle.dumps((None, result))
        except CaptureError as error:
            pickled = pickle.dumps((str(error), None))
        except Exception as error:
            traceback.print_exc()
            pickled = pickle.dumps((f"gave batches, but handling them failed: {error!r}", None))
        answer.write_bytes(pickled)
        kill_descendants(os.getpid())
        os._exit(0)

    watch = LoaderWatch(request, finish)
    watch_lightning.install(request, finish, watch.stop)
    try:
        code, module = _load(request)
        with cpu.cuda_is_cpu():
            exec(code, vars(module))
    except CaptureError as error:
        finish(str(error))
    except SystemExit as stop:
        if stop.code:
            watch.stopped_in_a_step(repr(stop))
            finish(f"exited early with {stop.code!r}.")
    except BaseException as error:
        watch.stopped_in_a_step(f"{type(error).__name__}: {str(error)[:100]}")
        traceback.print_exc()
        finish(f"crashed with {type(error).__name__}.{watch.bad_value()}")
    watch.script_ended()


def _load(request: Request) -> tuple[types.CodeType, types.ModuleType]:
    """The script's code, and a `__main__` set up as Python would set it up."""
    module, path = types.ModuleType("__main__"), Path(request.script)
    if path.is_file():
        sys.path[0] = str(path.resolve().parent)
    else:
        spec = _find_module(request.script)
        module.__spec__, module.__package__, path = spec, spec.parent, Path(spec.origin or "")
    module.__file__ = str(path.absolute())
    sys.argv[:] = [str(path), *request.args]
    tree = ast.parse(path.read_bytes(), module.__file__)
    for name, replacement in request.mocks.items():
        _mock(name.removeprefix("__main__."), replacement, tree, module)
    sys.modules["__main__"] = module
    return compile(ast.fix_missing_locations(tree), module.__file__, "exec", dont_inherit=True), module


def _find_module(name: str) -> ModuleSpec:
    spec = None
    if not name.endswith(".py") and all(part.isidentifier() for part in name.split(".")):
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError as error:
            if not name.startswith(error.name or ""):
                raise
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None:
        raise CaptureError("is neither a file nor a module that can be run.")
    return spec


def _mock(name: str, replacement: object, tree: ast.Module, module: types.ModuleType) -> None:
    owner = name.split(".")[0]
    for place, statement in enumerate(tree.body):
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)) and statement.name == owner:
            # The script's own names exist only once it runs, so they are replaced right after their definition.
            vars(module).setdefault("__mocks__", {})[name] = replacement or stand_in_for(None)
            tree.body.insert(place + 1, ast.parse(f"{name} = __mocks__[{name!r}]").body[0])
            return
    try:
        patch(name, replacement or stand_in_for(pkgutil.resolve_name(name))).start()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise CaptureError(f"has no '{name}' to mock ({error}). Give its full dotted name.") from error


if __name__ == "__main__":
    main()
