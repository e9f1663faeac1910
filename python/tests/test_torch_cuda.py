"""torch's own CUDA with pinlane. It needs a real GPU, and only unittest, for the GPU bundle."""

import dataclasses
import unittest

import numpy as np
import torch

from pinlane.torch import DataLoader

COUNT, SIZE = 24, 1 << 18


class Blocks(torch.utils.data.Dataset):
    """Sample `i` is full of `i`, on the device of `zeros`."""

    def __init__(self, device="cpu"):
        self.zeros = torch.zeros(SIZE, dtype=torch.int32, device=device)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.zeros + index


@dataclasses.dataclass
class Record:
    rows: torch.Tensor
    first: torch.Tensor
    array: np.ndarray


def record(samples):
    rows = torch.stack(samples)
    return Record(rows, rows[0], np.arange(3))


def delay():
    """Holds the current stream back, so that the host runs ahead of it."""
    torch.cuda._sleep(10_000_000)


@unittest.skipUnless(torch.cuda.is_available(), "it needs a real GPU")
class TorchCuda(unittest.TestCase):
    def assert_blocks(self, batches):
        torch.cuda.synchronize()
        self.assertEqual([it.unique().tolist() for it in batches], [[it] for it in range(COUNT)])

    def test_a_pinned_batch_may_be_dropped_while_it_is_copied(self):
        for workers in (0, 2):
            loader = DataLoader(Blocks(), num_workers=workers, pin_memory=True)
            copies = []
            with torch.cuda.stream(torch.cuda.Stream()):
                for batch in loader:
                    self.assertTrue(batch.is_pinned(), loader.stats())
                    delay()
                    copies.append(batch.to("cuda", non_blocking=True))
                    del batch
            self.assert_blocks(copies)

    def test_a_device_batch_is_ready_on_the_current_stream_and_may_be_dropped(self):
        for workers in (0, 2):
            copies = []
            with torch.cuda.stream(torch.cuda.Stream()):
                for number, batch in enumerate(
                    DataLoader(Blocks(), num_workers=workers, device="cuda")
                ):
                    self.assertTrue(batch.is_cuda)
                    if number % 2:
                        delay()
                    copies.append(batch.clone())
                    del batch
            self.assert_blocks(copies)

    def test_any_structure_reaches_the_device_and_outlives_the_loader(self):
        batches = list(DataLoader(Blocks(), num_workers=2, collate_fn=record, device="cuda"))
        self.assert_blocks([batch.first for batch in batches])
        self.assertTrue(batches[0].rows.is_cuda)
        self.assertEqual(batches[0].first.data_ptr(), batches[0].rows.data_ptr())
        self.assertEqual(batches[0].array.tolist(), [0, 1, 2])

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


if __name__ == "__main__":
    unittest.main()
