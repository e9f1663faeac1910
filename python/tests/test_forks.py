"""A forked child's write to a received batch stays in that child."""

import numpy as np
from sources import Made
from support import in_arena, in_fork, on_linux

from pinlane.torch import DataLoader


@on_linux
def test_neither_a_child_nor_a_forked_worker_changes_its_parents_numpy_batch():
    made = Made(1, lambda _: np.ones(100_000))
    (batch,) = DataLoader(made, 1, num_workers=1, collate_fn=np.stack)
    assert in_arena(batch)

    def double(_=None):
        batch[:] *= 2
        return float(batch.sum())

    assert in_fork(double) == 200_000
    loader = DataLoader(Made(2, double), None, num_workers=2, multiprocessing_context="fork")
    assert list(loader) == [200_000, 200_000]
    assert batch.sum() == 100_000
