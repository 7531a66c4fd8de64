"""The pytest plugin: `@pytest.mark.ranks(pp=2, cp=2)` runs a test once as each rank.

pytest loads this at every start, so it imports nothing heavy until a marked test runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

import pytest

from nemo_datastep import testing
from nemo_datastep.topology import Topology


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(topology or sizes): run the test inside as_rank for each rank, given as `rank`"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        topology = marker.args[0] if marker.args else Topology(**marker.kwargs)
        metafunc.parametrize("rank", topology.ranks(), ids=lambda rank: str(rank).replace(" ", "-"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Iterator[None]:
    with testing.as_rank(item.funcargs["rank"]) if item.get_closest_marker("ranks") else nullcontext():  # type: ignore[arg-type]
        yield
