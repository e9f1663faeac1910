"""Sender, Receiver, Tensor and Arena."""

import array
import collections
import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import select
import signal
import threading
import zlib
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_same, eventually, in_arena, in_fork, on_linux

import pinlane
from pinlane._channel import device_name


@pytest.fixture
def ends(name):
    with pinlane.Receiver(name, arrays="pinlane") as receiver, pinlane.Sender(name) as sender:
        yield sender, receiver


@pytest.fixture
def carry(ends):
    def carry(obj):
        ends[0].send(obj)
        return ends[1].recv(PATIENCE)

    return carry


def test_plain_values_arrive_as_they_were(carry):
    value = {
        "a": [None, True, -(2**63), 0.5, "é", b"\0"],
        "b": ((), {}),
        "c": pinlane.Tagged("t", 1),
    }
    assert_same(carry(value), value)


GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    **{f"dtype {code}": GRID.astype(code) for code in "?bBhHiIlLefdFD"},
    "strided": GRID[::-1, 1:, ::2],
    "Fortran": GRID.T,
    "broadcast": np.broadcast_to(GRID[0, 0], (3, 4)),
    "no axes": np.array(2.5),
    "scalar": np.float32(2.5),
    "empty": np.ones((2, 0)),
    "array module": array.array("h", [1, 2]),
    "bytearray": bytearray(b"ab"),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_an_array_can_be_read_through_either_protocol(carry, kind):
    tensor, want = carry([ARRAYS[kind]])[0], np.asarray(ARRAYS[kind])
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == (want.shape, want.dtype.name, want.nbytes)
    for got in (np.asarray(tensor), np.from_dlpack(tensor), torch.from_dlpack(tensor).numpy()):
        assert_same(got, want)
        assert not want.size or (got.ctypes.data == tensor.address and got.flags.writeable)


def test_big_endian_arrays_arrive_in_the_machines_order(carry):
    assert_same(np.asarray(carry(GRID.astype(">i4"))), GRID.astype("i4"))


def test_torch_tensors_arrive_with_their_logical_values(carry):
    grid = torch.arange(6.0).view(2, 3)
    sent = [grid.bfloat16().T, grid._neg_view(), (grid * 1j).conj(), torch.nn.Parameter(grid)]
    got = carry(sent)
    assert_same([torch.from_dlpack(it) for it in got], [it.detach() for it in sent])
    assert_same(torch.from_dlpack(carry(got[0])), sent[0])
    with pytest.raises(TypeError, match="bfloat16"):
        np.asarray(got[0])


def capsule_name(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    return get(capsule)


def test_both_kinds_of_capsule_keep_the_block_until_they_go(ends, carry):
    tensor = carry(np.ones(1 << 18, "u1"))
    capsules = [tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0))]
    assert list(map(capsule_name, capsules)) == [b"dltensor", b"dltensor_versioned"]
    del tensor
    while capsules:
        assert ends[1].stats()["held_bytes"] >= 1 << 18
        capsules.pop()
    assert ends[1].stats()["held_bytes"] == 0


def test_dlpack_copies_when_asked_and_refuses_the_impossible(carry):
    tensor = carry(GRID)
    copy = np.from_dlpack(tensor, copy=True)
    assert_same(copy, GRID)
    assert copy.ctypes.data != tensor.address
    with pytest.raises(BufferError):
        tensor.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream=5"):
        tensor.__dlpack__(stream=5)


def test_a_ragged_tensor_is_checked_and_arrives(carry):
    values, offsets = np.arange(5.0), np.array([0, 2, 2, 4, 5])
    got = carry(pinlane.Ragged("nested", 2, 2, values, offsets))
    assert (got.kind, got.rows, got.cols) == ("nested", 2, 2)
    assert_same([np.asarray(got.values), np.asarray(got.offsets)], [values, offsets])
    got = carry(pinlane.Ragged("embedding", 1, 4, values[None], offsets))
    assert (got.kind, got.values.shape) == ("embedding", (1, 5))
    with pytest.raises(ValueError, match="offset"):
        carry(pinlane.Ragged("nested", 2, 2, values, np.array([0, 3, 2, 4, 5])))


@dataclasses.dataclass
class Record:
    array: np.ndarray
    tensor: torch.Tensor


NEEDS_PICKLE = [Record(GRID, torch.ones(2)), {1}, "\ud800", np.array([None]), 1j]


@pytest.mark.parametrize("obj", NEEDS_PICKLE, ids=lambda obj: type(obj).__name__)
def test_a_receiver_unpickles_only_if_allowed(obj, carry, name):
    with pytest.raises(ValueError, match="allow_pickle=True"):
        carry({"inner": obj})
    assert carry(1) == 1
    with pinlane.Receiver(name + "2", allow_pickle=True) as receiver:
        pinlane.Sender(name + "2").send({"inner": obj})
        assert_same(receiver.recv(PATIENCE), {"inner": obj})


@on_linux
def test_the_arrays_of_a_pickled_object_lie_in_the_arena(name):
    with pinlane.Receiver(name, allow_pickle=True) as receiver, pinlane.Sender(name) as sender:
        sender.send(NEEDS_PICKLE[0])
        record = receiver.recv(PATIENCE)
    assert in_arena(record.array) and in_arena(record.tensor)


def test_received_tensors_can_be_sent_on_inside_a_pickled_object(name, carry):
    tensors = carry([GRID, torch.ones(2, dtype=torch.bfloat16)])
    with pinlane.Receiver(name + "2", allow_pickle=True) as receiver:
        pinlane.Sender(name + "2").send(collections.deque(tensors))
        got = receiver.recv(PATIENCE)
    assert_same(np.asarray(got[0]), GRID)
    assert_same(torch.from_dlpack(got[1]), torch.from_dlpack(tensors[1]))


def test_what_cannot_be_sent_leaves_the_lane_usable(carry):
    loop = []
    loop.append(loop)
    for obj, error in [(loop, ValueError), (threading.Lock(), TypeError)]:
        with pytest.raises(error):
            carry([GRID, obj])
    assert carry("next") == "next"


def test_timeouts_lose_nothing(name):
    with pytest.raises(TimeoutError):
        pinlane.Sender(name, timeout=0.01)
    with pinlane.Receiver(name, in_flight=1) as receiver, pinlane.Sender(name) as sender:
        with pytest.raises(TimeoutError):
            receiver.recv(timeout=0)
        sender.send(1)
        with pytest.raises(TimeoutError):
            sender.send(2, timeout=0.01)
        assert receiver.recv(PATIENCE) == 1
        sender.send(3)
        assert receiver.recv(float("inf")) == 3
        with pytest.raises(ValueError, match="-1"):
            receiver.recv(-1)


def test_a_consumer_that_leaves_no_room_stalls_a_sender_for_the_time_given(name):
    options = {"memory_limit": 2 << 20, "stall_timeout": 0.25, "idle_timeout": float("inf")}
    with pinlane.Receiver(name, **options) as receiver, pinlane.Sender(name) as sender:
        sender.send(np.ones(2 << 20, "u1"))
        held = receiver.recv(PATIENCE)
        with pytest.raises(MemoryError, match="250ms"):
            sender.send(held)


def test_an_idle_arena_is_given_back_after_the_time_given(name):
    with pinlane.Receiver(name, idle_timeout=0) as receiver, pinlane.Sender(name) as sender:
        sender.send(np.ones(32 << 20, "u1"))
        receiver.recv(PATIENCE)
        # Well below the default of a minute.
        eventually(lambda: receiver.stats()["arena_bytes"] < 32 << 20, seconds=40)


@pytest.mark.parametrize(
    ("option", "value"),
    [("idle_timeout", -1), ("stall_timeout", float("nan")), ("device_memory_limit", 0)],
)
def test_a_bad_option_is_refused_by_name(name, option, value):
    with pytest.raises(ValueError, match=option):
        pinlane.Receiver(name, **{option: value})


def test_a_device_may_be_given_as_torch_takes_it(name, monkeypatch):
    torch = pytest.importorskip("torch")
    pinlane.Receiver(name, device=torch.device("cpu")).close()
    with pytest.raises(TypeError, match=r"pin_device must be .* not 1\.5"):
        pinlane.Receiver(name, pin_device=1.5)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    given = [1, torch.device("cuda", 2), torch.device("cuda"), "cuda"]
    assert [device_name("device", it) for it in given] == ["cuda:1", "cuda:2", "cuda:3", "cuda"]


def send_and_leave(name, dies):
    with pinlane.Sender(name) as sender:
        sender.send({"image": GRID})
        if dies:
            os._exit(1)


@on_linux
def test_a_death_is_reported_once_and_the_stream_ends_with_its_lanes(name):
    def run(dies):
        child = multiprocessing.get_context("fork").Process(
            target=send_and_leave, args=(name, dies)
        )
        child.start()
        child.join()

    with pinlane.Receiver(name, expected_lanes=2) as receiver:
        run(dies=True)
        batches = [receiver.recv(PATIENCE)]
        with pytest.raises(pinlane.PeerDiedError):
            receiver.recv(PATIENCE)
        run(dies=False)
        batches += receiver
    assert_same([np.asarray(batch["image"]) for batch in batches], [GRID, GRID])


def test_another_thread_runs_during_a_wait_and_may_close(ends):
    sender, receiver = ends
    threading.Timer(0.05, sender.send, [7]).start()
    assert receiver.recv() == 7
    closer = threading.Timer(0.05, receiver.close)
    closer.start()
    with pytest.raises(pinlane.ClosedError):
        receiver.recv()
    closer.join()
    with pytest.raises(pinlane.ClosedError):
        sender.send(1)


@on_linux
@pytest.mark.parametrize("wait", ["recv", "send", "connect"])
def test_ctrl_c_ends_every_wait(ends, name, wait):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        if wait == "recv":
            ends[1].recv()
        if wait == "connect":
            pinlane.Sender(name + "-unbound", timeout=None)
        while True:
            ends[0].send(0)


@on_linux
def test_a_receiver_can_be_selected(ends):
    sender, receiver = ends
    threading.Timer(0.05, sender.send, [1]).start()
    for _ in range(100):
        assert select.select([receiver], [], [], PATIENCE)[0]
        with contextlib.suppress(TimeoutError):
            assert receiver.recv(0) == 1
            return
    pytest.fail("it stays readable with nothing to receive")


@on_linux
def test_a_handle_does_not_act_in_a_forked_child(ends, carry):
    def misuse():
        with pytest.raises(pinlane.Error, match="fork"):
            ends[0].send(1)
        ends[0].close(), ends[1].close()
        return np.asarray(tensor).sum()

    tensor = carry(GRID)
    assert in_fork(misuse) == GRID.sum()
    assert carry(2) == 2


def test_a_tensor_is_plain_bytes_to_whoever_asks_for_them(carry):
    assert zlib.crc32(carry(GRID)) == zlib.crc32(GRID)


def test_an_arena_and_shared_memory_open_each_other(name):
    theirs = shared_memory.SharedMemory(create=True, size=4096)
    try:
        with pinlane.Arena.open(theirs.name) as arena:
            arena.buf[:2] = b"hi"
        assert theirs.buf[:2] == b"hi"
    finally:
        theirs.close(), theirs.unlink()

    with pinlane.Arena.create(name, 4096) as arena:
        theirs = shared_memory.SharedMemory(arena.os_name)
        if os.name == "posix":
            # Before Python 3.13, opening a segment makes the resource tracker its owner.
            multiprocessing.resource_tracker.unregister(theirs._name, "shared_memory")
        theirs.buf[:2] = b"ho"
        assert (arena.buf[:2], len(arena)) == (b"ho", theirs.size)
        theirs.close()


def test_an_arenas_name_goes_with_its_creator_and_a_view_stays_valid(name):
    arena = pinlane.Arena.create(name, 100)
    with pytest.raises(FileExistsError):
        pinlane.Arena.create(name, 100)
    pinlane.Arena.open(name).close()
    view = np.asarray(pinlane.Arena.open(name).buf)
    arena.buf[99] = 7
    arena.close()
    assert view[99] == 7
    with pytest.raises(ValueError, match="closed"):
        arena.buf  # noqa: B018
    del view
    with pytest.raises(FileNotFoundError):
        pinlane.Arena.open(name)
