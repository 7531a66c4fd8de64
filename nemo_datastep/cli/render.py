"""Draw a report for the terminal or as a page. Whatever came from the data goes in as `Text`, never as markup."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from nemo_datastep.cli.report import Finding, Lengths, Ownership, PlanReport, RankKind, Report, Turns

_RANKS_SHOWN, _ROWS_SHOWN, _BAR_CELLS, _HISTOGRAM_CELLS = 16, 16, 54, 40
_STYLES = {"#": "green", "-": "yellow", ".": "magenta", "+": "cyan"}
_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>nemo-datastep inspect</title><style>{stylesheet}
body {{ color: {foreground}; background: {background}; margin: 2em }}
pre {{ font: 15px/1.3 ui-monospace, Menlo, 'DejaVu Sans Mono', monospace }}</style></head>
<body><pre>{code}</pre></body></html>
"""


def printable(text: str) -> str:
    """With escape codes, line breaks and other control characters spelled out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def to_terminal(report: Report) -> None:
    console = Console()
    for part in _parts(report):
        console.print(part)


def as_html(report: Report) -> str:
    console = Console(record=True, width=100, file=io.StringIO())
    for part in _parts(report):
        console.print(part)
    return console.export_html(code_format=_PAGE)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _turns(turns: Turns) -> Iterator[RenderableType]:
    yield Text(f"\nTurn by turn, {len(turns.shown)} of {turns.count}, each after the end of its context:")
    for turn in turns.shown:
        heading = f"Document {turn.document}, turn {turn.number}, {turn.tokens} tokens: "
        context, text = (part.replace("\n", "\\n") for part in (turn.context, turn.text))
        yield Text.assemble(heading, _text(context, "dim"), _text(f"[[{text}]]", "green"))


def _parts(report: Report) -> Iterator[RenderableType]:
    layout = report.layout
    ranks = math.prod(size for axis, size in layout.items() if axis != "vp")
    yield _text(f"{report.script}: batches from {report.source}", "bold")
    sizes = " ".join(f"{axis}={size}" for axis, size in layout.items())
    yield _text(f"{sizes} ({ranks:,} rank{'s' * (ranks > 1)}), DP rank {report.dp_rank}, {report.step}")
    if len(report.batches) < report.asked_batches:
        yield _text(f"Asked for {report.asked_batches} batches, and got only {len(report.batches)}.", "yellow")
    if report.plan:
        yield from _plan(report.plan)
    for number, batch in enumerate(report.batches):
        yield Text(f"\nBatch {number}", "bold")
        if batch.ranks:
            yield _tensors(batch.ranks)
        if batch.tokens:
            yield from _ownership(batch.tokens)
        if batch.text:
            yield Text(f"\nThe first {batch.text.tokens} tokens, [[trained on]]:")
            runs = batch.text.runs
            yield Text().join(_text(f"[[{r.text}]]", "green") if r.trained else _text(r.text) for r in runs)
        if batch.turns:
            yield from _turns(batch.turns)
        for fault in batch.faults:
            yield Text.assemble("\n", _text(f"FAILED {fault.message}", "red"))
    if report.lengths:
        yield from _lengths(report.lengths, report.judged_batches)
    for finding in report.findings:
        yield from _finding(finding)
    yield Text(f"\nChecked: {', '.join(report.checked)}.")
    for reason in dict.fromkeys(report.not_checked.values()):
        kinds = ", ".join(kind for kind, own in report.not_checked.items() if own == reason)
        yield _text(f"Not checked: {kinds} ({reason}).", "dim")
    notes = sum(not finding.fails for finding in report.findings)
    passed = "All checks passed" if report.lengths else "All checks passed, but the data was not checked"
    verdict = f"{report.failures} check(s) failed" if report.failures else passed
    yield Text(verdict + f", with {notes} note(s)" * bool(notes) + ".", "bold red" if report.failures else "bold green")


def _lengths(lengths: Lengths, batches: int) -> Iterator[RenderableType]:
    yield Text(f"\nThe lengths of {lengths.samples:,} sample(s) in {batches} batch(es)", "bold")
    labels = [f"{one.shortest:,}" + f"-{one.longest:,}" * (one.longest > one.shortest) for one in lengths.histogram]
    most = max(one.samples for one in lengths.histogram)
    for label, one in zip(labels, lengths.histogram, strict=True):
        bar = "█" * -(-one.samples * _HISTOGRAM_CELLS // most)
        yield Text.assemble(f"{label:>{max(map(len, labels))}} ", (bar, "blue"), f" {one.samples:,}")
    trained = "" if lengths.trained is None else f", {lengths.trained / lengths.tokens:.1%} of them trained on"
    yield Text(
        f"{lengths.tokens:,} tokens{trained}. {1 - lengths.tokens / lengths.slots:.1%} of the slots are padding."
    )


def _finding(finding: Finding) -> Iterator[RenderableType]:
    where = f"batch {finding.batch}" + f", row {finding.row}, position {finding.position} of '{finding.key}'" * bool(
        finding.key
    )
    word, style = ("FAILED", "bold red") if finding.fails else ("NOTE", "bold yellow")
    yield Text()
    yield _text(f"{word} {finding.kind}: {where}", style)
    lines = [_text(finding.message), _text(finding.context or "", "cyan"), _text(f"Fix: {finding.fix}")]
    yield from filter(None, lines)


def _plan(plan: PlanReport) -> Iterator[RenderableType]:
    ranks, most = plan.ranks, plan.max_tokens
    yield Text(f"\nThe first step's plan: {len(ranks)} DP rank(s) x {len(ranks[0])} microbatch(es)", "bold")
    yield Text(f"{plan.real_token_share:.1%} real tokens; the slowest rank takes {plan.imbalance:.3f} of the mean.")
    for rank, rows in enumerate(ranks[:_RANKS_SHOWN]):
        for number, row in enumerate(rows[:_ROWS_SHOWN]):
            edges = [-(-end * _BAR_CELLS // most) for end in itertools.accumulate(row, initial=0)]
            widths = [end - start for start, end in itertools.pairwise(edges) if end > start]
            bars = [("█▒"[at % 2] * width, ("blue", "cyan")[at % 2]) for at, width in enumerate(widths)]
            label, rest = f"{f'dp {rank}' * (not number):<6}{number:>3} ", "·" * (_BAR_CELLS - edges[-1])
            yield Text.assemble(label, *bars, (rest, "dim"), f" {sum(row):>7,} in {len(row)}")
    if len(ranks) > _RANKS_SHOWN or len(ranks[0]) > _ROWS_SHOWN:
        yield Text(f"Only the first {_RANKS_SHOWN} ranks and {_ROWS_SHOWN} microbatches are drawn; --json has all.")
    yield Text(f"A bar is a document, and a full line {most:,} tokens.", "dim")


def _spans(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _tensors(kinds: list[RankKind]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("stage", "cp", "key", "shape", "dtype", "bytes"):
        table.add_column(heading, overflow="fold", justify="right" if heading == "bytes" else "left")
    for kind in kinds:
        place = [_spans(kind.stages), _spans(kind.cp_ranks)]
        for tensor in kind.tensors:
            cells = [*place, tensor.key, str(tensor.shape), tensor.dtype, f"{tensor.bytes:,}"]
            table.add_row(*map(_text, cells))
            place = ["", ""]
        total = decimal(sum(tensor.bytes for tensor in kind.tensors))
        table.add_row(*place, "in all", "", "", total, style="dim")
    return table


def _ownership(tokens: Ownership) -> Iterator[RenderableType]:
    what = f"{tokens.documents:,} document(s)" if tokens.documents else "the first row"
    per_cell = tokens.pictured_tokens / len(tokens.document_starts)
    yield Text(f"\n{tokens.rows} x {tokens.length:,} tokens. Below: {what}, {per_cell:,.4g} token(s) a cell.")
    ranks, width = tokens.ranks, len(tokens.document_starts)
    yield Text(f"{'':7}{tokens.document_starts} {'valid':>8}")
    for rank in ranks if len(ranks) <= _RANKS_SHOWN else [*ranks[: _RANKS_SHOWN - 4], None, *ranks[-3:]]:
        if rank is None:
            valid = [other.valid for other in ranks[_RANKS_SHOWN - 4 : -3]]
            yield Text(f"{'...':7}{len(valid)} more ranks, with {min(valid):,} to {max(valid):,} valid tokens")
            continue
        cells = [(cell, _STYLES.get(cell, "")) for cell in rank.picture.ljust(width)]
        yield Text.assemble(f"cp {rank.cp:<4}", *cells, f" {rank.valid:>8,}")
    yield Text("| start   # trained on   - masked   . padding   + several of these", "dim")
