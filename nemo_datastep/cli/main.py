"""The command line. It imports no torch: the script's own process builds the report."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from nemo_datastep.cli.report import Options, Report
from nemo_datastep.errors import CaptureError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Size = Annotated[int | None, typer.Option(min=1, help="Default: the script's own, or 1.", show_default=False)]
Reading = enum.Enum("Reading", {"shifted": "shifted", "unshifted": "unshifted"})
JUDGED_BATCHES = 16


@app.callback()
def main() -> None:
    """See every rank's data without a GPU."""


@app.command()
def inspect(
    script: Annotated[str, typer.Argument(help="A training script: a path or a module name.")],
    args: Annotated[list[str] | None, typer.Argument(help="The script's own arguments, after --.")] = None,
    tp: Size = None,
    pp: Size = None,
    cp: Size = None,
    vp: Size = None,
    step: Annotated[str | None, typer.Option(help="module:name of a data step. Default: the script's own.")] = None,
    labels: Annotated[Reading | None, typer.Option(help="As DataStep(labels=...). Default: the step's own.")] = None,
    vocab_size: Annotated[int | None, typer.Option(min=1, help="Default: the model's, or the tokenizer's.")] = None,
    allow: Annotated[list[str] | None, typer.Option(help="A check whose failure is meant, by its name.")] = None,
    batches: Annotated[int, typer.Option(min=1, help="How many microbatches to show.")] = 1,
    tokenizer: Annotated[str | None, typer.Option(help="A transformers tokenizer, or 'bytes'.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the report to this file.")] = None,
    mock: Annotated[list[str] | None, typer.Option(help="A callable to replace with a model without weights.")] = None,
    loader: Annotated[str | None, typer.Option(help="Which loader, where several could be the training one.")] = None,
    dp_rank: Annotated[int, typer.Option(min=0, help="Whose batches to show.")] = 0,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the script.")] = 120,
) -> None:
    """Check a script's first training batches for mistakes, and show what each rank gets of them.

    Exits with 1 if a check fails, and with 2 if the script gives no batch.
    """
    from nemo_datastep.cli import render
    from nemo_datastep.testing.captured import Request, run_script

    sizes = {axis: size for axis, size in {"tp": tp, "pp": pp, "cp": cp, "vp": vp}.items() if size}
    request = Request(
        script,
        args or [],
        max(batches, JUDGED_BATCHES),
        mocks=dict.fromkeys(mock or []),
        loader=int(loader) if loader and loader.isdecimal() else loader,
        dp_rank=dp_rank,
        then="nemo_datastep.cli.build:build",
        options=Options(
            script, batches, dp_rank, sizes, step, labels.value if labels else None, tokenizer, vocab_size, allow or []
        ),
    )
    try:
        report: Report = run_script(request, timeout)
        if html:
            html.write_text(render.as_html(report), encoding="utf-8")
    except (CaptureError, OSError) as error:
        typer.echo("\n".join(map(render.printable, f"error: {error}".split("\n"))), err=True)
        raise typer.Exit(2) from None
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(report), indent=1))
    else:
        render.to_terminal(report)
    raise typer.Exit(int(report.failures > 0))
