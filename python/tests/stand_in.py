"""A stand-in for torch's accelerator, on the simulated driver, where torch's own CUDA cannot run.

`install` replaces the few calls of torch that reach a device. Streams, events, captures and copies
are the simulator's, so copies run late and a broken rule is a violation. A device tensor is a host
tensor over a device address, which faults if it is touched. Both allocators follow torch's rules:
a freed block is reused at once by its own stream, and waits for an event on any other stream that
was recorded for it. The pinned allocator guards only its own blocks.
"""

import contextlib
import ctypes
import os
import threading
import weakref
from ctypes import byref, c_int, c_size_t, c_void_p

import torch

NOT_READY, RELAXED = 600, 2
HOST = torch.device("cpu")
_stock = {name: getattr(torch._C.TensorBase, name) for name in ("to", "clone")}
_stock_empty_like = torch.empty_like
_current = threading.local()
_driver = _context = device = None
captures = set()


def call(name, *args, allowed=()):
    _driver.cuCtxSetCurrent(_context)
    status = getattr(_driver, name)(*args)
    if status and status not in allowed:
        raise RuntimeError(f"CUDA error {status} from {name}")
    return status


def make(name, *args):
    handle = c_void_p()
    call(name, byref(handle), *args)
    return handle


class Stream:
    def __init__(self, device=None, priority=0, *, handle=None):
        self.handle = handle or make("cuStreamCreate", 1)
        self.cuda_stream, self.device = self.handle.value, globals()["device"]

    def synchronize(self):
        call("cuStreamSynchronize", self.handle)


class Event:
    def __init__(self, blocking=False):
        self.handle = make("cuEventCreate", 2)

    def record(self, stream):
        call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return call("cuEventQuery", self.handle, allowed=[NOT_READY]) == 0

    def synchronize(self):
        call("cuEventSynchronize", self.handle)


def current_stream(device=None):
    return getattr(_current, "stream", None) or Stream(handle=c_void_p(1))


def set_stream(stream):
    _current.stream = stream


@contextlib.contextmanager
def stream(chosen):
    previous = current_stream()
    set_stream(chosen)
    try:
        yield
    finally:
        set_stream(previous)


def is_current_stream_capturing():
    status = c_int()
    call("cuStreamIsCapturing", current_stream().handle, byref(status))
    return bool(status.value)


@contextlib.contextmanager
def relaxed():
    mode = c_int(RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    yield
    call("cuThreadExchangeStreamCaptureMode", byref(mode))


class Graph:
    def capture_begin(self, capture_error_mode="global"):
        captures.add(self)
        mode = ["global", "thread_local"].index(capture_error_mode)
        call("cuStreamBeginCapture_v2", current_stream().handle, mode)

    def capture_end_pre(self):
        try:
            call("cuStreamEndCapture", current_stream().handle, byref(c_void_p()))
        finally:
            captures.discard(self)

    # In older torch it is one step, which calls no other method.
    capture_end = capture_end_pre


class Block:
    def __init__(self, address, size, stream):
        self.address, self.size, self.stream = address, size, stream
        self.used_on, self.events = {}, []


class Allocator:
    def __init__(self, is_device):
        self.is_device, self.free, self.refusals = is_device, [], 0
        self.lock, self.pid = threading.RLock(), os.getpid()

    def empty_like(self, tensor):
        assert tensor.is_contiguous()
        block = self.take(max(tensor.nbytes, 1))
        memory = (ctypes.c_uint8 * block.size).from_address(block.address)
        weakref.finalize(memory, self.give_back, block).atexit = False
        result = over(memory, tensor.dtype, tensor.shape, self.is_device)
        result.untyped_storage().block = block
        return result

    def take(self, size):
        stream = current_stream().cuda_stream if self.is_device else None
        with self.lock:
            if self.refusals:
                self.refusals -= 1
                raise torch.cuda.OutOfMemoryError("the stand-in was told to refuse")
            for block in self.free[:]:
                if (block.size, block.stream) == (size, stream) and self.is_idle(block):
                    self.free.remove(block)
                    return block
        if self.is_device:
            with relaxed() if is_current_stream_capturing() else contextlib.nullcontext():
                return Block(make("cuMemAlloc_v2", c_size_t(size)).value, size, stream)
        return Block(make("cuMemHostAlloc", c_size_t(size), 1).value, size, stream)

    def give_back(self, block):
        if not captures and os.getpid() == self.pid:
            self.record_events(block)
        self.free.append(block)

    def record_events(self, block):
        while block.used_on:
            block.events.append(Event())
            block.events[-1].record(block.used_on.popitem()[1])

    def is_idle(self, block):
        if captures and self.is_device:
            return not (block.used_on or block.events)
        self.record_events(block)
        block.events = [event for event in block.events if not event.query()]
        return not block.events


device_allocator, pinned_allocator = Allocator(True), Allocator(False)


def over(memory, dtype, shape, is_device):
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    storage.is_on_stand_in = is_device
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape)


def over_block(block):
    """What pinlane makes of one of its own byte tensors on a device."""
    memory = (ctypes.c_uint8 * block.nbytes).from_address(block.address)
    tensor = over(memory, torch.uint8, block.shape, is_device=True)
    tensor.untyped_storage()._pinlane_block = block
    return tensor


def storage_says(tensor, name):
    return tensor.layout is torch.strided and getattr(tensor.untyped_storage(), name, None)


def is_on_device(tensor):
    return bool(storage_says(tensor, "is_on_stand_in"))


def record_stream(tensor, used):
    block = storage_says(tensor, "block")
    assert block, "as under cudaMallocAsync, record_stream refuses memory of another allocator"
    if used.cuda_stream != block.stream:
        block.used_on[used.cuda_stream] = used


def is_pinned(tensor):
    kind = c_int()
    call("cuPointerGetAttribute", byref(kind), 2, c_void_p(tensor.data_ptr()), allowed=[1])
    return kind.value == 1


def pin_memory(tensor, device=None):
    assert not is_on_device(tensor)
    return tensor if is_pinned(tensor) else empty_like(tensor, pin_memory=True).copy_(tensor)


def empty_like(tensor, pin_memory=False, **options):
    if pin_memory:
        return pinned_allocator.empty_like(tensor.contiguous())
    return _stock_empty_like(tensor, **options)


def to(tensor, target=None, *args, non_blocking=False, copy=False, **options):
    target = options.pop("device", target)
    is_device_named = isinstance(target, str | torch.device)
    goes_to_device = is_device_named and torch.device(target).type == device.type
    if not (goes_to_device or is_on_device(tensor)):
        return _stock["to"](tensor, target, *args, copy=copy, **options)
    if goes_to_device and is_on_device(tensor) and not copy:
        return tensor
    tensor, used = tensor.contiguous(), current_stream()
    result = device_allocator.empty_like(tensor) if goes_to_device else empty_like(tensor)
    if tensor.nbytes:
        addresses = c_void_p(result.data_ptr()), c_void_p(tensor.data_ptr())
        call("cuMemcpyAsync", *addresses, c_size_t(tensor.nbytes), used.handle)
    if not non_blocking:
        used.synchronize()
    elif not is_on_device(tensor) and storage_says(tensor, "block"):
        record_stream(tensor, used)
    return result


def clone(tensor, **options):
    if is_on_device(tensor):
        return to(tensor, device, non_blocking=True, copy=True)
    return _stock["clone"](tensor, **options)


def install(build="cuda", index=0):
    """`build` is cuda, rocm, xpu or mps. Call it before pinlane.torch is imported."""
    global _driver, _context, device
    _driver, _context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert _driver.cuInit(0) == _driver.cuDevicePrimaryCtxRetain(byref(_context), index) == 0
    device = torch.device("cuda" if build == "rocm" else build, index)
    torch.version.hip = "6.4" if build == "rocm" else None
    calls = {"is_available": lambda: True, "device_count": lambda: index + 1}
    if build != "mps":
        calls |= {
            "init": lambda: None,
            "is_initialized": lambda: True,
            "current_device": lambda: index,
            "set_device": lambda device: None,
            "device": lambda device: contextlib.nullcontext(),
            "synchronize": lambda: call("cuCtxSynchronize"),
            "CUDAGraph": Graph,
        }
        own = Stream, Event, stream, set_stream, current_stream, is_current_stream_capturing
        calls |= {it.__name__: it for it in own}
    vars(getattr(torch, device.type)).update(calls)
    if hasattr(torch, "accelerator"):
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda: torch.device(device.type)
    torch.empty_like = empty_like
    for method in (to, clone, pin_memory, is_pinned, record_stream):
        setattr(torch.Tensor, method.__name__, method)
    torch.Tensor.cpu = lambda tensor: to(tensor, HOST)
    torch.Tensor.device = property(lambda it: device if is_on_device(it) else HOST)
    torch.Tensor.is_cpu = property(lambda it: not is_on_device(it))
    torch.Tensor.is_cuda = property(lambda it: is_on_device(it) and device.type == "cuda")
