"""The Python blocks of each page run as one script, and its links lead somewhere."""

import importlib
import re

import pytest
from pages import PAGES, code_of, run_page
from pretrained import write_chat_model
from processes import ROOT, on_ranks

RANKS = {"README.md": 2, "training.md": 2, "transformers.md": 2, "finetuning.md": 2}
WITH_CODE = [page for page in PAGES if code_of(page) and page.name != "nemo.md"]  # that one runs beside NeMo


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    write_chat_model(tmp_path)
    assert all(on_ranks(RANKS.get(page.name, 1), run_page, page, {"HuggingFaceTB/SmolLM2-135M-Instruct": tmp_path}))


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    for package in ("", ".megatron", ".transformers", ".fsdp", ".attention", ".testing"):
        names = importlib.import_module(f"nemo_datastep{package}").__all__
        assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target
