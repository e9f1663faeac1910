"""A worker process, from start to end."""

import os
import pickle
import random
import signal
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import _utils, default_collate

from .. import _native
from .._packing import Packer
from .._shared_storage import SharedStorages
from . import _collate
from ._errors import report_error
from ._fetcher import STREAM_ENDED, MapFetcher, Reader, Recipe, StreamFetcher, open_fetcher
from ._heap import Heap
from ._profiling.board import Board
from ._random import numpy  # type: ignore[attr-defined]
from ._rows import tables_of
from ._spawn import RecipeReceiver, RecipeSender

_CONSUMER_GONE = (_native.ClosedError, _native.PeerDiedError)


class Job(NamedTuple):
    worker: int
    num_workers: int
    base_seed: int
    device: str | None
    """Where the consumer uploads the batches."""
    sends_state: bool
    consumer_pid: int
    """A worker that has the same is a thread, and must leave the process's settings alone."""
    board: Board


class _ThreadsInfo(threading.local):
    """What `get_worker_info` gives where workers are threads: to each its own."""

    id, num_workers, seed, dataset = 0, 1, 0, None


_THREADS_INFO = _ThreadsInfo()


def run(address: str, job: Job, source: RecipeSender | RecipeReceiver) -> None:
    has_own_process = os.getpid() != job.consumer_pid
    if has_own_process:
        # Ctrl-C is the consumer's to answer. Unlike SIG_IGN, a handler is not inherited.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        _utils.signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
        getattr(torch.multiprocessing, "_set_thread_name", str)("pt_data_worker")
        torch.set_num_threads(1)
    try:
        link = _native.Worker(address, has_own_process)
    except _CONSUMER_GONE:
        return
    try:
        with suppress(*_CONSUMER_GONE):
            _Worker(link, job).serve(source)
    finally:
        _utils.worker._worker_info = None
        link.close()


class _Worker:
    def __init__(self, link: _native.Worker, job: Job) -> None:
        self._link, self._job = link, job
        self._recipe: Recipe
        self._packer: Packer
        self._heap = Heap()
        self._fetcher: MapFetcher | StreamFetcher | None = None
        self._may_gather = False
        self._is_thread = os.getpid() == job.consumer_pid
        self._recorder = job.board.join(job.worker, self._is_thread)

    def serve(self, source: RecipeSender | RecipeReceiver) -> None:
        # What goes wrong outside an order is the answer to every order that it spoils.
        broken = failure = self._attempt(self._prepare, source)
        link, heap, tends_heap = self._link, self._heap, not self._is_thread
        for work in iter(link.next, None):
            if isinstance(work, _native.EpochStart):
                failure = broken or self._attempt(self._begin_epoch, work)
            elif report := failure or self._attempt(self._answer, work):
                link.fail(report)
            tends_heap = tends_heap and heap.tend()

    def _attempt(self, step: Any, argument: Any) -> bytes | None:
        try:
            step(argument)
        except Exception as error:
            return report_error(error, self._job.worker)
        return None

    def _prepare(self, source: RecipeSender | RecipeReceiver) -> None:
        """Leaves this process as torch leaves its own workers."""
        job = self._job
        self._recipe = recipe = source.open()
        self._packer = Packer(
            exact=True, device=job.device, empty=_collate.empty, shared=SharedStorages()
        )
        seed = job.base_seed + job.worker
        random.seed(seed)
        torch.manual_seed(seed)
        if numpy:
            generate: Any = _utils.worker._generate_state
            numpy.random.seed(generate(job.base_seed, job.worker))
        facts = {
            "id": job.worker,
            "num_workers": job.num_workers,
            "seed": seed,
            "dataset": recipe.dataset,
        }
        info: Any = _THREADS_INFO if self._is_thread else _utils.worker.WorkerInfo(**facts)
        if self._is_thread:
            vars(info).update(facts)
        _utils.worker._worker_info = info
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(job.worker)
        if not self._is_thread:
            _collate.install_hook(self._link)
        self._recorder.open(recipe.dataset, recipe.auto_collation, job.board.age())

    def _begin_epoch(self, start: _native.EpochStart) -> None:
        job, setup, batches = self._job, pickle.loads(start.setup), start.batches
        # The state of the last epoch is there for a replacement; this dataset is in it already.
        state = start.state if self._fetcher is None else None
        # A stream keeps its `seed`, from which its shards may follow, but not its old draws.
        seed = _native.batch_seed(job.base_seed + job.worker, setup.epoch, batches)
        fresh_seed = seed if batches or setup.epoch else None
        reader = Reader(job.worker, job.num_workers, batches, state, fresh_seed)
        self._fetcher = open_fetcher(self._recipe, setup, reader)
        self._may_gather = self._recipe.may_gather

    def _answer(self, order: _native.Order) -> None:
        assert self._fetcher is not None
        link, collate_fn, number = self._link, self._recipe.collate_fn, order.number
        fetcher, is_stream = self._fetcher, self._recipe.is_stream
        index = None if is_stream else order.indices()
        stopwatch = self._recorder.stopwatch
        timer = self._recorder if stopwatch.start() else None
        try:
            if self._may_gather and (tables := tables_of(self._recipe.dataset)):
                if timer:
                    timer.begin(None)
                    timer.fetched(index)
                stopwatch.fetched()
                if link.reply_rows(tables, index):
                    index = None  # No sample was read by itself.
                    return
                stopwatch.start()
            try:
                samples = fetcher.samples(number, timer.begin(index) if timer else index)
            finally:
                if is_stream:
                    fetcher.release()
                if self._job.sends_state and (state := fetcher.state()):
                    link.attach_state(state)
            if samples is STREAM_ENDED:
                link.end()
                return
            if timer:
                timer.fetched(samples)
            stopwatch.fetched()
            is_default = collate_fn is default_collate and _collate.may_collate_natively()
            if is_default and link.reply_collated(samples):
                return
            # Nothing here may keep the batch, or its tensors would have to be copied.
            holder = [self._heap.collate(collate_fn, samples)]
            stopwatch.collated()
            del samples
            link.reply(holder, self._packer)
        except StopIteration as stop:
            raise self._recipe.stray_stop(number, index) from stop
        finally:
            if stopwatch.stop():
                self._recorder.record(index)
