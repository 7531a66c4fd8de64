"""The Python blocks of each page run as one script, and its links lead somewhere."""

import re

import pytest
from pages import PAGES, code_of, run_page
from processes import on_ranks

RANKS = {"training.md": 2, "transformers.md": 2, "finetuning.md": 2}
WITH_CODE = [page for page in PAGES if code_of(page) and page.name != "nemo.md"]  # that one runs beside NeMo


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs(page):
    assert all(on_ranks(RANKS.get(page.name, 1), run_page, page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
