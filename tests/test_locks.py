"""The locks pin all that the project asks for. `make lock` mends a failure here."""

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LANES = {
    "main": (["test", "lint"], ["main.txt", "no-deps.txt"]),
    "latest": (["test"], ["latest.txt", "no-deps.txt"]),
    "nemo": ([], ["nemo.txt", "nemo-no-deps.txt"]),
}


def listed(name):
    lines = (line.partition("#")[0].strip() for line in (ROOT / "requirements" / name).read_text().splitlines())
    return [Requirement(line) for line in lines if line]


@pytest.mark.parametrize("lane", LANES)
def test_a_lock_has_a_fitting_release_of_every_requirement(lane):
    extras, files = LANES[lane]
    wanted = [Requirement(line) for line in PROJECT["dependencies"]]
    wanted += [Requirement(line) for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    wanted += [requirement for name in [*files, "build.txt"] for requirement in listed(name)]
    pinned = [(pin.name, str(pin.specifier).removeprefix("==")) for pin in listed(f"{lane}.lock")]
    for requirement in wanted:
        releases = [release for name, release in pinned if name == canonicalize_name(requirement.name)]
        assert releases, requirement
        assert all(release in requirement.specifier for release in releases), requirement
