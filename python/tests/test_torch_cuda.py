"""torch's own CUDA with pinlane. It needs a real GPU, and only unittest, for the GPU bundle.

`test_placement` runs the class `AnyDevice` against a stand-in for torch's device.
"""

import contextlib
import ctypes
import dataclasses
import gc
import itertools
import os
import subprocess
import sys
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import pinlane
from pinlane.torch import DataLoader

COUNT, SIZE = 40, 1 << 17
BATCH_BYTES = 4 * SIZE
PINNED, UPLOADED = {"pin_memory": True}, {"device": "cuda"}
HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Blocks(torch.utils.data.Dataset):
    """Sample `i` is full of `i`, on the device of `zeros`."""

    def __init__(self, device="cpu", count=COUNT):
        self.zeros, self.count = torch.zeros(SIZE, dtype=torch.int32, device=device), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.zeros + index


@dataclasses.dataclass
class Record:
    rows: torch.Tensor
    first: torch.Tensor
    array: np.ndarray


def record(samples):
    rows = torch.stack(samples)
    return Record(rows, rows[0], rows[0].numpy().copy())


def as_array(samples):
    return {"array": samples[0].numpy()}


def value_of(batch):
    """Launches no kernel, since loading one may wait for a stream that is held back."""
    values = batch.cpu().numpy()
    return int(values.min()) if values.min() == values.max() else None


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_this_thread(function):
    return function()


@contextlib.contextmanager
def held_back():
    """A stream whose work waits for the end of the block, as it does behind a posted `irecv`."""
    stream, released, gave_up = torch.cuda.Stream(), threading.Event(), []
    patience = float(os.environ.get("PINLANE_TEST_PATIENCE", "6"))
    wait = HOST_FUNCTION(lambda _: released.wait(patience) or gave_up.append(True))
    stream.synchronize()
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    assert launch(ctypes.c_void_p(stream.cuda_stream), wait, None) == 0
    try:
        yield stream
    finally:
        released.set()
        stream.synchronize()
    assert not gave_up, "something waited for a stream that had nothing to do with it"


@contextlib.contextmanager
def capturing(mode):
    """Fails at its end if the capture was invalidated."""
    graph, source = torch.cuda.CUDAGraph(), torch.ones(4).to("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode=mode)
        try:
            yield source.clone()
        finally:
            graph.capture_end()


def has_context_fence():
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value >= 12050


def can_register():
    return pinlane.probe(driver=True)["route"] == "pinned"


@unittest.skipUnless(torch.cuda.is_available(), "it needs a real GPU")
class AnyDevice(unittest.TestCase):
    def assert_blocks(self, batches):
        torch.cuda.synchronize()
        self.assertEqual([value_of(it) for it in batches], list(range(COUNT)))

    def assert_pinned_route(self, **options):
        loader, values = DataLoader(Blocks(), num_workers=2, **options), []
        for batch in loader:
            self.assertTrue(batch.is_cuda if "device" in options else batch.is_pinned())
            values.append(value_of(batch.to("cuda", non_blocking=True)))
            torch.cuda.synchronize()
        self.assertEqual(values, list(range(COUNT)))
        stats = loader.stats()
        if can_register():
            self.assertEqual(stats["routes"], {"pinned": COUNT}, stats)
            # An earlier loader's dropped batches may still be waiting at the start.
            self.assertLess(stats["copied"], COUNT // 4, stats)
        else:
            self.assertIn("regist", stats["route_reason"])

    def test_device_takes_the_pinned_route(self):
        self.assert_pinned_route(device="cuda")

    def test_a_fence_stream_gives_the_pinned_route_on_any_driver(self):
        self.assert_pinned_route(pin_memory=True, fence_stream=torch.cuda.current_stream())

    def test_pin_memory_takes_the_pinned_route_or_says_why_not(self):
        if has_context_fence():
            self.assert_pinned_route(pin_memory=True)
            return
        loader = DataLoader(Blocks(), num_workers=2, pin_memory=True)
        self.assertTrue(all(batch.is_pinned() for batch in loader))
        self.assertEqual(loader.stats()["copied"], COUNT)
        self.assertIn("fence_stream", loader.stats()["route_reason"])

    def test_next_does_not_wait_for_other_work_and_memory_stays_bounded(self):
        count = 3 * COUNT
        for options, workers in itertools.product([PINNED, UPLOADED], [0, 2]):
            with self.subTest(options=options, workers=workers):
                loader = DataLoader(Blocks(count=count), num_workers=workers, **options)
                batches = iter(loader)
                with held_back():
                    self.assertEqual([value_of(it) for it in batches], list(range(count)))
                stats = loader.stats()
                self.assertLess(stats["peak_arena_bytes"], count * BATCH_BYTES // 2, stats)

    def test_next_and_collection_do_not_spoil_a_capture(self):
        cases = [("thread_local", in_thread), ("global", in_thread), ("global", in_this_thread)]
        for options, (mode, reader) in itertools.product([PINNED, UPLOADED], cases):
            with self.subTest(options=options, mode=mode, reader=reader.__name__):
                self.read_during_a_capture(options, mode, reader)

    def read_during_a_capture(self, options, mode, reader):
        iterators = [iter(DataLoader(Blocks(), num_workers=it, **options)) for it in (2, 0)]
        dropped = [next(it) for it in iterators for _ in range(4)]

        def read():
            dropped.clear()
            kept = [list(itertools.islice(it, 12))[-1] for it in iterators]
            iterators.clear()
            gc.collect()
            return kept

        with capturing(mode):
            kept = reader(read)
        self.assertEqual([value_of(it) for it in kept], [15, 15])

    def test_next_on_the_main_thread_does_not_spoil_another_threads_capture(self):
        batches = iter(DataLoader(Blocks(), num_workers=2, pin_memory=True))
        began, has_read = threading.Event(), threading.Event()

        def capture():
            try:
                with capturing("global"):
                    began.set()
                    has_read.wait()
            finally:
                began.set()

        with ThreadPoolExecutor(1) as pool:
            captured = pool.submit(capture)
            try:
                began.wait()
                values = [value_of(it) for it in batches]
            finally:
                has_read.set()
        captured.result()
        self.assertEqual(values, list(range(COUNT)))

    def test_a_late_copy_from_a_dropped_pinned_batch_is_right(self):
        for workers, is_named in [(0, False), (2, False), (2, True)]:
            with self.subTest(workers=workers, is_named=is_named):
                with held_back() as late, torch.cuda.stream(late):
                    named = {"fence_stream": late if is_named else None}
                    loader = DataLoader(Blocks(), num_workers=workers, pin_memory=True, **named)
                    copies = [batch.to("cuda", non_blocking=True) for batch in loader]
                    del loader
                    gc.collect()
                self.assert_blocks(copies)

    def test_a_late_copy_is_right_after_garbage_has_referred_to_the_storage(self):
        batches, copies = iter(DataLoader(Blocks(), num_workers=2, pin_memory=True)), []
        first = next(batches)
        garbage = [first.untyped_storage()]
        garbage.append(garbage)
        del garbage
        gc.collect()
        for batch in itertools.islice(batches, 4):
            copies.append(batch.to("cuda"))
            torch.cuda.synchronize()
        with held_back() as late:
            with torch.cuda.stream(late):
                copies.insert(0, first.to("cuda", non_blocking=True))
            del first
            copies += [batch.to("cuda") for batch in batches]
        self.assert_blocks(copies)

    def test_a_numpy_array_is_never_in_pinned_memory(self):
        """torch copies from pageable memory at once, and users drop the array after that."""
        for options, collate_fn in itertools.product([PINNED, UPLOADED], [as_array, record]):
            loader = DataLoader(Blocks(count=2), num_workers=1, collate_fn=collate_fn, **options)
            for number, batch in enumerate(loader):
                tensor = torch.from_numpy(batch["array"] if type(batch) is dict else batch.array)
                self.assertEqual((tensor.is_pinned(), value_of(tensor)), (False, number))

    def test_a_device_batch_is_ready_on_the_current_stream_and_may_be_dropped(self):
        for workers in (0, 2):
            batches = iter(DataLoader(Blocks(), num_workers=workers, device="cuda"))
            with held_back() as late, torch.cuda.stream(late):
                copies = [batch.clone() for batch in batches]
            self.assert_blocks(copies)

    def test_record_stream_protects_a_device_batch(self):
        batches, copies = iter(DataLoader(Blocks(), num_workers=2, device="cuda")), []
        with held_back() as late:
            for batch in batches:
                batch.record_stream(late)
                with torch.cuda.stream(late):
                    copies.append(batch.clone())
        self.assert_blocks(copies)

    def test_any_structure_reaches_the_device_and_outlives_the_loader(self):
        for workers in (0, 2):
            loader = DataLoader(Blocks(), num_workers=workers, collate_fn=record, device="cuda")
            batches = list(loader)
            self.assertEqual(loader.stats()["device_bytes"], 0)
            del loader
            self.assert_blocks([batch.first for batch in batches])
            self.assertTrue(batches[0].rows.is_cuda)
            self.assertEqual(batches[0].first.data_ptr(), batches[0].rows.data_ptr())
            self.assertEqual(batches[3].array[:2].tolist(), [3, 3])


def report_value(batches, results):
    results.put(value_of(batches.get()))


@unittest.skipUnless(torch.cuda.is_available(), "it needs a real GPU")
class RealDevice(unittest.TestCase):
    assert_blocks = AnyDevice.assert_blocks

    def is_integrated(self):
        return torch.cuda.get_device_properties(0).is_integrated

    def test_device_batches_can_be_had_when_torchs_cache_fills_the_card(self):
        if self.is_integrated():
            self.skipTest("an integrated GPU's memory is the whole machine's")
        self.addCleanup(torch.cuda.empty_cache)
        batches = iter(DataLoader(Blocks(), num_workers=2, device="cuda"))
        torch.cuda.empty_cache()
        cached = []
        for size in (1 << 30, 1 << 25, 1 << 21):
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                while True:
                    cached.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        cached.clear()
        self.assert_blocks(list(batches))

    def test_device_batches_work_with_cuda_malloc_async(self):
        environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
        test = "AnyDevice.test_record_stream_protects_a_device_batch"
        subprocess.run([sys.executable, __file__, test], env=environment, check=True, timeout=40)

    def test_a_device_batch_can_be_sent_with_torch_multiprocessing(self):
        if self.is_integrated():
            self.skipTest("torch cannot share an integrated GPU's memory")
        context = torch.multiprocessing.get_context("spawn")
        batches, results = context.Queue(), context.Queue()
        child = context.Process(target=report_value, args=(batches, results), daemon=True)
        child.start()
        batch = list(DataLoader(Blocks(), num_workers=2, device="cuda"))[7]
        batches.put(batch)
        self.assertEqual(results.get(timeout=40), 7)
        child.join()

    def test_cuda_tensors_reach_a_spawned_worker_and_come_back(self):
        loader = DataLoader(Blocks("cuda"), num_workers=1, multiprocessing_context="spawn")
        batches = list(loader)
        self.assertTrue(batches[0].is_cuda)
        self.assert_blocks(batches)
        stats = loader.stats()
        self.assertEqual(stats["routes"]["ipc"] + stats["downloaded"], COUNT, stats)

    def test_cuda_in_a_forked_worker_raises_with_advice(self):
        with self.assertRaisesRegex(RuntimeError, "spawn"):
            list(DataLoader(Blocks("cuda"), num_workers=1, multiprocessing_context="fork"))

    def test_a_kernel_reads_a_mapped_batch_in_place(self):
        if not (self.is_integrated() and can_register()):
            self.skipTest("it needs an integrated GPU that registers memory")
        options = {"route": "mapped", "fence_stream": torch.cuda.current_stream()}
        loader = DataLoader(Blocks(), num_workers=2, device="cuda", **options)
        self.assert_blocks([batch + 0 for batch in loader])
        self.assertEqual(loader.stats()["routes"], {"mapped": COUNT})


if __name__ == "__main__":
    torch.multiprocessing.set_start_method("fork")
    unittest.main()
