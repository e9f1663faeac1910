"""What crosses between a consumer and its workers besides plain batches."""

import builtins
import collections
import dataclasses
import json
import mmap
import os
import subprocess
import sys
import threading
import urllib.error

import numpy as np
import pytest
import torch
from sources import Made, unchanged
from support import assert_same, eventually, in_fork, in_new_process, on_linux

import pinlane
from pinlane.torch import DataLoader


class Rejected(Exception):
    __slots__ = ("row",)

    def __new__(cls, *, row, reason):
        return super().__new__(cls)

    def __init__(self, *, row, reason):
        super().__init__(f"row {row}: {reason}")
        self.row, self.reason, self.lock, self.itself = row, reason, threading.Lock(), self


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def throw(error):
    raise error


ERRORS = [
    (lambda: open("no-such-file"), "errno strerror filename filename2 args"),  # noqa: SIM115
    (lambda: b"a\xff".decode(), "encoding object start end reason"),
    (lambda: json.loads("{"), "msg doc pos args"),
    (lambda: {}["key"], "args"),
    (lambda: {}[1, 2], "args"),
    (lambda: __import__("no_such_module"), "name msg"),
    (lambda: compile("(", "file", "exec"), "filename lineno"),
    (lambda: throw(subprocess.CalledProcessError(3, ["tool"], b"out")), "returncode cmd output"),
    (lambda: throw(urllib.error.HTTPError("none", 503, "busy", None, None)), "code reason"),
    (lambda: throw(Rejected(row=7, reason="empty")), "row reason args"),
    (lambda: throw(Frozen(5)), "code"),
]


def caught(function):
    try:
        function()
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


def test_an_exception_keeps_its_type_and_attributes():
    batches = iter(DataLoader(Made(len(ERRORS), lambda at: ERRORS[at][0]()), None, num_workers=1))
    for fail, names in ERRORS:
        got, want = caught(batches.__next__), caught(fail)
        assert type(got) is type(want)
        assert [getattr(got, it) for it in names.split()] == [
            getattr(want, it) for it in names.split()
        ]
        shown = "\n".join([str(got), *getattr(got, "__notes__", []), str(got.__cause__)])
        assert str(want) in shown and "worker process 0.\nOriginal Traceback" in shown


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs exception groups")
def test_a_group_keeps_its_exceptions():
    group = builtins.ExceptionGroup("both", [Rejected(row=1, reason="x"), OSError(2, "gone")])
    got = caught(lambda: list(DataLoader(Made(1, lambda _: throw(group)), num_workers=1)))
    assert (got.message, got.exceptions[0].row, got.exceptions[1].errno) == ("both", 1, 2)


class Holdings:
    """One sample, which is everything that the dataset holds."""

    def __init__(self):
        self.viewed, self.exported, self.plain = (torch.arange(4096.0) for _ in range(3))
        self.view, self.export = self.viewed.numpy(), np.from_dlpack(self.exported)
        self.array = np.arange(4096.0)
        self.of_array = torch.from_numpy(self.array)
        self.quantized = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 3, torch.quint8)
        self.conjugate = torch.tensor([1j]).conj()
        self.sparse, self.empty = torch.eye(2).to_sparse(), torch.ones(0)
        self.parameter = torch.nn.Parameter(torch.ones(2))
        self.shared = torch.zeros(4).share_memory_()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return vars(self)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_spawning_leaves_views_alone_and_aliases_only_what_the_user_shared():
    dataset = Holdings()
    (got,) = DataLoader(
        dataset, None, num_workers=1, collate_fn=unchanged, multiprocessing_context="spawn"
    )
    assert_same(got, vars(Holdings()))
    assert dataset.viewed.data_ptr() == dataset.view.ctypes.data
    assert dataset.exported.data_ptr() == dataset.export.ctypes.data
    assert dataset.of_array.data_ptr() == dataset.array.ctypes.data
    got["shared"] += 1
    got["plain"] += 1
    assert (dataset.shared[0], dataset.plain[0]) == (1, 0)


def pass_by_reference(strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    table = torch.zeros(1 << 20).share_memory_()
    loader = DataLoader(
        range(3),
        num_workers=1,
        collate_fn=lambda at: (table[at[0] :: 2], torch.tensor(at).share_memory_()),
        multiprocessing_context="fork",
    )
    for number, (rows, own) in enumerate(list(loader)):
        rows[0] = number + 1
        assert own.item() == number
    assert table[:4].tolist() == [1, 2, 3, 0]
    assert loader.stats()["bytes"] < 4096


@on_linux
def test_a_shared_tensor_passes_by_reference():
    pass_by_reference("file_descriptor")
    in_new_process(pass_by_reference, "file_system")


@on_linux
def test_a_shared_tensor_arrives_after_the_consumer_has_dropped_its_own():
    dataset = [torch.full((4,), 7.0).share_memory_()]
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, None, num_workers=1, **options)
    list(loader)
    dataset[0] = None
    assert next(iter(loader)).tolist() == [7] * 4


def resident_mib(pid="self"):
    with open(f"/proc/{pid}/statm") as statm:
        _, resident, shared, *_ = map(int, statm.read().split())
    return (resident - shared) * mmap.PAGESIZE >> 20


def tuned_worker(make, collate_fn):
    """Runs a worker whose first batches fault enough pages in for its heap to be tuned."""
    options = {"persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(Made(8, make), num_workers=1, collate_fn=collate_fn, **options)


@on_linux
def test_a_large_array_of_zeros_stays_untouched():
    def growth_from_zeros(index):
        np.ones(40 << 20, "u1")
        before = resident_mib()
        volume = np.zeros(200 << 20, "u1")
        volume[index] = 1
        return resident_mib() - before, before

    readings = [it[0] for it in tuned_worker(growth_from_zeros, unchanged)]
    assert max(sum(it) for it in readings) < readings[0][1] + 30


@on_linux
def test_a_worker_reuses_the_memory_of_its_last_batch(monkeypatch):
    # On a busy machine, one slow batch could undo the tuning.
    monkeypatch.setattr("pinlane.torch._heap._FIRST_CREDIT", 1000)
    monkeypatch.setattr("pinlane.torch._heap._MOST_CREDIT", 1000)

    def collate_fn(samples):
        import resource

        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(b"1") * (40 << 20)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults = list(tuned_worker(unchanged, collate_fn))
    if faults[2] < 1000:
        pytest.skip("the kernel gives this heap huge pages, so there is little to save")
    assert min(faults) < faults[2] / 10


@on_linux
def test_an_idle_worker_gives_back_what_its_batches_freed():
    def collate_fn(samples):
        torch.ones(100 << 20, dtype=torch.uint8)
        return os.getpid(), resident_mib()

    loader = tuned_worker(unchanged, collate_fn)
    (pid, at_first), *_ = loader
    eventually(lambda: resident_mib(pid) < at_first + 30)


@on_linux
def test_a_forked_childs_write_to_a_batch_is_its_own(name):
    def sample(index):
        return np.zeros(1 << 16), torch.zeros(4), collections.deque([np.zeros(4)])

    (packed,) = DataLoader(Made(1, sample), None, num_workers=1, collate_fn=unchanged)
    (collated,) = DataLoader(Made(1, lambda _: np.zeros(4)), num_workers=1)
    with pinlane.Receiver(name) as receiver, pinlane.Sender(name) as sender:
        sender.send([np.zeros(4), bytearray(4)])
        array, plain = receiver.recv()
    arrays = [*packed[:2], packed[2][0], collated, array, np.asarray(plain)]

    def write():
        for array in arrays:
            array += 1
        return [float(array.min()) for array in arrays]

    assert in_fork(write) == [1] * len(arrays)
    in_workers = DataLoader(Made(2, lambda _: write()), None, num_workers=2)
    assert list(in_workers) == [[1] * len(arrays)] * 2
    assert not any(array.any() for array in arrays)
