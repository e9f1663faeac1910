"""Publishers, subscribers, forwarding and replies."""

import asyncio
import dataclasses
import os
import signal
from collections import OrderedDict

import numpy as np
import pytest
import torch
from support import (
    PATIENCE,
    Children,
    assert_same,
    eventually,
    in_arena,
    in_fork,
    on_linux,
    stop,
    succeed,
)

import pinlane

pytestmark = on_linux


@dataclasses.dataclass
class Sample:
    tensor: torch.Tensor
    array: np.ndarray


def frame(number, size=100_000):
    return np.arange(size, dtype=np.int32) + number


def inode_of(array):
    """The file and the offset in it that an array's memory comes from."""
    address = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
    with open("/proc/self/maps") as maps:
        for span, _, offset, _, inode, *_ in map(str.split, maps):
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                return int(inode), int(offset, 16) + address - start
    raise AssertionError("it is not mapped")


def test_subscribers_read_the_same_pages_until_the_publisher_closes(name):
    with pinlane.Publisher(name) as publisher:
        publisher.send("before anyone listens")
        first, second = pinlane.Subscriber(name), pinlane.Subscriber(name)
        assert publisher.subscribers == 2
        for number in range(3):
            publisher.send({"frame": frame(number), "step": number})
    with first, second:
        ours, theirs = list(first), list(second)
    for got in (ours, theirs):
        assert_same(got, [{"frame": frame(number), "step": number} for number in range(3)])
    assert in_arena(ours[0]["frame"])
    assert inode_of(ours[0]["frame"]) == inode_of(theirs[0]["frame"])


def test_the_slowest_sets_the_pace_unless_it_wants_the_latest(name):
    with pinlane.Publisher(name, in_flight=2) as publisher:
        publisher.send(-1)
        with pinlane.Subscriber(name, latest=True) as viewer:
            assert viewer.recv(PATIENCE) == -1
            for number in range(50):
                publisher.send(number, PATIENCE)
            eventually(lambda: viewer.recv(PATIENCE) == 49)
            with pinlane.Subscriber(name) as slow:
                publisher.send(0), publisher.send(1)
                with pytest.raises(TimeoutError):
                    publisher.send(2, timeout=0.05)
                assert slow.recv() == 0
            publisher.send(2, PATIENCE)


def tensors_in(obj):
    if isinstance(obj, torch.Tensor):
        return [obj.detach()._values() if obj.is_sparse else obj.detach()]
    if isinstance(obj, dict):
        obj = [*obj, *obj.values()]
    elif dataclasses.is_dataclass(obj):
        obj = [getattr(obj, field.name) for field in dataclasses.fields(obj)]
    return [it for part in obj for it in tensors_in(part)] if isinstance(obj, list | tuple) else []


@pytest.mark.parametrize("arrays", [None, "torch", "numpy"])
def test_a_write_to_any_torch_tensor_reaches_nobody_else(name, arrays):
    ones = torch.ones(40_000)
    sent = [
        ones,
        OrderedDict(weight=torch.nn.Parameter(ones)),
        {3: ones, torch.ones(2): None},
        Sample(ones[::2], frame(0)),
        torch.eye(3).to_sparse(),
        pinlane.Ragged("nested", 1, 1, ones, torch.tensor([0, len(ones)])),
        frame(1),
    ]

    def write_and_compare():
        with (
            pinlane.Publisher(name) as publisher,
            pinlane.Subscriber(name, arrays=arrays, allow_pickle=True) as writer,
            pinlane.Subscriber(name, allow_pickle=True) as reader,
        ):
            publisher.send(sent)
            written = tensors_in(writer.recv())
            for tensor in written:
                tensor.zero_()
            got = reader.recv()
        assert_same(tensors_in(got), tensors_in(sent))
        assert_same((got[-1], got[3].array), (frame(1), frame(0)))
        return len(written)

    # A write to the shared pages would end the process.
    assert in_fork(write_and_compare) == {None: 8, "torch": 9, "numpy": 3}[arrays]


def test_other_arrays_are_read_only_views(name):
    with (
        pinlane.Publisher(name) as publisher,
        pinlane.Subscriber(name) as plain,
        pinlane.Subscriber(name, arrays="pinlane") as raw,
        pinlane.Subscriber(name, read_only=True) as promised,
    ):
        publisher.send((frame(0), torch.ones(9)))
        array, tensor = plain.recv()
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
        assert (in_arena(array), in_arena(tensor)) == (True, False)
        assert in_arena(promised.recv()[1])
        block = raw.recv()[0]
        assert memoryview(block).readonly and block.is_read_only
        torch.from_dlpack(block).zero_()
        assert_same(array, frame(0))
        view = np.from_dlpack(block, copy=False)
        assert in_arena(view) and not view.flags.writeable
    with pytest.raises(ValueError, match="read_only=True"):
        pinlane.Subscriber(name, pin_memory=True)


def test_a_reservation_is_published_in_place(name):
    with pinlane.Publisher(name) as publisher, pinlane.Subscriber(name) as subscriber:
        reservation = publisher.reserve(100_000, "int32")
        reservation.array[:] = frame(5)
        place = inode_of(reservation.array)
        publisher.send([reservation])
        (got,) = subscriber.recv()
    assert_same(got, frame(5))
    assert inode_of(got) == place


def test_forwarding_copies_only_what_was_not_received_whole(name):
    with (
        pinlane.Receiver(name) as receiver,
        pinlane.Sender(name) as sender,
        pinlane.Publisher(f"{name}-out") as publisher,
        pinlane.Subscriber(f"{name}-out", read_only=True) as subscriber,
    ):
        sender.send([frame(0), torch.arange(50_000), frame(2), np.eye(200)])
        array, tensor, other, square = receiver.recv()
        parts = [array, tensor, torch.from_numpy(other), other[1:], square.T, frame(3)]
        publisher.forward(parts)
        got = subscriber.recv()
        assert_same(got, parts)
        is_same = [inode_of(a) == inode_of(b) for a, b in zip(got, parts, strict=True)]
        assert is_same == [True, True, False, False, False, False]

        publisher.send(array)
        array[:] = 0
        assert_same(subscriber.recv(), frame(0))
        sender.send(got[1])
        assert_same(receiver.recv(), torch.arange(50_000))


@pytest.mark.parametrize("latest", [False, True])
def test_a_killed_or_stopped_subscriber_does_not_hold_the_publisher(name, latest):
    def hold():
        with pinlane.Subscriber(name, latest=latest) as subscriber:
            held = subscriber.recv()
            os.kill(os.getpid(), signal.SIGSTOP if latest else signal.SIGKILL)
            assert_same(held, frame(0))

    with Children() as children, pinlane.Publisher(name) as publisher:
        child = children.start(hold)
        publisher.wait_for_subscribers(1, PATIENCE)
        publisher.send(frame(0))
        if latest:
            stop(child, by_itself=True)
        for number in range(1, 100):
            publisher.send(frame(number), PATIENCE)
        assert publisher.stats()["peak_arena_bytes"] < 50 * frame(0).nbytes
        if latest:
            os.kill(child.pid, signal.SIGCONT)
        child.join()
        assert child.exitcode == (0 if latest else -signal.SIGKILL)
        eventually(lambda: publisher.subscribers == 0)


@pytest.mark.parametrize("reconnect", [False, True])
def test_a_killed_publisher_is_an_error_unless_the_subscriber_reconnects(name, reconnect):
    def publish(number):
        publisher = pinlane.Publisher(name)
        publisher.wait_for_subscribers(1)
        publisher.send(frame(number))
        os.kill(os.getpid(), signal.SIGKILL)

    with Children() as children:
        first = children.start(publish, 0)
        with pinlane.Subscriber(name, timeout=PATIENCE, reconnect=reconnect) as subscriber:
            held = subscriber.recv(PATIENCE)
            first.join()
            if reconnect:
                second = children.start(publish, 1)
                assert_same(subscriber.recv(PATIENCE), frame(1))
                second.join()
                children.start(publish, 2)
                assert_same(asyncio.run(subscriber.recv_async(PATIENCE)), frame(2))
            else:
                with pytest.raises(pinlane.PeerDiedError):
                    subscriber.recv(PATIENCE)
    assert_same(held, frame(0))


def test_each_reply_reaches_the_sender_that_asked(name):
    with pinlane.Receiver(name) as requests, pinlane.Replier(name, in_flight=2) as replier:
        senders = [pinlane.Sender(name) for _ in range(2)]
        replies = [sender.replies() for sender in senders]
        for number, sender in enumerate(senders):
            sender.send(torch.full((5,), number))
        for _ in senders:
            request, lane = requests.recv_from()
            replier.send(lane, request + 10)
        for number, inbox in enumerate(replies):
            reply = inbox.recv(PATIENCE)
            assert in_arena(reply)
            assert_same(reply.add_(1), torch.full((5,), number + 11))

        replier.send(lane, 0, PATIENCE), replier.send(lane, 1, PATIENCE)
        with pytest.raises(TimeoutError):
            replier.send(lane, 2, timeout=0.05)
        with pytest.raises(pinlane.ClosedError):
            replier.send(lane + 100, None)


def test_asyncio_publishes_forwards_and_replies(name):
    count = 20

    async def relay(requests, replier, publisher):
        await publisher.wait_for_subscribers_async(1)
        for _ in range(count):
            request, lane = await requests.recv_from_async()
            await publisher.forward_async(request)
            await publisher.send_async(request + 1)
            await replier.send_async(lane, request + 2)
        publisher.close()

    async def ask(sender, replies):
        for number in range(count):
            await sender.send_async(frame(number))
            assert_same(await replies.recv_async(), frame(number + 2))

    async def watch():
        with await asyncio.to_thread(pinlane.Subscriber, f"{name}-out") as subscriber:
            await asyncio.sleep(0.05)
            got = [batch async for batch in subscriber]
        assert_same(got, [frame(number + it) for number in range(count) for it in (0, 1)])

    async def run_all(*tasks):
        await asyncio.wait_for(asyncio.gather(*tasks), PATIENCE)

    with (
        pinlane.Receiver(name) as requests,
        pinlane.Replier(name) as replier,
        pinlane.Publisher(f"{name}-out", in_flight=1) as publisher,
        pinlane.Sender(name) as sender,
        sender.replies() as replies,
    ):
        asyncio.run(run_all(relay(requests, replier, publisher), ask(sender, replies), watch()))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_sender_reconnects_to_the_next_receiver(name, is_async):
    def receive_one():
        with pinlane.Receiver(name) as receiver:
            assert_same(receiver.recv(), frame(7))

    with Children() as children:
        first = children.start(receive_one)
        with pinlane.Sender(name, timeout=PATIENCE, reconnect=True) as sender:
            sender.send(frame(7))
            succeed(first)
            with pytest.raises(TimeoutError):
                sender.send(frame(0), timeout=0.05)
            second = children.start(receive_one)
            if is_async:
                asyncio.run(sender.send_async(frame(7), PATIENCE))
            else:
                sender.send(frame(7), PATIENCE)
            succeed(second)


def test_a_send_that_times_out_names_the_slow_process(name):
    with pinlane.Publisher(name, in_flight=1) as publisher, pinlane.Subscriber(name):
        publisher.send(1)
        with pytest.raises(TimeoutError, match=f"in process {os.getpid()} .*`latest`"):
            publisher.send(2, timeout=0)


def test_the_wrong_kind_of_peer_is_told_only_that(name):
    with pinlane.Receiver(name), pytest.raises(pinlane.Error, match=r"needs a publisher$"):
        pinlane.Subscriber(name)
    with pinlane.Publisher(name), pytest.raises(pinlane.Error, match=r"needs a receiver$"):
        pinlane.Sender(name)


def test_torch_may_write_to_a_numpy_array_that_arrives_as_a_tensor(name):
    with (
        pinlane.Publisher(name) as publisher,
        pinlane.Subscriber(name, arrays="torch") as writer,
        pinlane.Subscriber(name) as reader,
    ):
        publisher.send(np.ones(3))
        assert writer.recv(PATIENCE).div_(2).tolist() == [0.5] * 3
        assert reader.recv(PATIENCE).tolist() == [1] * 3


def test_a_subscribers_batch_goes_on_through_any_channel_in_one_call(name):
    sent = {"array": np.arange(5), "tensor": torch.ones(2), "rest": OrderedDict(a=(1, "b"))}
    with (
        pinlane.Publisher(name) as publisher,
        pinlane.Subscriber(name) as subscriber,
        pinlane.Receiver(name + "2") as receiver,
        pinlane.Sender(name + "2") as sender,
    ):
        items = pinlane.Queue()
        publisher.send(sent)
        sender.send(subscriber.recv(PATIENCE))
        items.put(receiver.recv(PATIENCE))
        publisher.send(items.get(timeout=PATIENCE))
        assert_same(subscriber.recv(PATIENCE), sent)


def test_a_subscriber_takes_a_route(name):
    with pinlane.Publisher(name):
        with pinlane.Subscriber(name, route="shared") as subscriber:
            assert subscriber.stats()["route_reason"] == "the route shared is forced"
        for route in ("pinned", "mapped"):
            with pytest.raises(ValueError, match=f"route='{route}' pins the pages"):
                pinlane.Subscriber(name, route=route)
