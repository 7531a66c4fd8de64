"""The manual's pages, and a way to run their code."""

import os
import re
import runpy
from pathlib import Path

from processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))


def run_page(page, small_models=()):
    """The names that the page's code defines."""
    code = code_of(page)
    for name in small_models:
        code = code.replace(name, str(small_models[name]))
    script = Path(f"page_{os.getpid()}.py")
    script.write_text(code)
    if os.environ["RANK"] == "0":
        Path("examples").symlink_to(ROOT / "examples")
    return [name for name in runpy.run_path(str(script), run_name="__main__") if not name.startswith("__")]
