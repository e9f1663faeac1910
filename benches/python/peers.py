"""The other loaders, in each way that may suit it. All yield torch's tensors, in order.

The peers get NumPy samples and the quickest collation that we know for them, unless the case has a
`collate_fn`, which every loader calls.
"""

import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import grain
import numpy as np
import torch
from batching import Batches, map_fields
from loaders import PREFETCH, WORKERS
from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, iterate_in_subprocess
from torchdata import nodes

Epoch = Callable[[Batches], Iterator[Any]]


def _tensor(field: Any) -> torch.Tensor:
    return torch.from_numpy(field) if isinstance(field, np.ndarray) else field


def epoch_of_tensors(epoch: Epoch, batches: Batches) -> Iterator[Any]:
    with closing(epoch(batches)) as made:
        for batch in made:
            yield map_fields(_tensor, batch)


def _torchdata(batches: Batches, method: str, prebatch: bool = False) -> Iterator[Any]:
    yield from nodes.Loader(
        nodes.ParallelMapper(
            nodes.IterableWrapper(range(len(batches))),
            batches.__getitem__ if method == "thread" else batches.as_arrays,
            WORKERS,
            method=method,
            multiprocessing_context="fork",
            snapshot_frequency=0,
            prebatch=min(32, 1 + (1 << 20) // batches.bytes_each()) if prebatch else None,
        )
    )


def _grain_threads(batches: Batches) -> Iterator[Any]:
    options = grain.ReadOptions(WORKERS, WORKERS * PREFETCH)
    with closing(iter(grain.MapDataset.source(batches).to_iter_dataset(options))) as made:
        yield from made


def _grain_processes(batches: Batches) -> Iterator[Any]:
    if batches.collate_fn or batches.bytes_each() < 1 << 20:
        source = grain.MapDataset.range(len(batches)).map(batches.as_arrays)
    else:
        # Its own batching stacks straight into shared memory.
        source = grain.MapDataset.source(batches.dataset).batch(batches.dataset.batch_size)
    read = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    with closing(iter(read.mp_prefetch(grain.MultiprocessingOptions(WORKERS, PREFETCH)))) as made:
        yield from made


def _spdl_threads(batches: Batches) -> Iterator[Any]:
    async def numbers() -> Any:
        for number in range(len(batches)):
            yield number

    pipeline = (
        PipelineBuilder()
        .add_source(numbers())
        .pipe(batches.__getitem__, concurrency=WORKERS, output_order="input")
        .add_sink(WORKERS * PREFETCH)
        .build(num_threads=WORKERS, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _spdl_processes(batches: Batches) -> Iterator[Any]:
    # The consumer's last batch outlives the arenas, about which SPDL complains at length.
    logging.getLogger("spdl").setLevel(logging.ERROR)
    sys.unraisablehook = lambda _: None

    def shard(worker: int) -> Iterable[Any]:
        return iterate_in_subprocess(
            lambda: map(batches.as_arrays, range(worker, len(batches), WORKERS)),
            buffer_size=PREFETCH,
            mp_context="fork",
            arena=SharedMemorySegmentPool(batches.bytes_each() + (1 << 20), PREFETCH + 2),
        )

    shards = [shard(worker) for worker in range(WORKERS)]
    for made in itertools.islice(itertools.cycle([iter(it) for it in shards]), len(batches)):
        yield next(made)


PEERS: dict[str, dict[str, Epoch]] = {
    "torchdata": {
        "threads": partial(_torchdata, method="thread"),
        "processes": partial(_torchdata, method="process"),
        "threads, prebatch": partial(_torchdata, method="thread", prebatch=True),
        "processes, prebatch": partial(_torchdata, method="process", prebatch=True),
    },
    "Grain": {"threads": _grain_threads, "processes": _grain_processes},
    "SPDL": {"threads": _spdl_threads, "processes, arena": _spdl_processes},
}


def ways(peer: str, batches: Batches) -> dict[str, Epoch]:
    """Large batches gain nothing from travelling several at a time."""
    is_small = batches.bytes_each() < 1 << 20
    return {name: way for name, way in PEERS[peer].items() if is_small or "prebatch" not in name}
