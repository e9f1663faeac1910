"""Reserving an array to fill in place, and awaiting a channel in asyncio."""

import asyncio
import threading

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_same, on_linux
from test_collation import place_in_file

import pinlane


@pytest.fixture
def ends(name):
    with pinlane.Receiver(name, in_flight=1) as receiver, pinlane.Sender(name) as sender:
        yield sender, receiver


def address(array):
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data


@on_linux
@pytest.mark.parametrize("want", [np.full((3, 4), 7, "u2"), torch.full((3, 4), 7).bfloat16()])
def test_a_reserved_array_is_sent_where_it_lies(ends, want):
    sender, receiver = ends
    frame = sender.reserve(want.shape, want.dtype)
    frame.array[...] = 7
    place = place_in_file(address(frame.array))
    sender.send({"copy": frame, "frame": frame, "empty": sender.reserve(0, want.dtype)})
    got = receiver.recv(PATIENCE)
    assert_same(got, {"copy": want, "frame": want, "empty": want[0, :0]})
    assert place_in_file(address(got["frame"])) == place
    with pytest.raises(ValueError, match="has been sent"):
        sender.send(frame)


@pytest.mark.parametrize("dtype", ["float32", torch.float32])
def test_a_view_that_outlives_the_send_cannot_change_the_batch(ends, dtype):
    sender, receiver = ends
    frame = sender.reserve(4, dtype)
    view = frame.array[1:]
    frame.array[...] = 1
    sender.send(frame)
    view[...] = 2
    assert receiver.recv(PATIENCE).tolist() == [1] * 4


def test_a_reservation_survives_a_send_that_fails(ends):
    sender, receiver = ends
    sender.send("first")
    frame = sender.reserve(2, int)
    frame.array[:] = 5
    with pytest.raises(TimeoutError):
        sender.send([frame], timeout=0.01)
    assert receiver.recv(PATIENCE) == "first"
    sender.send(frame)
    assert receiver.recv(PATIENCE).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"), [(-1, "u1", "negative"), (1, "U2", "U2"), (1, ">i4", ">i4")]
)
def test_a_bad_reservation_is_refused_with_its_cause(ends, shape, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        ends[0].reserve(shape, dtype)


def run(coroutine):
    async def patiently():
        return await asyncio.wait_for(coroutine, PATIENCE)

    return asyncio.run(patiently())


def test_tasks_of_one_loop_send_and_receive_through_a_narrow_channel(name):
    options = {"in_flight": 1, "expected_lanes": 1, "memory_limit": 64 << 20}

    async def produce(sender, task):
        for step in range(20):
            frame = await sender.reserve_async(1 << 20, "u1")
            frame.array[:] = step
            await sender.send_async((task, frame, np.full(50_000 * step + 1, step)))

    async def produce_all():
        with pinlane.Sender(name) as sender:
            await asyncio.gather(*(produce(sender, task) for task in range(3)))

    async def consume(receiver):
        return [(task, int(a.min()), int(b.max())) async for task, a, b in receiver]

    async def main():
        with pinlane.Receiver(name, **options) as receiver:
            return (await asyncio.gather(produce_all(), consume(receiver)))[1]

    got = run(main())
    for task in range(3):
        assert [it[1:] for it in got if it[0] == task] == [(step, step) for step in range(20)]


def test_a_cancelled_or_timed_out_wait_loses_nothing(ends):
    sender, receiver = ends

    async def give_up(wait):
        task = asyncio.ensure_future(wait(None))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):
            await wait(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(TimeoutError):
            await wait(0.01)

    async def main():
        await give_up(receiver.recv_async)
        await sender.send_async("first")
        await give_up(lambda timeout: sender.send_async(np.ones(2), timeout))
        frame = sender.reserve(1, int)
        frame.array[0] = 3
        with pytest.raises(TimeoutError):
            await sender.send_async(frame, 0)
        assert await receiver.recv_async() == "first"
        await sender.send_async(frame)
        assert (await receiver.recv_async()).tolist() == [3]

    run(main())


@pytest.mark.parametrize("from_thread", [False, True])
def test_closing_the_receiver_ends_the_waits_on_both_sides(name, from_thread):
    async def main(receiver, wait):
        task = asyncio.ensure_future(wait)
        await asyncio.sleep(0)
        threading.Thread(target=receiver.close).start() if from_thread else receiver.close()
        with pytest.raises(pinlane.ClosedError):
            await task

    with pinlane.Receiver(name) as receiver:
        run(main(receiver, receiver.recv_async()))
    name += "2"
    with pinlane.Receiver(name, in_flight=1) as receiver, pinlane.Sender(name) as sender:
        sender.send(1)
        run(main(receiver, sender.send_async(2)))
