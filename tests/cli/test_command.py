"""`nemo-datastep inspect`, as a command and as a report."""

import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from batches import gpt_batch, ids
from processes import ROOT, python
from reports import report_of

from nemo_datastep import Topology
from nemo_datastep.cli import render
from nemo_datastep.cli.report import RankTokens, TextRun

COMMAND = Path(sys.executable).with_name("nemo-datastep")
NOISY = """
import torch
from torch.utils.data import DataLoader
print("chatter on standard output")
tokens = torch.arange(8)
for batch in DataLoader([{"tokens": tokens, "labels": tokens + 1}]):
    pass
"""


def shown(result, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    render.to_terminal(result)
    return capsys.readouterr().out


def test_the_manual_shows_the_real_output(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command, expected = re.search(
        r"(?s)```console\n\$ (.*?)\n(.*?)```", (ROOT / "docs/testing.md").read_text()
    ).groups()
    run = python(COMMAND, *command.split()[1:], cwd=ROOT)
    assert run.returncode == 0, run.stderr
    # The example's text comes with Python, and differs between its releases.
    lines = slice(None) if sys.version_info[:3] == (3, 11, 7) else slice(5)
    assert run.stdout.split()[lines] == expected.split()[lines]
    assert "tp=1 pp=2 cp=2 dp=1 vp=1 (4 ranks)" in run.stdout


def test_json_is_alone_on_standard_output_and_a_fault_sets_the_exit_code(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "steps.py").write_text("def uncut(batches): return next(batches)")
    options = ["--cp", 2, "--step", "steps:uncut", "--batches", 3, "--json", "--html", "page.html"]
    run = python(COMMAND, "inspect", "noisy.py", *options, cwd=tmp_path)
    (batch,) = json.loads(run.stdout)["batches"]
    assert (run.returncode, batch["faults"][0]["kind"]) == (1, "doubled")
    assert "Asked for 3 batches, and got only 1." in (tmp_path / "page.html").read_text()


def test_a_crash_is_an_error_whose_output_stays_text(tmp_path):
    (tmp_path / "crash.py").write_text("print('\\x1b[2J'); raise OSError('no disk')")
    run = python(COMMAND, "inspect", "crash.py", "--json", cwd=tmp_path)
    assert (run.returncode, run.stdout) == (2, "")
    assert "OSError: no disk" in run.stderr
    assert "\\x1b[2J" in run.stderr


def test_help_loads_no_torch():
    run = python("-X", "importtime", COMMAND, "inspect", "--help")
    assert "--tokenizer" in run.stdout
    assert "torch" not in run.stderr


def test_the_picture_shows_owners_documents_padding_and_masked_tokens():
    batch = gpt_batch(11) | {"cu_seqlens": torch.tensor([0, 8, 11])}
    batch["loss_mask"][0, :3] = 0
    tokens = report_of([batch], Topology(cp=2)).batches[0].tokens
    assert tokens.document_starts == "|       |   "
    assert tokens.ranks == [RankTokens(0, 3, 2, 1, "--    ###  ."), RankTokens(1, 5, 1, 0, "  -###   ## ")]


@pytest.mark.parametrize("shifted", [False, True])
def test_the_trained_on_text_is_marked(shifted):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        "Question? An answer.", return_tensors="pt"
    ).input_ids
    labels = tokens.masked_fill(ids(5) < 2, -100)
    batch = {"input_ids": tokens, "labels": labels}
    if shifted:
        batch = {"tokens": tokens, "labels": labels.roll(-1), "loss_mask": labels.roll(-1) >= 0}
    runs = report_of([batch], Topology(cp=2), tokenizer="distilbert/distilgpt2").batches[0].text.runs
    assert runs == [TextRun("Question?", trained=False), TextRun(" An answer.", trained=True)]


def test_text_from_the_data_stays_text(capsys, monkeypatch):
    hostile = "<script>x</script>[red]{code}\x1b[2J"
    tokens = torch.tensor([list(hostile.encode())])
    result = report_of(
        [{"input_ids": tokens, "labels": tokens, "<b>[/]": tokens}] * 2, Topology(cp=2), tokenizer="bytes"
    )
    tags, text, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(page := render.as_html(result))
    assert tags == {"html", "head", "meta", "title", "style", "body", "pre", "span"}
    assert "://" not in page
    for output in ("".join(text), shown(result, capsys, monkeypatch)):
        assert "script>x</script>[red]{code}\\x1b[2J" in output
        assert "<b>[/]" in output
        assert "»<« script" in output  # in the finding that both samples are the same
        assert "\x1b" not in output


def test_128k_tokens_on_1024_ranks_fit_one_screen(capsys, monkeypatch):
    batch = gpt_batch(131072) | {"cu_seqlens": torch.arange(0, 131073, 8192)}
    lines = shown(report_of([batch], Topology(tp=8, pp=4, cp=32)), capsys, monkeypatch).splitlines()
    assert "(1,024 ranks)" in lines[1]
    assert len(lines) < 55
    assert max(map(len, lines)) <= 80
    assert [line.split()[-1] for line in lines if line.startswith("cp ")] == ["4,096"] * 15
    assert lines[-1] == "All checks passed."


def test_a_bad_value_and_a_refused_batch_fail_the_checks():
    batch = {"tokens": torch.tensor([[1, -3, 2]])}
    report = report_of([batch], Topology(cp=2))
    assert [found.kind for found in report.batches[0].faults + report.findings] == [
        "raises",
        "ids outside the vocabulary",
    ]


def test_a_packed_steps_plan_is_drawn_for_the_terminal_and_the_page(tmp_path):
    page = tmp_path / "plan.html"
    run = python(COMMAND, "inspect", ROOT / "examples/train_gpt.py", "--html", page, "--", "--packed", "--dp", 2)
    for drawn in (run.stdout, page.read_text()):
        assert "plan: 2 DP rank(s) x" in drawn
        assert "dp 1    0" in drawn
        assert "█" in drawn
