"""A worker process, from start to end."""

import pickle
import random
import signal
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import _utils, default_collate

from .. import _native
from .._packing import Packer
from .._shared_storage import SharedStorages
from . import _collate
from ._errors import report_error
from ._fetcher import Fetcher, Recipe
from ._heap import Heap
from ._random import numpy, seed_globals  # type: ignore[attr-defined]
from ._spawn import RecipeReceiver, RecipeSender

_CONSUMER_GONE = (_native.ClosedError, _native.PeerDiedError)


class Job(NamedTuple):
    worker: int
    num_workers: int
    base_seed: int
    device: str | None
    """Where the consumer uploads the batches."""
    sends_state: bool


def run(address: str, job: Job, source: RecipeSender | RecipeReceiver) -> None:
    # Ctrl-C is the consumer's to answer. Unlike SIG_IGN, a handler does not pass on to children.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    _utils.signal_handling._set_worker_signal_handlers()  # type: ignore[attr-defined]
    torch.multiprocessing._set_thread_name("pt_data_worker")
    torch.set_num_threads(1)
    try:
        link = _native.Worker(address)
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
        self._fetcher: Fetcher | None = None

    def serve(self, source: RecipeSender | RecipeReceiver) -> None:
        # What goes wrong outside an order is the answer to every order that it spoils.
        broken = failure = self._attempt(self._prepare, source)
        while (work := self._link.next()) is not None:
            number, content = work
            if number is None:
                failure = broken or self._attempt(self._begin_epoch, *content)
            elif report := failure or self._attempt(self._answer, number, content):
                self._link.fail(report)
            self._heap.tend()

    def _attempt(self, step: Any, *args: Any) -> bytes | None:
        try:
            step(*args)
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
        _utils.worker._worker_info = _utils.worker.WorkerInfo(
            id=job.worker, num_workers=job.num_workers, seed=seed, dataset=recipe.dataset
        )
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(job.worker)
        _collate.install_hook(self._link)

    def _begin_epoch(self, pickled_setup: bytes, batches: int, state: bytes | None) -> None:
        job, setup = self._job, pickle.loads(pickled_setup)
        if self._fetcher is not None:
            # The state of the last epoch is there for a replacement; this dataset is in it already.
            state = None
        self._fetcher = Fetcher(self._recipe, setup, (job.worker, job.num_workers), batches, state)
        if self._recipe.is_stream and state and (batches or setup.epoch):
            # A stream keeps its `seed`, from which its shards may follow, but not its old draws.
            seed_globals(_native.batch_seed(job.base_seed + job.worker, setup.epoch, batches))

    def _answer(self, number: int, order: bytes) -> None:
        assert self._fetcher is not None
        link, collate_fn = self._link, self._recipe.collate_fn
        try:
            try:
                samples = self._fetcher.samples(number, pickle.loads(order))
            finally:
                if self._job.sends_state and (state := self._fetcher.state()):
                    link.attach_state(state)
            is_default = collate_fn is default_collate and _collate.may_collate_natively()
            if is_default and link.reply_collated(samples):
                return
            # Nothing here may keep the batch, or its tensors would have to be copied.
            holder = [self._heap.collate(collate_fn, samples)]
        except StopIteration:
            if not self._recipe.is_stream:
                raise
            link.end()
            return
        del samples
        link.reply(holder, self._packer)
