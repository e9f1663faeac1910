"""Bodies for `test_placement`. Each has a process of its own, and installs the stand-in first."""

import functools
import gc
import importlib
import io
import itertools
import multiprocessing
import os
import sys
import threading
import unittest
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
import torch
from simulated import counters
from support import PATIENCE, eventually, in_fork

import pinlane
from pinlane._packing import Packer, unpack


def run_each(*calls):
    """Forks for each call, which is a name and arguments, since importing torch takes long."""
    # Each collection would otherwise walk all of torch's objects.
    gc.freeze()
    for name, *args in map(str.split, calls):
        in_fork(functools.partial(globals()[name], *args))


def install(build="cuda"):
    """Returns the module of the hardware tests, which has the datasets."""
    stand_in.install(build)
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "This DataLoader will create|This process .* multi-threaded")
    # torch's seeding asks the real CUDA runtime, which cannot run on the simulator.
    warnings.filterwarnings("ignore", "CUDA initialization")
    os.environ["PINLANE_TEST_PATIENCE"] = str(PATIENCE)
    return importlib.import_module("test_torch_cuda")


def pass_the_hardware_tests(*patterns):
    cases = install()
    finder, report = unittest.TestLoader(), io.StringIO()
    finder.testNamePatterns = [f"*{it}*" for it in patterns] or None
    result = unittest.TextTestRunner(report).run(finder.loadTestsFromTestCase(cases.AnyDevice))
    assert result.testsRun and result.wasSuccessful() and not result.skipped, report.getvalue()


def spoil_no_capture_on_rocm():
    cases = install("rocm")
    from pinlane.torch import _accelerator

    case = cases.AnyDevice("test_next_and_collection_do_not_spoil_a_capture")
    exchange = functools.partial(stand_in.call, "cuThreadExchangeStreamCaptureMode")
    _accelerator._hip_mode_exchange = lambda: exchange
    case.debug()


def hand_out_the_arena_after_a_capture_that_ended_in_two_steps():
    cases = install()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        graph.capture_end_pre()
    cases.AnyDevice().assert_pinned_route(pin_memory=True)


def collect_no_uploaded_tensor_in_a_forked_child():
    cases = install()
    gc.disable()
    garbage = list(cases.DataLoader(cases.Blocks(count=1), device="cuda"))
    garbage.append(garbage)
    batch = weakref.ref(garbage[0])
    del garbage

    def is_collected():
        gc.collect()
        return batch() is None

    assert not in_fork(is_collected) and is_collected()


def leave_the_gpu_alone_if_torch_is_built_without_it():
    from pinlane.torch import DataLoader

    torch.version.cuda = None
    warnings.simplefilter("ignore")
    with pytest.warns(UserWarning, match="no accelerator is found"):
        assert list(DataLoader(range(3), num_workers=1, pin_memory=True)) == [0, 1, 2]
    assert counters()["contexts.0"] == counters()["call.cuMemHostRegister"] == 0


def never_synchronise_and_leave_nothing_registered():
    cases = install()
    for options, workers in itertools.product([cases.PINNED, cases.UPLOADED], [0, 2]):
        loader = cases.DataLoader(cases.Blocks(), num_workers=workers, **options)
        assert [cases.value_of(it) for it in loader] == list(range(cases.COUNT))
    del loader
    gc.collect()
    assert counters()["call.cuCtxSynchronize"] == counters()["bytes.upload-pageable"] == 0
    assert counters()["call.cuMemAlloc"] == len(stand_in.device_allocator.free)
    eventually(lambda: counters()["live.registration"] == 0)


def fail_the_hardware_tests_without_the_guards():
    cases = install()
    from pinlane.torch import _captures, _fences

    def is_failing(name):
        return not cases.AnyDevice(name).run().wasSuccessful()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fences, "run_unless_capturing", lambda action: action())
        assert is_failing("test_next_on_the_main_thread_does_not_spoil_another_threads_capture")
    assert not _captures._capturing
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fences.FenceQueue, "obstacle", lambda *args: None)
        assert is_failing("test_next_does_not_wait_for_other_work_and_memory_stays_bounded")


def copy_only_while_there_is_a_cause():
    cases = install()

    def read(batches, count):
        before = loader.stats()["copied"]
        for batch in itertools.islice(batches, count):
            assert batch.is_pinned()
        return loader.stats()["copied"] - before

    def read_until_the_arena_is_handed_out(batches):
        assert any(torch.cuda.synchronize() or read(batches, 4) == 0 for _ in range(10))

    loader = cases.DataLoader(cases.Blocks(count=999), num_workers=1, pin_memory=True)
    batches = iter(loader)
    with cases.held_back():
        read(batches, 12)
        assert read(batches, 8) == 8
        assert "wait for device work" in loader.stats()["route_reason"]
    read_until_the_arena_is_handed_out(batches)
    fences = counters()["call.cuCtxRecordEvent"]
    cases.in_thread(lambda: read(batches, 4))
    assert cases.in_thread(lambda: read(batches, 8)) == 8
    assert "main thread" in loader.stats()["route_reason"]
    assert counters()["call.cuCtxRecordEvent"] == fences > 0
    read_until_the_arena_is_handed_out(batches)


def keep_to_a_memory_limit():
    cases = install()
    limit = 3 * cases.BATCH_BYTES // 2
    for options in (cases.PINNED, cases.UPLOADED):
        loader = cases.DataLoader(cases.Blocks(), num_workers=1, memory_limit=limit, **options)
        batches = iter(loader)
        with cases.held_back():
            kept = list(batches)
        assert [cases.value_of(it) for it in kept] == list(range(cases.COUNT))
        assert loader.stats()["peak_arena_bytes"] <= limit


def retry_an_upload_that_found_no_memory():
    cases = install()
    stand_in.device_allocator.refusals = 1
    loader = cases.DataLoader(cases.Blocks(), num_workers=1, device="cuda")
    assert [cases.value_of(it) for it in loader] == list(range(cases.COUNT))
    assert stand_in.device_allocator.refusals == 0


class PinsItself:
    def __init__(self, samples):
        self.rows, self.thread = torch.stack(samples), None

    def pin_memory(self):
        if self.rows[0, 0] == 1:
            raise KeyError("no pinning for batch 1")
        self.rows, self.thread = self.rows.pin_memory(), threading.current_thread()
        return self


def load_with_another_accelerator(build):
    cases = install(build)
    kind = stand_in.device.type
    for workers in (0, 2):
        for collate_fn in (None, cases.record):
            options = {"num_workers": workers, "collate_fn": collate_fn, "device": kind}
            loader = cases.DataLoader(cases.Blocks(count=6), **options)
            rows = [it.rows if collate_fn else it for it in loader]
            assert {it.device for it in rows} == {stand_in.device}
            assert [cases.value_of(it) for it in rows] == list(range(6))
        loader = cases.DataLoader(cases.Blocks(count=6), num_workers=workers, pin_memory=True)
        if not hasattr(torch, "accelerator"):
            loader.pin_memory_device = kind
        if build == "mps":
            with pytest.warns(UserWarning, match="not supported on MPS"):
                assert not any(it.is_pinned() for it in loader)
            continue
        assert [it.is_pinned() and cases.value_of(it) for it in loader] == list(range(6))
        assert loader.stats()["copied"] == (6 if workers else 0)
        assert "NVIDIA" in loader.stats()["route_reason"]
    assert counters()["call.cuMemHostRegister"] == 0
    send_a_device_tensor_through_the_host(cases, kind)
    if build != "mps":
        pin_on_a_background_thread(cases, kind)


def send_a_device_tensor_through_the_host(cases, kind):
    """A forked worker cannot use the driver, so this packs as a worker does."""
    packed = Packer(exact=True).pack([torch.full((9,), 7).to(kind)]).value
    assert packed[1] and all(leaf.is_cpu for leaf in packed[1])
    (arrived,) = unpack(packed)
    assert (arrived.device, cases.value_of(arrived)) == (stand_in.device, 7)


def pin_on_a_background_thread(cases, kind):
    options = {"collate_fn": PinsItself, "pin_memory": True, "pin_memory_device": kind}
    batches = iter(cases.DataLoader(cases.Blocks(count=3), num_workers=1, **options))
    first = next(batches)
    assert first.rows.is_pinned() and first.thread is not threading.current_thread()
    with pytest.raises(KeyError, match="batch 1"):
        next(batches)
    assert [cases.value_of(it.rows) for it in batches] == [2]
    assert not first.thread.is_alive()


def interrupt_at(line):
    """A trace function that raises at that line event in the code that places batches."""
    names = ("placement", "stage", "transfer", "fences", "captures", "accelerator", "containers")
    files, seen = {f"_{name}.py" for name in names}, itertools.count()

    def trace(frame, event, argument):
        if os.path.basename(frame.f_code.co_filename) not in files:
            return None
        if event == "line" and next(seen) == line:
            raise KeyboardInterrupt
        return trace

    return trace


def lose_nothing_to_an_interrupt_on_any_line():
    cases = install()
    count = 140
    for options, workers in itertools.product([cases.PINNED, cases.UPLOADED], [0, 1]):
        loader = cases.DataLoader(cases.Blocks(count=count), num_workers=workers, **options)
        batches, copies, interrupts = iter(loader), [], []
        for line in range(count):
            sys.settrace(interrupt_at(line))
            try:
                batch = next(batches)
            except KeyboardInterrupt:
                interrupts.append(line)
                batch = next(batches)
            finally:
                sys.settrace(None)
            assert torch.cuda.current_stream().cuda_stream == 1
            copies.append(batch.to("cuda", non_blocking=True, copy=True))
        assert [cases.value_of(it) for it in copies] == list(range(count))
        assert 10 < len(interrupts) < count, "the loop must reach every line"


def share_an_iterator_between_threads():
    cases = install()
    for options in (cases.PINNED, cases.UPLOADED):
        batches = iter(cases.DataLoader(cases.Blocks(), num_workers=2, **options))
        with ThreadPoolExecutor(3) as pool:
            shares = pool.map(list, [map(cases.value_of, batches)] * 3)
        assert sorted(itertools.chain(*shares)) == list(range(cases.COUNT))


def place_batches_that_were_made_early():
    cases = install()
    early = {"persistent_workers": True, "seeding": "batch", "prefetch_epochs": True}
    for options, in_order in ((cases.PINNED, True), (cases.UPLOADED, False)):
        sampler = torch.utils.data.DistributedSampler(range(cases.COUNT), 1, 0)
        options = {"sampler": sampler, "in_order": in_order, **early, **options}
        loader = cases.DataLoader(cases.Blocks(), num_workers=2, **options)
        arrange = list if in_order else sorted
        for epoch in (0, 1, 2, 9):
            sampler.set_epoch(epoch)
            assert arrange(map(cases.value_of, loader)) == arrange(sampler)
        assert (loader.stats()["right_guesses"], loader.stats()["wrong_guesses"]) == (2, 1)


def place_device_tensors_of_the_engine(route=None):
    """torch cannot wrap the simulator's device memory, so a receiver stands in for the engine."""
    cases = install()
    from pinlane.torch._placement import Placement
    from pinlane.torch._session import Options

    late, name = torch.cuda.Stream(), f"placed-{os.getpid()}"
    options = Options("cuda", route=route, fence_stream=late) if route else Options()
    placement = Placement(options, "")
    placement.settle(pin_memory=False)
    stage, copies = placement.stage(lambda turn: 1 / 0), []
    # The receiver's own fence protects nothing, since its stream is idle.
    settings = {"device": "cuda:0", "route": route, "fence_stream": torch.cuda.Stream()}
    with pinlane.Receiver(name, **settings) as receiver, pinlane.Sender(name) as sender:
        for turn in range(12):
            sender.send(np.full(cases.SIZE, turn, "u1"))
            block = receiver.recv()
            tensor, address = stand_in.over_block(block), block.address
            facts = {"is_packed": False, "on_device": True, "pageable": False, "placed": None}
            batch = stage.place(SimpleNamespace(turn=turn, batch=tensor, **facts))
            if turn == 0:
                assert (batch.data_ptr() == address) == (route == "mapped")
            if not route:
                batch.record_stream(late)
            with torch.cuda.stream(late):
                copies.append(batch.clone())
            del block, tensor, batch
        torch.cuda.synchronize()
    assert [cases.value_of(it) for it in copies] == list(range(12))
