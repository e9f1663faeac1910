"""Drives the loaded driver through NVIDIA's cuda-bindings, which uses cuGetProcAddress."""

import ctypes
import mmap

from cuda.bindings import driver

SIZE = 2 << 20


def ok(answer):
    code, *values = answer
    assert code == driver.CUresult.CUDA_SUCCESS, code
    return values[0] if values else None


ok(driver.cuInit(0))
context = ok(driver.cuDevicePrimaryCtxRetain(0))
ok(driver.cuCtxPushCurrent(context))
assert int(ok(driver.cuCtxGetDevice())) == 0

pages = mmap.mmap(-1, SIZE)
pages[:5] = b"hello"
host = ctypes.addressof(ctypes.c_char.from_buffer(pages))
ok(driver.cuMemHostRegister(host, SIZE, 1))
device = ok(driver.cuMemAlloc(SIZE))
stream = ok(driver.cuStreamCreate(1))
event = ok(driver.cuEventCreate(2))
assert int(ok(driver.cuStreamGetCtx(stream))) == int(context)

ok(driver.cuMemcpyHtoDAsync(device, host, SIZE, stream))
ok(driver.cuMemsetD8Async(device, ord("j"), 1, stream))
ok(driver.cuCtxRecordEvent(context, event))
assert driver.cuEventQuery(event)[0] == driver.CUresult.CUDA_ERROR_NOT_READY
ok(driver.cuEventSynchronize(event))
result = bytearray(5)
ok(driver.cuMemcpyDtoH(result, device, 5))
assert result == b"jello"

# The handle goes by value. Only an intact one is recognised as this process's own.
handle = ok(driver.cuIpcGetMemHandle(device))
code, _ = driver.cuIpcOpenMemHandle(handle, 1)
assert code == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT

ok(driver.cuCtxSynchronize())
ok(driver.cuEventDestroy(event))
ok(driver.cuStreamDestroy(stream))
ok(driver.cuMemFree(device))
ok(driver.cuMemHostUnregister(host))
ok(driver.cuDevicePrimaryCtxRelease(0))
