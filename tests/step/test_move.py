"""The CUDA path's buffer layout, run on the CPU. `test_cuda.py` runs it on a device."""

import pytest
import torch
from batches import CP2, cut, gpt_batch, ids
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_datastep import Topology, default_data_step
from nemo_datastep.step import move, tree
from nemo_datastep.step.cut import ChunkCut
from nemo_datastep.step.host import on_host
from nemo_datastep.step.names import signature


def mixed(length):
    extras = {"half": ids(length, 2).bfloat16(), "flag": ids(length, 2) % 3 == 0, "scalar": torch.tensor(2.5)}
    return gpt_batch(length, 2) | extras | {"empty": torch.ones(0, 3), "strided": ids(6, 3).t()}


def staged(raw, rank, device="cpu"):
    values = tree.leaves(raw)
    pieces = default_data_step._plan(signature(values), rank).work(values).pieces
    move.send_together(values, pieces, torch.device(device))
    return {piece.path[0]: values[piece.path] for piece in pieces}


@pytest.mark.parametrize("raw", [mixed(8), mixed(7), mixed(9) | {"cu_seqlens": torch.tensor([[0, 2, 9], [0, 9, 9]])}])
def test_one_aligned_buffer_for_each_dtype_holds_exactly_the_ranks_share(raw):
    result = staged(raw, CP2.rank(cp=1))
    torch.testing.assert_close(result, cut(raw, 1), rtol=0, atol=0)
    buffers = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in result.values()}
    assert len(buffers) == len({tensor.dtype for tensor in result.values()})
    assert all(tensor.storage_offset() * tensor.element_size() % 64 == 0 for tensor in result.values())
    needed = sum(tensor.nbytes for tensor in result.values())
    assert needed <= sum(buffers.values()) < needed + 64 * len(result)


def test_a_batch_that_shares_buffers_can_be_saved(tmp_path):
    result = staged(mixed(8), CP2.rank())
    torch.save(result, tmp_path / "batch.pt")
    torch.testing.assert_close(torch.load(tmp_path / "batch.pt", weights_only=True), cut(mixed(8)), rtol=0, atol=0)


def test_the_host_reads_a_moved_tensor_from_its_original_until_it_is_changed():
    positions = staged(gpt_batch(), CP2.rank(cp=1), "meta")["position_ids"]
    assert on_host(positions).tolist() == [[2, 3, 4, 5]]
    positions += 1
    with pytest.raises(NotImplementedError, match="meta"):
        on_host(positions)


def test_one_copy_carries_only_this_stages_bytes():
    copies = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default:
                copies.append((args[0].nbytes, kwargs["non_blocking"]))
            return func(*args, **kwargs or {})

    raw = gpt_batch(8192)
    with Watch():
        staged(raw, Topology(pp=2, cp=4).rank(), "meta")
    assert copies == [(2 * 2048 * 8, True)]


def test_a_buffer_lives_as_long_as_its_batch_and_its_keys_are_independent():
    first = staged(gpt_batch(), CP2.rank())
    weight = torch.ones(1, 4, requires_grad=True)
    loss = (weight * first["loss_mask"]).sum()
    first["labels"].zero_()
    for _ in range(20):
        staged(gpt_batch() | {"tokens": ids(start=50)}, CP2.rank())
    loss.backward()
    assert first["tokens"].tolist() == [[0, 1, 6, 7]]


def test_only_long_unbroken_runs_go_directly():
    large = ids(131072, 2)
    chunks = ChunkCut(tuple(large.shape), 1, "zigzag", 2, 0)
    assert move.goes_directly(large, chunks)
    assert not move.goes_directly(large, ChunkCut(tuple(large.shape), 1, "zigzag", 8, 0))
    assert not move.goes_directly(large.t(), None)
    assert torch.equal(move.send_directly(large, chunks, torch.device("cpu")), cut({"tokens": large})["tokens"])
