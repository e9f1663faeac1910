"""Bodies for `test_devices`, which need no torch and so start quickly."""

import multiprocessing
import os
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver
from simulated import DeviceBytes, call, counters, download, open_capsule, side_stream

import pinlane

SIZE = 1 << 17


def probe_without_a_context():
    assert counters() == {}
    assert len(pinlane.probe()["devices"]) == 2
    assert counters()["call.cuInit"] == 0
    report = pinlane.probe(driver=True)
    assert (report["route"], report["devices"][1]["registration"]) == ("pinned", True)
    assert counters()["contexts.0"] == counters()["contexts.1"] == 0


def read_on(stream, tensor):
    capsule = tensor.__dlpack__(stream=int(stream))
    described = open_capsule(capsule)
    assert tuple(described.device) == tensor.__dlpack_device__() == (2, 0)
    return download(described.data, np.empty(SIZE, "u1"), stream)


def upload_for_a_consumers_stream(route):
    name, stream = f"upload-{os.getpid()}", side_stream()
    with pinlane.Receiver(name, device="cuda:0") as receiver, pinlane.Sender(name) as sender:
        for value in range(6):
            sender.send(np.full(SIZE, value, "u1"))
            tensor = receiver.recv()
            assert (read_on(stream, tensor) == value).all()
        assert receiver.stats()["routes"] == {route: 6}
    assert tensor.device == "cuda:0"
    assert (np.from_dlpack(tensor, device="cpu") == 5).all()
    for error, misuse in [
        (BufferError, lambda: memoryview(tensor)),
        (TypeError, lambda: np.asarray(tensor)),
        (BufferError, lambda: tensor.__dlpack__(dl_device=(1, 0), copy=False)),
        (ValueError, lambda: tensor.__dlpack__(stream=0)),
    ]:
        with pytest.raises(error):
            misuse()


def unpickle_where_every_leaf_is_uploaded():
    name, array = f"pickle-{os.getpid()}", np.arange(6.0).reshape(2, 3).T
    options = {"device": "cuda:0", "allow_pickle": True}
    with pinlane.Receiver(name, **options) as receiver, pinlane.Sender(name) as sender:
        sender.send(SimpleNamespace(array=array))
        assert receiver.recv().array.tolist() == array.tolist()


def exceed_the_device_memory_limit():
    name, options = f"limit-{os.getpid()}", {"device": "cuda:0", "device_memory_limit": 2 << 20}
    with pinlane.Receiver(name, **options) as receiver, pinlane.Sender(name) as sender:
        sender.send(np.ones(4 << 20, "u1"))
        with pytest.raises(MemoryError, match="device_memory_limit"):
            receiver.recv()


def send_device_bytes(name):
    stream = side_stream()
    with pinlane.Sender(name) as sender:
        for value in range(4):
            sender.send({"bytes": DeviceBytes(SIZE, value + 1, stream)})


def receive_device_made_batches(route):
    name = f"device-{os.getpid()}"
    # Forked before CUDA is initialised here.
    worker = multiprocessing.get_context("fork").Process(target=send_device_bytes, args=(name,))
    worker.start()
    stream = side_stream()
    with pinlane.Receiver(name, expected_lanes=1) as receiver:
        values = [np.unique(read_on(stream, batch["bytes"])).tolist() for batch in receiver]
        stats = receiver.stats()
    worker.join()
    assert (values, worker.exitcode) == ([[1], [2], [3], [4]], 0)
    assert (stats["routes"], stats["downloaded"]) == ({route: 4}, 0 if route == "ipc" else 4), stats


def upload_and_drop(batches, address_of, device=0, stream=None):
    """Starts a copy of each batch and drops it at once. Returns what reached the device."""
    targets = []
    for batch in batches:
        stream = stream or side_stream(device)
        targets.append(call(driver.cuMemAlloc, SIZE))
        call(driver.cuMemcpyHtoDAsync, targets[-1], address_of(batch), SIZE, stream)
        del batch
    assert counters()["bytes.upload-pageable"] == 0, counters()
    return [np.unique(download(it, np.empty(SIZE, "u1"), stream)).tolist() for it in targets]


def drop_pinned_tensors_early():
    name = f"pinned-{os.getpid()}"

    def batches():
        for value in range(12):
            sender.send(np.full(SIZE, value, "u1"))
            yield receiver.recv()

    options = {"pin_memory": True, "arrays": "pinlane"}
    with pinlane.Receiver(name, **options) as receiver, pinlane.Sender(name) as sender:
        assert upload_and_drop(batches(), lambda it: it.address) == [[it] for it in range(12)]
        assert next(batches()).is_pinned


def fence_a_named_stream():
    name, stream = f"named-{os.getpid()}", side_stream()
    options = {"pin_memory": True, "fence_stream": int(stream), "arrays": "pinlane"}
    with pinlane.Receiver(name, **options) as receiver, pinlane.Sender(name) as sender:
        batches = (sender.send(np.full(SIZE, it, "u1")) or receiver.recv() for it in range(12))
        uploaded = upload_and_drop(batches, lambda it: it.address, stream=stream)
        assert uploaded == [[it] for it in range(12)]
        assert counters()["call.cuCtxRecordEvent"] == counters()["call.cuCtxSynchronize"] == 0
