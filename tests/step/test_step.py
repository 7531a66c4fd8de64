"""Fetching, unwrapping, containers and routing, with mocked iterators."""

import collections
import copy
import dataclasses
import io
import pickle
import types
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
from batches import CP2, cut, gpt_batch, ids, row
from processes import ROOT, python

from nemo_datastep import BatchError, DataStep, Field, LayoutError, Topology, default_data_step

Triple = collections.namedtuple("Triple", "x y mask")


@dataclasses.dataclass(frozen=True)
class Frozen:
    tokens: torch.Tensor
    note: str = "kept"


def mocked(*items):
    iterator = MagicMock(spec=["__next__"])
    iterator.__next__.side_effect = items
    return iterator


@pytest.mark.parametrize("wrap", [lambda batch: batch, lambda batch: (batch, 3, 0)])
def test_one_next_for_each_call(wrap):
    iterator = mocked(wrap({"tokens": ids()}), wrap({"tokens": ids(start=8)}))
    assert row(default_data_step(iterator)["tokens"]) == list(range(8))
    assert iterator.__next__.call_count == 1
    assert row(default_data_step(iterator)["tokens"]) == list(range(8, 16))


@pytest.mark.parametrize("error", [StopIteration("end"), ValueError("disk"), KeyError("k")])
def test_the_loaders_exceptions_pass_untouched(error):
    with pytest.raises(type(error)) as caught:
        default_data_step(mocked(error))
    assert caught.value is error


@pytest.mark.parametrize("item", [None, (None, 0, 0)])
def test_none_is_no_batch(item):
    with pytest.raises(BatchError, match="StopIteration"):
        default_data_step(mocked(item))


@pytest.mark.parametrize("make", [tuple, list, Triple._make])
def test_three_tensors_are_a_batch(make):
    raw = make([ids(), ids(start=10), ids(start=20)])
    result = cut(raw)
    assert type(result) is type(raw)
    assert [row(part) for part in result] == [[0, 1, 6, 7], [10, 11, 16, 17], [20, 21, 26, 27]]


@pytest.mark.parametrize("raw", [[ids(), 1, 2], Triple(ids(), 1, 2), (ids(), True, False), (ids(), 1, 2.0)])
def test_only_a_plain_tuple_with_two_ints_is_lightnings(raw):
    result = cut(raw)
    assert (row(result[0]), *result[1:]) == ([0, 1, 6, 7], *raw[1:])


class Attributes(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda t: t, lambda b: b),
        (Frozen, lambda b: b.tokens),
        (lambda t: collections.OrderedDict(tokens=t), lambda b: b["tokens"]),
        (lambda t: collections.defaultdict(list, tokens=t), lambda b: b["tokens"]),
        (lambda t: collections.UserDict(tokens=t), lambda b: b["tokens"]),
        (lambda t: types.MappingProxyType({"tokens": t}), lambda b: b["tokens"]),
        (lambda t: types.SimpleNamespace(tokens=t), lambda b: b.tokens),
        (lambda t: Attributes(tokens=t), lambda b: b.tokens),
        (lambda t: {"a": [(Frozen(t), None)], 3: "x"}, lambda b: b["a"][0][0].tokens),
    ],
)
def test_containers_keep_their_type_and_the_input_is_unchanged(make, read):
    raw = make(ids())
    for _ in range(2):
        result = cut(raw, cp=1)
        assert type(result) is type(raw)
        assert row(read(result)) == [2, 3, 4, 5]
    assert row(read(raw)) == list(range(8))


def test_other_values_pass_through():
    others = {"text": ["a", "b"], "count": [5], "none": None, "names": np.array(["x"]), "thing": object(), "empty": {}}
    result = cut({"input_ids": ids(), **others})
    assert all(result[key] is value or result[key] == value for key, value in others.items())


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "array",
    [
        np.arange(8, dtype=np.uint16),
        np.arange(8)[::-1].copy()[::-1],
        np.arange(8, dtype=">i4"),
        read_only(np.arange(8)),
    ],
)
def test_numeric_arrays_become_tensors(array):
    assert row(cut({"tokens": array[None]})["tokens"]) == [0, 1, 6, 7]


def test_a_result_is_not_overwritten_by_a_later_call():
    first = cut({"tokens": ids()}, cp=1)
    cut({"tokens": ids(start=50)}, cp=1)
    assert row(first["tokens"]) == [2, 3, 4, 5]


def test_one_plain_process_only_moves():
    raw = {"input_ids": ids(7), "labels": ids(7), "odd": ids(2, 7)}
    result = default_data_step(iter([raw]), device="cpu")
    assert list(result) == list(raw)
    assert all(torch.equal(result[key], raw[key]) for key in raw)


def test_host_fields_stay_on_the_host():
    step = DataStep(fields={"note": Field(host=True)})
    result = step(iter([{"tokens": ids(), "note": ids(3)}]), rank=CP2.rank(device="meta"))
    assert (result["tokens"].device.type, row(result["note"])) == ("meta", [0, 1, 2])


def present(batch):
    return {key for key, value in batch.items() if value is not None}


def test_keys_reach_the_stages_that_need_them_with_mtp_on_the_third():
    raw = gpt_batch() | {"attention_mask": torch.ones(1, 1, 8, 8), "cu_seqlens": torch.tensor([[0, 4, 8]]), "x": ids()}
    everywhere = {"position_ids", "attention_mask", "cu_seqlens", "x"}
    results = [default_data_step(iter([raw]), rank=rank) for rank in Topology(pp=4, mtp_stage=2).ranks()]
    assert [present(result) - everywhere for result in results] == [
        {"tokens"},
        set(),
        {"tokens", "loss_mask"},
        {"labels", "loss_mask"},
    ]
    assert all(list(result) == list(raw) and everywhere <= present(result) for result in results)
    assert row(results[2]["tokens"]) == list(range(8))


def test_virtual_chunks_are_stages_of_their_own():
    results = {
        (r.pp, r.vp): present(default_data_step(iter([gpt_batch()]), rank=r)) for r in Topology(pp=2, vp=2).ranks()
    }
    assert [place for place, keys in results.items() if "tokens" in keys] == [(0, 0)]
    assert [place for place, keys in results.items() if "labels" in keys] == [(1, 1)]


def test_nested_values_go_by_their_own_name_or_path():
    step = DataStep(fields={"extra": Field(), "1": Field(on="last", seq_dim=1)})
    raw = ({"inner": {"labels": ids(), "tokens": ids()}, "extra": {"w": ids()}}, ids())
    first = cut(raw, step=step, topology=Topology(pp=2, cp=2))
    assert (first[0]["inner"]["labels"], first[1]) == (None, None)
    assert (row(first[0]["inner"]["tokens"]), row(first[0]["extra"]["w"])) == ([0, 1, 6, 7], list(range(8)))


def test_steps_are_plain_values():
    step = DataStep(fields={"w": {"on": ["last", "mtp"], "seq_dim": 1}}, split="contiguous")
    cut({"tokens": ids(), "w": ids()}, step=step)
    file = io.BytesIO()
    torch.save(step, file)
    file.seek(0)
    for clone in (pickle.loads(pickle.dumps(step)), copy.deepcopy(step), torch.load(file, weights_only=True)):
        assert (clone, hash(clone)) == (step, hash(step))
        assert row(cut({"tokens": ids(), "w": ids()}, 1, clone)["w"]) == [4, 5, 6, 7]
    with pytest.raises(dataclasses.FrozenInstanceError):
        step.pad = False


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Topology(cp=0), LayoutError, "cp must be"),
        (lambda: Topology(vp=2), LayoutError, "needs pp=2"),
        (lambda: Topology(pp=2, mtp_stage=2), LayoutError, "0 to 1"),
        (lambda: CP2.rank(cp=2), LayoutError, "no rank cp=2"),
        (lambda: Field(on="middle"), ValueError, "middle"),
        (lambda: Field(seq_dim="1"), ValueError, "seq_dim"),
        (lambda: DataStep(split="striped"), ValueError, "striped"),
        (lambda: DataStep(fields={"w": 1}), TypeError, "must be a Field"),
    ],
)
def test_bad_settings_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_step_is_a_named_range_in_the_profiler():
    with torch.profiler.profile() as profile:
        cut(gpt_batch())
    assert "nemo_datastep.data_step" in {event.name for event in profile.events()}


def test_imports_stay_light():
    code = """
import sys, nemo_datastep.testing.plugin, nemo_datastep.cli.main
assert "torch" not in sys.modules
from nemo_datastep import default_data_step, StagedLoader
assert default_data_step(iter([{"a": 1}])) == {"a": 1}
assert not {"lightning", "megatron"} & set(sys.modules)
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_a_field_on_a_container_holds_for_all_that_is_in_it():
    raw = gpt_batch() | {"teacher": {"input_ids": ids()}}
    assert cut(raw, step=DataStep({"teacher": Field()}))["teacher"]["input_ids"].tolist() == ids().tolist()


def test_a_per_token_list_that_default_collate_transposed_is_refused():
    raw = torch.utils.data.default_collate([{"tokens": torch.arange(8), "weights": [0.5] * 8}])
    with pytest.raises(BatchError, match="'weights' is a list"):
        cut(raw)


def test_patched_getters_of_parallel_state_are_followed_and_a_blank_mock_is_refused():
    def tokens():
        return default_data_step(iter([gpt_batch()]))["tokens"].tolist()

    getters = {"get_context_parallel_world_size": lambda: 2, "get_context_parallel_rank": lambda: 1}
    with patch.multiple("megatron.core.parallel_state", **getters):
        assert tokens() == [[2, 3, 4, 5]]
    with patch("megatron.core.parallel_state"), pytest.raises(LayoutError, match="as_rank"):
        tokens()
    assert tokens() == ids().tolist()


def test_one_module_knows_the_keys_by_name():
    sources = {path.name: path.read_text() for path in (ROOT / "nemo_datastep").rglob("*.py")}
    del sources["presets.py"]  # declarations, as a user would write them
    assert [name for name, text in sources.items() if '"input_ids"' in text or '"loss_mask"' in text] == ["names.py"]
