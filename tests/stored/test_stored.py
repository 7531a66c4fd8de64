"""What released versions wrote still opens, with no sample lost or repeated."""

import itertools
import json
import shutil
from collections import Counter

import pytest
import torch
from feeds import Cursor, flat, numbers, on_each, staged
from models import Module, fit, loader, samples
from processes import ROOT, alone, on_ranks
from stored_runs import FEEDS, RUNS, STOPPED_AT
from torch.utils.data import DataLoader
from tuning import KINDS, packed, tune

from nemo_datastep import ResumeError, RoundRobin, current_rank
from nemo_datastep.feed.feed import merged

STORED = ROOT / "tests/stored"
PACKED_VERSIONS = [2, 3]


def stored(version):
    return json.loads((STORED / f"state-{version}-dp2.json").read_text())


def test_a_state_of_version_1_from_one_process_opens():
    saved = json.loads((STORED / "state-1.json").read_text())
    feed = staged(
        ("a", 0, numbers(0, 4, shuffle=True), True), ("b", 5, RoundRobin([Cursor(), numbers(50, 4, shuffle=True)]))
    )
    feed.load_state_dict(saved["state"])
    assert flat(feed) == saved["rest"]


def rest(kind, state, count=12, pause=0):
    """With a stop after `pause` batches, so that the migrated state is itself saved and loaded."""
    first, second = FEEDS[kind](), FEEDS[kind]()
    first.load_state_dict(state)
    batches = list(itertools.islice(first, pause))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return [int(batch["id"]) for batch in [*batches, *itertools.islice(second, count - pause)]]


@pytest.mark.parametrize("pause", [0, 2])
@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("kind", FEEDS)
def test_each_ranks_state_goes_on_with_the_very_same_batches(kind, version, pause):
    ranks = stored(version)["feeds"][kind]
    found = on_each(2, lambda: rest(kind, ranks[current_rank().dp]["state"], pause=pause))
    assert found == [own["rest"] for own in ranks]


@pytest.mark.parametrize("kind", FEEDS)
def test_one_ranks_state_of_version_1_resumes_at_its_own_dp_size_only(kind):
    with pytest.raises(ResumeError, match="saved at dp=2 and this run has dp=1"):
        rest(kind, stored(1)["feeds"][kind][0]["state"])


@pytest.mark.parametrize("pause", [0, 1])
@pytest.mark.parametrize("dp", [1, 2, 3])
@pytest.mark.parametrize("kind", ["shuffled", "rotation"])
def test_all_ranks_states_of_version_1_resume_at_any_dp_size(kind, dp, pause):
    ranks = stored(1)["feeds"][kind]
    found = on_each(dp, lambda: rest(kind, merged([own["state"] for own in ranks]), 99, pause))
    assert sorted(itertools.chain(*found)) == sorted(ranks[0]["rest"] + ranks[1]["rest"])


def test_ranks_of_version_1_that_stand_in_different_epochs_lose_and_repeat_nothing():
    ranks = stored(1)["feeds"]["repeating"]
    seen = ranks[0]["seen"] + ranks[1]["seen"]
    found = rest("repeating", merged([own["state"] for own in ranks]), 6 * 3 - len(seen), pause=1)
    assert Counter(seen + found) == {0: 6, 1: 6, 2: 6}


def from_checkpoints(version, layout):
    found = {}
    for kind in stored(version)["runs"]:
        module = Module(num_layers=1, hidden_size=4, optimizer=lambda m: torch.optim.SGD(m.parameters(), lr=0.1))
        try:
            fit(RUNS[kind](), layout, module, ckpt_path=STORED / f"format-{version}-dp2-{kind}.ckpt")
            found[kind] = module.seen, module.losses
        except ResumeError as error:
            found[kind] = str(error)
    return found


@pytest.mark.parametrize("version", [1, 2, 3])
def test_checkpoints_from_dp_2_open_at_dp_2_and_dp_1(version):
    two, one = on_ranks(2, from_checkpoints, version, {"dp": 2}), alone(from_checkpoints, version, {"microbatches": 2})
    for kind, run in stored(version)["runs"].items():
        ids, losses = [own[STOPPED_AT:] for own in run["ids"]], pytest.approx(run["losses"][STOPPED_AT:], abs=1e-5)
        if kind == "stream":
            assert "saved at dp=2 and this run has dp=1" in one[kind]
        else:
            assert sorted(flat(one[kind][0])) == sorted(flat(ids[0] + ids[1]))
            assert one[kind][1] == pytest.approx(two[0][kind][1], abs=1e-5)
        if (version, kind) == (1, "rotation"):  # each rank had a rotation of its own
            assert sorted(two[0][kind][0] + two[1][kind][0]) == sorted(ids[0] + ids[1])
        else:
            assert [own[kind] for own in two] == [(own, losses) for own in ids]


def from_one_process(path):
    data = DataLoader(samples(6), shuffle=True)
    resumed = fit(data, module=Module(num_layers=1), max_steps=8, ckpt_path=path)
    unbroken = fit(data, module=Module(num_layers=1), max_steps=8)
    return (resumed.seen, resumed.losses), unbroken.seen[3:]


def test_a_checkpoint_of_format_1_from_one_process_opens():
    (seen, losses), expected_seen = alone(from_one_process, STORED / "format-1.ckpt")
    # Those of the run that wrote it. A new run's first updates amplify rounding, which differs between CPUs.
    expected_losses = [4.917240, 4.352415, 4.076333, 4.100109, 4.194501]
    assert (seen, losses) == (expected_seen, pytest.approx(expected_losses, abs=1e-5))


def stored_packed(version):
    return json.loads((STORED / f"state-{version}-packed.json").read_text())


@pytest.mark.parametrize("version", PACKED_VERSIONS)
def test_a_packed_state_from_inside_a_step_goes_on_with_the_same_rows(version):
    loader = packed()
    loader.load_state_dict(stored_packed(version)["state"])
    assert [row["input_ids"][0].tolist() for row in loader] == stored_packed(version)["rest"]


def from_packed_checkpoints(dp):
    cases = itertools.product(PACKED_VERSIONS, KINDS)
    paths = {(version, kind): STORED / f"format-{version}-packed-{kind}.ckpt" for version, kind in cases}
    return {case: tune(case[1], layout={"dp": dp}, ckpt_path=path).losses for case, path in paths.items()}


@pytest.mark.parametrize("world", [1, 2])
def test_packed_runs_of_both_strategies_go_on_with_their_moments_and_schedule(world):
    for (version, kind), losses in on_ranks(world, from_packed_checkpoints, world)[0].items():
        assert losses == pytest.approx(stored_packed(version)["losses"][kind][2:], abs=1e-5), (version, kind)


def refusal(path):
    with pytest.raises(ResumeError) as caught:
        fit(loader(1), ckpt_path=path)
    return str(caught.value)


def test_an_unknown_format_is_refused(tmp_path):
    path = shutil.copytree(STORED / "format-1.ckpt", tmp_path / "future.ckpt")
    index = torch.load(path / "trainer.pt")
    index["nemo_datastep"]["version"] = 99
    torch.save(index, path / "trainer.pt")
    assert "format version 99" in alone(refusal, path)
