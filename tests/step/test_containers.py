"""TensorDicts, objects that move themselves, lists, and very wide batches."""

import sys
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from batches import cut, gpt_batch, ids, row
from tensordict import NonTensorStack, TensorDict

from nemo_datastep import BatchError, Checks, DataStep, Topology, default_data_step


def test_a_tensordict_keeps_its_batch_size_true_to_the_cut():
    raw = TensorDict(gpt_batch(8, 2), batch_size=[2], names=["row"])
    raw["source"], raw["uid"] = "web", NonTensorStack("a", "b")
    result = cut(raw, 1, topology=Topology(pp=2, cp=2))
    assert (type(result), result.batch_size, result.names) == (TensorDict, (2,), ["row"])
    assert (row(result["tokens"]), result["labels"], result["source"]) == ([2, 3, 4, 5], None, "web")
    assert (list(result["uid"]), result[1]["uid"], raw["tokens"].shape) == (["a", "b"], "b", (2, 8))
    assert cut(TensorDict(gpt_batch(7, 2), batch_size=[2, 7])).batch_size == (2, 4)
    assert cut({"inner": raw}, topology=Topology())["inner"].batch_size == (2,)
    packed = TensorDict(gpt_batch(8, 2) | {"cu_seqlens": torch.tensor([[0, 3, 8]] * 2)}, batch_size=[2])
    assert cut(packed).batch_size == (1,)


def test_a_tensordict_takes_the_keys_that_documents_need():
    positions = torch.arange(8).repeat(2, 1) % 4
    result = cut(TensorDict({"input_ids": ids(8, 2), "labels": ids(8, 2), "position_ids": positions}, batch_size=[2]))
    assert (result["cu_seq_lens_q"].tolist(), result["max_length_q"]) == ([0, 4, 8, 12, 16], 4)


class Graph:
    """Moves in place, and keeps its lengths on the host."""

    def __init__(self, **tensors):
        vars(self).update(tensors, lengths=torch.tensor([3]), moves=0, _owner=self)

    def to(self, device):
        self.edges, self.moves = self.edges.to(device), self.moves + 1
        return self


class Slotted:
    __slots__ = ("edges",)

    def __init__(self, edges):
        self.edges = edges

    def to(self, device):
        return Slotted(self.edges.to(device))


class Features(Mapping):
    """Cannot be built from a dict."""

    def __init__(self, *, edges):
        self.edges = edges

    def __getitem__(self, key):
        return {"edges": self.edges}[key]

    def __iter__(self):
        return iter(["edges"])

    def __len__(self):
        return 1

    def to(self, device):
        return Features(edges=self.edges.to(device))


@pytest.mark.parametrize("topology", [Topology(), Topology(pp=2, cp=2)], ids=["plain", "cut"])
@pytest.mark.parametrize("kind", [Graph, Slotted, Features])
def test_what_has_a_to_method_is_moved_by_it(kind, topology):
    raw = gpt_batch() | {"graphs": [kind(edges=ids(3, 2))]}
    (result,) = default_data_step(iter([raw]), rank=topology.rank(device="meta"))["graphs"]
    assert (type(result), result.edges.is_meta, raw["graphs"][0].edges.is_cpu) == (kind, True, True)
    assert kind is not Graph or (result.moves, result.lengths.is_cpu) == (1, True)
    assert default_data_step(iter([kind(edges=ids(3, 2))]), device="meta").edges.is_meta


def test_an_object_that_holds_something_to_cut_or_route_is_taken_apart():
    raw = Graph(edges=ids(3, 2), input_ids=ids(), labels=ids())
    result = cut(raw, 1)
    assert (row(result.input_ids), row(result.shift_labels), result.moves) == ([2, 3, 4, 5], [3, 4, 5, 6], 0)
    assert (row(raw.input_ids), hasattr(raw, "shift_labels")) == (list(range(8)), False)
    assert cut(raw, topology=Topology(pp=2)).labels is None
    with pytest.raises(BatchError, match="'labels' holds 7"):
        Checks(vocab_size=7).check_values(Graph(labels=ids()))


@pytest.mark.parametrize("name", ["labels", "loss_mask", "attention_mask", "position_ids", "token_type_ids"])
@pytest.mark.parametrize(
    "make", [list, tuple, lambda numbers: list(np.array(numbers)), lambda n: list(torch.tensor(n))]
)
def test_a_list_of_one_number_for_each_token_is_refused(name, make):
    with pytest.raises(BatchError, match=f"'{name}' is a list"):
        cut({"tokens": ids(), name: make(range(8))})


def test_a_list_of_one_label_for_each_row_stays():
    assert cut({"tokens": ids(8, 2), "labels": [3, 4]})["labels"] == [3, 4]


@pytest.mark.parametrize("positions", [{}, {"position_ids": ids() % 4}], ids=["dense", "packed"])
def test_the_work_grows_linearly_with_nested_groups(positions):
    def calls(groups):
        raw = {f"group{n}": {"input_ids": ids(), "labels": ids(), **positions} for n in range(groups)}
        count = 0

        def counting(*_):
            nonlocal count
            count += 1
            return counting

        sys.settrace(counting)
        try:
            result = cut(raw, 1, DataStep())
        finally:
            sys.settrace(None)
        assert row(result[f"group{groups - 1}"]["shift_labels"]) == ([2, 3, 6, 7] if positions else [3, 4, 5, 6])
        return count

    assert calls(400) < 4.2 * calls(100)
