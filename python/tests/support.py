"""What the tests share."""

import ctypes
import dataclasses
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

HERE = Path(__file__).parent
PATIENCE = 120

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
START_METHODS = multiprocessing.get_all_start_methods()
# From Python 3.14 on the default is forkserver, where each worker would import torch again. The
# tests that are about start methods name theirs.
if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
    multiprocessing.set_start_method("fork")


def generated(rounds):
    """Runs a test with that many seeded values of `rng`, times `PINLANE_TEST_DEPTH`."""
    seeds = range(rounds * int(os.environ.get("PINLANE_TEST_DEPTH", "1")))
    return pytest.mark.parametrize("rng", seeds, indirect=True)


def assert_same(got, want, path="batch"):
    """The same types, structure and bits."""
    assert type(got) is type(want), f"{path}: {type(got)} is not {type(want)}"
    if isinstance(want, torch.Tensor):
        _assert_same_tensor(got, want, path)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        same = (
            got.tolist() == want.tolist()
            if want.dtype.hasobject
            else got.tobytes() == want.tobytes()
        )
        assert same, path
    elif isinstance(want, Mapping):
        assert list(got) == list(want), path
        for key in want:
            assert_same(got[key], want[key], f"{path}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{path}: {len(got)} items, not {len(want)}"
        for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            assert_same(ours, theirs, f"{path}[{index}]")
    elif not dataclasses.is_dataclass(want):
        assert got == want, path
    if hasattr(want, "__dict__") and not getattr(want, "is_nested", False):
        assert_same(vars(got), vars(want), f"vars({path})")


def _assert_same_tensor(got, want, path):
    assert (got.dtype, got.layout) == (want.dtype, want.layout), path
    assert got.requires_grad == want.requires_grad, path
    if want.is_nested:
        assert_same(got.unbind(), want.unbind(), path)
        return
    assert got.shape == want.shape, path
    assert _bits(got) == _bits(want), f"{path}: {got} is not {want}"


def _bits(tensor):
    tensor = (
        tensor.detach().as_subclass(torch.Tensor)
        if tensor.layout is torch.strided
        else tensor.to_dense()
    )
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor)
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def mapping_of(address):
    """The name of the mapping that holds an address."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        fields = line.split(maxsplit=5)
        start, end = (int(edge, 16) for edge in fields[0].split("-"))
        if start <= address < end:
            return fields[-1]
    raise AssertionError(f"{address:#x} is not mapped")


def in_arena(array):
    address = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
    if sys.platform == "win32":
        # MEMORY_BASIC_INFORMATION, whose last field is MEM_MAPPED for a view of a section.
        region = (ctypes.c_uint32 * 12)()
        ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, ctypes.sizeof(region))
        return region[10] == 0x40000
    name = mapping_of(address)
    return ("/dev/shm/" in name or "memfd:" in name) and "torch_" not in name


def _run(function, arguments):
    torch.set_num_threads(1)
    function(*arguments)


class Children:
    """Child processes. Whatever still runs when the `with` ends is killed."""

    def __init__(self, method="fork"):
        self._context, self._started = multiprocessing.get_context(method), []

    def start(self, function, *arguments):
        child = self._context.Process(target=_run, args=(function, arguments))
        child.start()
        self._started.append(child)
        return child

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for child in self._started:
            child.kill()
            child.join()


def succeed(*children):
    for child in children:
        child.join(PATIENCE)
    assert [child.exitcode for child in children] == [0] * len(children)


def stop(child, by_itself=False):
    import psutil

    if not by_itself:
        os.kill(child.pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)


def in_fork(function):
    """Returns the result of a function from a forked child, which may change its own limits."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def body():
        try:
            writer.send((True, function()))
        except BaseException:
            writer.send((False, traceback.format_exc()))

    with Children() as children, reader:
        child = children.start(body)
        writer.close()
        succeeded, result = reader.recv()
        child.join()
    assert succeeded, result
    return result


def command_for(function, *args):
    """A command that calls a module's function in a new interpreter."""
    call = f"import {function.__module__} as module; module.{function.__name__}(*{args!r})"
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(HERE)!r}); {call}"]


def in_new_process(function, *args, wrapper=(), environment=None):
    """Returns what the function printed. It must succeed, and write nothing to standard error."""
    result = subprocess.run(
        [*wrapper, *command_for(function, *args)],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def with_small_shm(megabytes):
    """A wrapper command that has a /dev/shm of its own."""
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && exec "$@"'
    wrapper = ["unshare", "-m" if os.geteuid() == 0 else "-Urm", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("mount namespaces are not available")
    return wrapper
