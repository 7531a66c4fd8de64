"""Turn captured batches into a report of plain values. This runs in the script's process, where its step is."""

from __future__ import annotations

import dataclasses
import math
import os
import pkgutil
import sys
from typing import Any

from nemo_datastep.cli import tokens
from nemo_datastep.errors import BatchError, CaptureError, LayoutError
from nemo_datastep.packing.plan import plan_step
from nemo_datastep.step import tree
from nemo_datastep.step.data_step import DataStep, default_data_step
from nemo_datastep.testing.faults import Audit, Fault
from nemo_datastep.testing.watch_loaders import Found
from nemo_datastep.topology import Topology


def build(found: Found, sizes: dict[str, int], step_name: str | None, tokenizer: str | None) -> dict[str, Any]:
    try:
        topology = dataclasses.replace(found.topology, **sizes)  # type: ignore[arg-type]
    except LayoutError as error:
        raise CaptureError(f"cannot be shown at this layout: {error}") from error
    step = _resolve(step_name) if step_name else found.data_step or default_data_step
    decode = tokens.decoder(tokenizer) if tokenizer else None
    batches = []
    for number, batch in enumerate(found.batches):
        audit = Audit(step, (batch, number, 0) if found.in_lightning else batch, topology)
        faults = audit.faults
        objections = {one.targets.objection for one in audit.descriptions[:1] if one.targets.objection}
        if not any(objection in fault.detail for objection in objections for fault in faults):
            faults += [Fault("bad value", "", objection) for objection in objections]
        try:
            found.checks.check_values(batch)
        except BatchError as error:
            faults.append(Fault("bad value", "", str(error)))
        batches.append(
            {
                "ranks": _kinds(audit),
                "tokens": tokens.ownership(audit),
                "text": decode and tokens.text(audit, decode),
                "faults": [{**dataclasses.asdict(fault), "message": str(fault)} for fault in faults],
            }
        )
    layout = {axis: getattr(topology, axis) for axis in ("tp", "pp", "cp", "dp", "vp")}
    head = {"source": found.source, "layout": layout, "step": step_name or _name(step)}
    return head | {"plan": found.planned and _plan(*found.planned, topology), "batches": batches}


def _plan(lengths: list[int], options: dict[str, Any], topology: Topology) -> dict[str, Any]:
    try:
        plan = plan_step(lengths, topology, **options)
    except (BatchError, LayoutError) as error:
        raise CaptureError(f"cannot be packed at this layout: {error}") from error
    ranks = [[sorted((lengths[at] for at in row), reverse=True) for row in own] for own in plan.ranks]
    figures = {"real_token_share": plan.real_token_share, "imbalance": plan.imbalance}
    return {"max_tokens": options["max_tokens"], "ranks": ranks} | figures


def _resolve(name: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        step = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise CaptureError(f"gave batches, but --step {name} cannot be loaded ({error}). Write module:name.") from error
    return step() if isinstance(step, type) and issubclass(step, DataStep) else step


def _name(step: Any) -> str:
    return "default_data_step" if step is default_data_step else getattr(step, "__qualname__", type(step).__name__)


def _kinds(audit: Audit) -> list[dict[str, Any]]:
    """Ranks that get the same keys, shapes and dtypes are one kind."""
    kinds: dict[str, dict[str, Any]] = {}
    for rank, entries in audit.tensors.items():
        tensors = [
            {
                "key": tree.dotted(entry.path),
                "shape": list(entry.shape),
                "dtype": str(entry.dtype).removeprefix("torch."),
                "bytes": math.prod(entry.shape) * getattr(entry.dtype, "itemsize", 0),
            }
            for entry in entries
        ]
        kind = kinds.setdefault(repr(tensors), {"stages": [], "cp_ranks": [], "tensors": tensors})
        kind["stages"], kind["cp_ranks"] = sorted({*kind["stages"], rank.stage}), sorted({*kind["cp_ranks"], rank.cp})
    return list(kinds.values())
