"""The CUDA path. These tests skip without a GPU; `make test-gpu` runs them."""

from contextlib import contextmanager

import pytest
import torch
from batches import CP2, cut, gpt_batch, ids
from models import Module, fit, loader
from processes import alone, on_ranks

from nemo_datastep import Topology, default_data_step, packed_seq_params
from nemo_datastep.megatron import token_loss
from nemo_datastep.running.microbatches import prepare

pytestmark = pytest.mark.cuda

PACKED = {"cu_seqlens": torch.tensor([[0, 5, 12, -1]]), "max_seqlen": torch.tensor([[7]])}
BATCHES = {
    "dense": lambda: gpt_batch(8, 2),
    "padded": lambda: gpt_batch(7, 2),
    "packed": lambda: gpt_batch(12) | PACKED,
    "hugging face": lambda: {"input_ids": ids(7), "labels": ids(7)},
    "large": lambda: gpt_batch(262144) | {"half": ids(262144).bfloat16()},
}


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def slow_kernel():
    torch.cuda._sleep(200_000_000)


def on_gpu(raw):
    return default_data_step(iter([raw]), rank=CP2.rank(cp=1))


def assert_as_on_cpu(batch, raw):
    torch.testing.assert_close(batch, cut(raw, 1), rtol=0, atol=0, check_device=False)
    assert {key for key, tensor in batch.items() if not tensor.is_cuda} == raw.keys() & {"max_seqlen"}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("kind", BATCHES)
def test_the_step_and_the_loss_never_wait_for_the_gpu(kind, pinned):
    raw = {key: tensor.pin_memory() if pinned else tensor for key, tensor in BATCHES[kind]().items()}
    with no_waiting():
        batch = on_gpu(raw)
        packed_seq_params(batch)
        if "loss_mask" in batch:
            token_loss(batch["tokens"].float(), batch)
    assert_as_on_cpu(batch, raw)


@pytest.mark.parametrize("kind", ["dense", "padded", "packed"])
def test_tensors_on_the_gpu_are_cut_there(kind):
    raw = BATCHES[kind]()
    assert_as_on_cpu(on_gpu({key: tensor.cuda() for key, tensor in raw.items()}), raw)


@pytest.mark.parametrize("length", [8, 262144])
def test_no_buffer_is_reused_while_its_copy_waits_behind_a_slow_kernel(length):
    slow_kernel()
    batches = [on_gpu({"tokens": ids(length, start=number).pin_memory()}) for number in range(20)]
    for number, batch in enumerate(batches):
        assert_as_on_cpu(batch, {"tokens": ids(length, start=number)})


@pytest.mark.parametrize("key", ["tokens", "loss_mask"])
@pytest.mark.parametrize("cp", [1, 2])
def test_a_pinned_tensor_may_be_refilled_at_once_and_the_step_waits_for_no_kernel(key, cp):
    rank, buffer = Topology(cp=cp).rank(), torch.zeros(1, 2**22, dtype=torch.long).pin_memory()

    def ten_steps():
        return [default_data_step(iter([{key: buffer.fill_(number % 2)}]), rank=rank)[key] for number in range(10)]

    torch.cuda.synchronize()
    ten_steps()  # The allocators grow, which waits for the device.
    torch.cuda.synchronize()
    torch.cuda._sleep(10_000_000_000)
    moved = ten_steps()
    assert not torch.cuda.current_stream().query()
    assert [tensor.unique().tolist() for tensor in moved] == [[0], [1]] * 5


def test_the_compute_stream_waits_for_a_slow_side_stream():
    raw, side = gpt_batch(8192), torch.cuda.Stream()
    with torch.cuda.stream(side):
        slow_kernel()
    with no_waiting():
        prepared = prepare(default_data_step, [[raw]], [CP2.rank(cp=1)], stream=side)
        prepared.wait()
        seen = {key: tensor.clone() for key, tensor in prepared.by_chunk[0][0].batch.items()}
    assert_as_on_cpu(seen, raw)


def losses(accelerator, layout, devices):
    module = Module(use_cpu_initialization=True)
    data = loader(16, length=7, shuffle=True)
    return fit(
        data, layout | {"microbatches": 2}, module, val=loader(3), accelerator=accelerator, devices=devices
    ).losses


@pytest.mark.parametrize(("devices", "layout"), [(1, {}), (2, {"pp": 2}), (2, {"cp": 2}), (2, {"tp": 2})], ids=str)
def test_gpus_train_like_the_cpu(devices, layout):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    on_gpus = on_ranks(devices, losses, "cuda", layout, devices)[0]
    assert on_gpus == pytest.approx(alone(losses, "cpu", {}, 1), abs=1e-3)
