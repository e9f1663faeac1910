"""Running a test's body on the simulated driver, with `cuda-bindings` as the other CUDA user."""

import collections
import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver


@functools.cache
def _library_directory(profile):
    script = Path(__file__).parents[2] / "scripts" / "sim-cuda"
    return subprocess.run(
        [script, profile], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


def simulate(body, *args, reports, profile="discrete", faults=None):
    """Calls `body` in a new process on that machine. It must succeed and break no rule."""
    from support import in_new_process

    if sys.platform != "linux":
        pytest.skip("the simulated driver needs Linux")
    environment = {
        "LD_LIBRARY_PATH": _library_directory(profile),
        "CUDA_SIM_PROFILE": profile,
        "CUDA_SIM_REPORTS": str(reports),
    }
    if faults:
        environment["CUDA_SIM_FAULTS"] = faults
    in_new_process(body, *args, environment=environment)
    for report in reports.glob("*.report"):
        assert "violation" not in report.read_text()


def counters(pid=None):
    """Of a process so far; by default, of this one."""
    totals = collections.Counter()
    for report in Path(os.environ["CUDA_SIM_REPORTS"]).glob(f"{pid or os.getpid()}-*.report"):
        for fields in map(str.split, report.read_text().splitlines()):
            if len(fields) == 2:
                totals[fields[0]] += int(fields[1])
    return totals


def call(function, *args):
    status, *results = function(*args)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{function.__name__}: {status}"
    return results[0] if results else None


def side_stream(device=0):
    """Makes the device's context current too."""
    call(driver.cuInit, 0)
    call(
        driver.cuCtxSetCurrent,
        call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, device)),
    )
    return call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)


def download(address, like, stream):
    result = np.empty_like(like)
    call(driver.cuMemcpyDtoHAsync, result.ctypes.data, address, result.nbytes, stream)
    call(driver.cuStreamSynchronize, stream)
    return result


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        # Strides and the byte offset; then a managed tensor's context and deleter.
        ("rest", ctypes.c_uint64 * 4),
    )


_NAME = b"dltensor"


def open_capsule(capsule):
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _NAME).contents


class DeviceBytes:
    """A DLPack producer whose bytes are still being filled on a stream of its own."""

    def __init__(self, size, value, stream):
        self.shape, self.stream = ctypes.c_int64(size), stream
        address = call(driver.cuMemAlloc, size)
        call(driver.cuMemsetD8Async, address, value, size, stream)
        self.tensor = DLTensor(int(address), (2, 0), 1, (1, 8, 1, 0), ctypes.pointer(self.shape))

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        event = call(driver.cuEventCreate, 0)
        call(driver.cuEventRecord, event, self.stream)
        call(driver.cuStreamWaitEvent, driver.CUstream(stream), event, 0)
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        return signature(("PyCapsule_New", ctypes.pythonapi))(
            ctypes.addressof(self.tensor), _NAME, None
        )
