"""The functions of `torch.cuda`. Every process takes its GPU for cuda:0."""

import contextlib
import ctypes
import os
import warnings
from types import SimpleNamespace

import torch
from torch._dynamo import trace_rules

GPUS = int(os.environ.get("NEMO_DATASTEP_EMULATED_GPUS", "2"))
DEVICE = torch.device("cuda", 0)
SYNC_DEBUG_MODES = ("default", "warn", "error")
PROPERTIES = SimpleNamespace(name="emulated", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132)


def nothing(*_, **__):
    pass


def always(value):
    return lambda *_, **__: value


class Event:
    def __init__(self, *_, **__):
        pass

    query = always(True)
    record = wait = synchronize = nothing


class Stream:
    """All work has ended when its call returns. Only `torch.cuda._sleep` keeps a stream busy, until the host waits."""

    device = DEVICE

    def __init__(self, *_, **__):
        self.is_busy = False

    def query(self):
        return not self.is_busy

    def synchronize(self):
        mode = SYNC_DEBUG_MODES[torch.cuda.get_sync_debug_mode()]
        if mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation: synchronize")
        if mode == "warn":
            warnings.warn("called a synchronizing CUDA operation: synchronize", stacklevel=3)
        self.is_busy = False

    record_event = always(Event())
    wait_event = wait_stream = __enter__ = __exit__ = nothing


class DeviceContext(contextlib.nullcontext):
    """A class, since torch asks whether an object is a `torch.cuda.device`."""


def install(library):
    # There is no Triton for this device. This also lets torch.compile list torch's functions before they are replaced.
    torch.compiler.set_stance("force_eager")
    trace_rules.get_torch_obj_rule_map()
    _install_the_device()
    _install_streams(library)
    _install_memory(library)
    _install_random_numbers()
    _give_every_process_the_first_gpu()


def _install_the_device():
    vars(torch.cuda).update(
        _initialized=True,
        _is_in_bad_fork=always(False),
        _lazy_call=lambda function, **_: function(),
        _lazy_init=nothing,
        init=nothing,
        is_available=always(True),
        is_initialized=always(True),
        is_bf16_supported=always(True),
        device_count=always(GPUS),
        device=DeviceContext,
        current_device=always(0),
        set_device=nothing,
        _exchange_device=always(0),
        _maybe_exchange_device=always(0),
        get_device_properties=always(PROPERTIES),
        get_device_name=always(PROPERTIES.name),
        get_device_capability=always((PROPERTIES.major, PROPERTIES.minor)),
    )
    torch._C._cuda_getDevice = always(0)


def _install_streams(library):
    main = Stream()

    def sleep(_cycles):
        main.is_busy = True

    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        current_stream=always(main),
        default_stream=always(main),
        stream=always(contextlib.nullcontext()),
        is_current_stream_capturing=always(False),
        synchronize=lambda *_, **__: main.synchronize(),
        _sleep=sleep,
        get_sync_debug_mode=library.get_sync_debug_mode,
        set_sync_debug_mode=lambda mode: library.set_sync_debug_mode(SYNC_DEBUG_MODES.index(mode)),
    )
    torch.Tensor.record_stream = nothing


def _install_memory(library):
    library.memory_allocated.restype = library.max_memory_allocated.restype = ctypes.c_int64
    vars(torch.cuda).update(
        memory_allocated=lambda *_: library.memory_allocated(),
        max_memory_allocated=lambda *_: library.max_memory_allocated(),
        reset_peak_memory_stats=lambda *_: library.reset_peak_memory_stats(),
        empty_cache=nothing,
    )
    torch.cuda.memory.empty_cache = nothing
    resize_on_the_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        """FSDP2 frees and restores gathered parameters in this way."""
        if storage.device.type != "cuda":
            return resize_on_the_host(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    def clone(storage):
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.clone().untyped_storage()

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.clone = clone


def _install_random_numbers():
    """The kernels draw from the CPU's generator, so this one only keeps a state."""
    generator = torch.Generator()
    vars(torch.cuda).update(
        default_generators=(generator,) * GPUS,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda *_, **__: generator.get_state(),
        set_rng_state=lambda state, *_, **__: generator.set_state(state),
        get_rng_state_all=lambda: [generator.get_state()] * GPUS,
        set_rng_state_all=lambda states: [generator.set_state(state) for state in states],
    )


def _give_every_process_the_first_gpu():
    from lightning.pytorch.accelerators import CUDAAccelerator

    CUDAAccelerator.get_parallel_devices = staticmethod(lambda indices: [DEVICE] * len(indices))
