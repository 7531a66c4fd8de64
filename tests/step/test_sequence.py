import itertools

import pytest
import torch
from batches import CP2, cut, gpt_batch, ids
from hypothesis import given
from hypothesis import strategies as st

from nemo_datastep import BatchError, Topology, gather_sequence, split_sequence


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.booleans(),
    st.builds(Topology, cp=st.integers(1, 4), tp=st.integers(1, 3), sequence_parallel=st.booleans()),
    st.sampled_from(["zigzag", "contiguous"]),
    st.sampled_from([0, 1, -1]),
)
def test_gather_is_the_exact_and_differentiable_inverse_of_split(lengths, packed, topology, split, dim):
    shape = [2, 2, 2]
    shape[dim] = sum(lengths)
    whole = torch.arange(1.0, 1 + 4 * sum(lengths)).view(shape).requires_grad_()
    how = {"dim": dim, "split": split, "cu_seqlens": [0, *itertools.accumulate(lengths)] if packed else None}
    pieces = [split_sequence(whole, topology.rank(cp=cp), **how) for cp in range(topology.cp)]
    back = gather_sequence(pieces, topology.rank(), length=sum(lengths), **how)
    assert torch.equal(back, whole)
    (back * whole.detach()).sum().backward()
    assert torch.equal(whole.grad, whole)


def test_split_gives_what_the_step_gives():
    raw = gpt_batch(11) | {"cu_seqlens": torch.tensor([[0, 6, 11, -1]])}
    for rank in CP2.ranks():
        own = split_sequence(raw["labels"], rank, cu_seqlens=raw["cu_seqlens"], pad=-100)
        assert torch.equal(own, cut(raw, rank.cp)["labels"])


@pytest.mark.parametrize(
    ("pieces", "options", "message"),
    [
        ([ids(4), ids(4)], {}, "needs length"),
        ([ids(4), ids(4)], {"length": 12}, "hold 8"),
        (ids(4), {"length": 8}, "no CP group"),
    ],
)
def test_gather_does_not_guess(pieces, options, message):
    with pytest.raises(BatchError, match=message):
        gather_sequence(pieces, CP2.rank(), **options)
