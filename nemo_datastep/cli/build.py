"""Turn captured batches into a report. This runs in the script's process, where its step is."""

from __future__ import annotations

import dataclasses
import math
import os
import pkgutil
import sys
from collections.abc import Sequence

from nemo_datastep.cli import tokens
from nemo_datastep.cli.data import CannotCheck, Data
from nemo_datastep.cli.mistakes import MISTAKES
from nemo_datastep.cli.notes import NOTES
from nemo_datastep.cli.report import BatchReport, Finding, Options, PlanReport, RankKind, Report, StepFault, TensorInfo
from nemo_datastep.cli.texts import Text, with_unmarked_padding
from nemo_datastep.cli.tokenizer import Tokenizer
from nemo_datastep.cli.turns import turns_of
from nemo_datastep.errors import BatchError, CaptureError, LayoutError
from nemo_datastep.packing.plan import plan_step
from nemo_datastep.step import tree
from nemo_datastep.step.data_step import DataStep, default_data_step
from nemo_datastep.testing.faults import Audit
from nemo_datastep.testing.found import Found, Planned
from nemo_datastep.testing.trace import Step
from nemo_datastep.topology import Topology


def build(found: Found, options: Options) -> Report:
    try:
        topology = dataclasses.replace(found.topology, **options.sizes)  # type: ignore[arg-type]
    except LayoutError as error:
        raise CaptureError(f"cannot be shown at this layout: {error}") from error
    model = found.look_at_model()
    step = _resolve(options.step) if options.step else model.data_step or default_data_step
    name = options.step or _name(step)
    if options.labels:
        if not isinstance(step, DataStep):
            raise CaptureError(f"has the data step {name}, and --labels needs a DataStep.")
        step = step.extend(labels=options.labels)
    tokenizer = Tokenizer.of(found.tokenizer) if found.tokenizer is not None else Tokenizer()
    tokenizer = Tokenizer.named(options.tokenizer) if options.tokenizer else tokenizer
    vocab_size = options.vocab_size or found.checks.vocab_size or model.vocab_size or tokenizer.size or None
    # Batches that are not shown are only judged, for which one plain process is enough.
    audits = [
        Audit(step, (batch, number, 0) if found.in_lightning else batch, topology, whole_only=number >= options.batches)
        for number, batch in enumerate(found.batches)
    ]
    described = [
        (number, one, audit.whole.values)
        for number, audit in enumerate(audits)
        if audit.whole is not None
        for one in audit.descriptions
    ]
    texts = [text for number, one, values in described if (text := Text.of(number, values, one))]
    data = Data(
        found.batches,
        [(one, one.keys.pick(values)) for _, one, values in described],
        with_unmarked_padding(texts),
        tokenizer,
        dataclasses.replace(found.checks, vocab_size=vocab_size),
        found.repeats,
        runs_our_step=model.data_step is not None or options.step is not None,
        model_predicts_next=model.predicts_next,
    )
    findings, checked, not_checked = _judge(data, options.allow)
    if found.crash:
        not_checked["the script's own step"] = f"it crashed with {found.crash}"
    if model.failure and not options.step:
        not_checked["a data step that configure_model sets"] = f"without weights it stops at {model.failure}"
    return Report(
        options.script,
        options.batches,
        options.dp_rank,
        found.source,
        {axis: getattr(topology, axis) for axis in ("tp", "pp", "cp", "dp", "vp")},
        name,
        found.planned and _plan(found.planned, topology),
        [_batch(audit, tokenizer) for audit in audits[: options.batches]],
        len(audits),
        data.lengths(),
        _refusals(audits, options.batches) + findings,
        ["the cut", *checked],
        not_checked,
    )


def _judge(data: Data, allowed: list[str]) -> tuple[list[Finding], list[str], dict[str, str]]:
    if unknown := set(allowed) - MISTAKES.keys():
        raise CaptureError(f"gave batches, but --allow {min(unknown)!r} is none of {list(MISTAKES)}.")
    findings, checked, not_checked = [], [], {}
    for kind, check in (MISTAKES | NOTES).items():
        try:
            problem = check(data)
        except CannotCheck as reason:
            not_checked[kind] = str(reason)
            continue
        checked.append(kind)
        findings += [data.finding(kind, kind in MISTAKES and kind not in allowed, problem)] if problem else []
    return findings, checked, not_checked


def _refusals(audits: Sequence[Audit], shown: int) -> list[Finding]:
    """The first batch on which the step fails, unless that is shown."""
    number = next((number for number, audit in enumerate(audits) if audit.faults), 0)
    fix = f"See it with --batches {number + 1}."
    return [Finding("the cut", True, str(audits[number].faults[0]), fix, number)] if number >= shown else []


def _batch(audit: Audit, tokenizer: Tokenizer) -> BatchReport:
    faults = [StepFault(fault.kind, fault.key, fault.detail, str(fault)) for fault in audit.faults]
    return BatchReport(
        _kinds(audit), tokens.ownership(audit), tokens.excerpt(audit, tokenizer), turns_of(audit, tokenizer), faults
    )


def _plan(planned: Planned, topology: Topology) -> PlanReport:
    lengths, options = planned
    try:
        plan = plan_step(lengths, topology, **options)
    except (BatchError, LayoutError) as error:
        raise CaptureError(f"cannot be packed at this layout: {error}") from error
    ranks = [[sorted((lengths[at] for at in row), reverse=True) for row in own] for own in plan.ranks]
    return PlanReport(options["max_tokens"], ranks, plan.real_token_share, plan.imbalance)


def _resolve(name: str) -> Step:
    sys.path.append(os.getcwd())
    try:
        step = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise CaptureError(f"gave batches, but --step {name} cannot be loaded ({error}). Write module:name.") from error
    return step() if isinstance(step, type) and issubclass(step, DataStep) else step


def _name(step: Step) -> str:
    return "default_data_step" if step is default_data_step else getattr(step, "__qualname__", type(step).__name__)


def _kinds(audit: Audit) -> list[RankKind]:
    kinds: dict[str, RankKind] = {}
    for rank, entries in audit.tensors.items():
        tensors = [
            TensorInfo(
                tree.dotted(entry.path),
                list(entry.shape),
                str(entry.dtype).removeprefix("torch."),
                math.prod(entry.shape) * getattr(entry.dtype, "itemsize", 0),
            )
            for entry in entries
        ]
        kind = kinds.setdefault(repr(tensors), RankKind([], [], tensors))
        kind.stages, kind.cp_ranks = sorted({*kind.stages, rank.stage}), sorted({*kind.cp_ranks, rank.cp})
    return list(kinds.values())
