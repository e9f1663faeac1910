"""One loader for several processes."""

import dataclasses
import itertools
import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch
from support import PATIENCE, Children, assert_same, on_linux, succeed
from torch.utils.data import DistributedSampler, default_collate

import pinlane
from pinlane.torch import DataLoader, SharedLoader, _accelerator, serve

pytestmark = on_linux


class Noisy:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"x": torch.rand(5000) + index, "index": index, "name": f"n{index}"}


@dataclasses.dataclass
class Boxed:
    x: torch.Tensor
    view: torch.Tensor
    array: np.ndarray


def box(samples):
    x = default_collate(samples)["x"]
    return Boxed(x, x[1:], x.numpy().copy())


def shuffled(**options):
    generator = torch.Generator().manual_seed(3)
    torch.manual_seed(4)
    return DataLoader(Noisy(), 2, shuffle=True, generator=generator, **options)


def start_server(children, name, consumers, make=shuffled, **options):
    return children.start(lambda: serve(make(**options), name, consumers))


def join(name, **options):
    return SharedLoader(name, timeout=PATIENCE, **options)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "collate_fn": box}], ids=str
)
def test_all_get_the_loaders_own_batches_and_may_write_to_them(name, options):
    alone = shuffled(**options)
    want = [list(alone) for _ in range(2)]

    def consume():
        with join(name) as loader:
            assert len(loader) == 20
            for epoch in want:
                for got, batch in zip(loader, epoch, strict=True):
                    assert_same(got, batch)
                    if isinstance(got, Boxed):
                        got.x.zero_(), got.array.fill(0)
                        assert not got.view.any()
                    else:
                        got["x"].zero_(), got["index"].zero_()
            assert (loader.stats()["batches"], loader.stats()["epochs"]) == (40, 2)

    with Children() as children:
        consumers = [children.start(consume) for _ in range(3)]
        succeed(*consumers, start_server(children, name, 3, **options))


def test_one_that_breaks_out_holds_nobody_and_starts_the_next_epoch_with_the_others(name):
    alone = shuffled(num_workers=1)
    want = [list(alone), list(itertools.islice(alone, 2)), list(alone)]
    barrier = multiprocessing.Barrier(2)

    def consume(first_length):
        with join(name) as loader:
            for epoch, length in zip(want, (first_length, 2, None), strict=True):
                assert_same(list(itertools.islice(loader, length)), epoch[:length])
                barrier.wait(PATIENCE)

    with Children() as children:
        server = start_server(children, name, 2, num_workers=1)
        succeed(children.start(consume, 1), children.start(consume, None), server)


def by_epoch():
    return DataLoader(range(30), 4, sampler=DistributedSampler(range(30), 1, 0))


def test_set_epoch_reaches_the_sampler_and_one_that_differs_is_refused(name):
    def dissent():
        with join(name) as loader, pytest.raises(ValueError, match=r"set_epoch\(6\).* 5"):
            loader.set_epoch(6)
            joined.set()
            next(iter(loader))

    alone, joined = by_epoch(), multiprocessing.Event()
    with Children() as children:
        server = start_server(children, name, 2, by_epoch)
        with join(name) as loader:
            other = children.start(dissent)
            assert joined.wait(PATIENCE)
            for epoch in (5, 0):
                alone.sampler.set_epoch(epoch), loader.set_epoch(epoch)
                assert_same(list(loader), list(alone))
        succeed(other, server)


def test_an_interrupt_as_an_epoch_starts_or_ends_loses_no_batch(name):
    def interrupt_once(owner, method, is_done):
        original = getattr(owner, method)

        def interrupted(*arguments):
            delattr(owner, method)
            if is_done:
                original(*arguments)
            raise KeyboardInterrupt

        setattr(owner, method, interrupted)

    with Children() as children:
        server = start_server(children, name, 1, lambda: range(300))
        with join(name) as loader:
            for is_sent in (True, False):
                batches = iter(loader)
                interrupt_once(loader._control, "send", is_sent)
                with pytest.raises(KeyboardInterrupt):
                    next(batches)
                assert list(itertools.islice(batches, 200)) == list(range(200))
                interrupt_once(loader._control, "send", is_sent)
                with pytest.raises(KeyboardInterrupt):
                    iter(loader)
            assert list(loader) == list(range(300))
        succeed(server)


class Counting:
    """It moves on to the next epoch by itself, as Accelerate's loaders do."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter([self.epoch - 1])


def test_one_set_epoch_reaches_the_loader_once(name):
    with Children() as children:
        server = start_server(children, name, 1, Counting)
        with join(name) as loader:
            loader.set_epoch(7)
            assert [list(loader) for _ in range(3)] == [[7], [8], [9]]
        succeed(server)


@pytest.mark.parametrize("batches_read", [0, 3])
def test_a_killed_consumer_stops_nobody(name, batches_read):
    def die():
        batches = iter(join(name))
        held = list(itertools.islice(batches, batches_read))
        assert len(held) == batches_read
        os.kill(os.getpid(), signal.SIGKILL)

    alone = shuffled(num_workers=1)
    with Children() as children:
        server, victim = start_server(children, name, 2, num_workers=1), children.start(die)
        with join(name) as loader:
            for _ in range(2):
                assert_same(list(loader), list(alone))
        succeed(server)
        victim.join()
        assert victim.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("mid_epoch", [False, True])
def test_the_servers_death_is_an_error(name, mid_epoch):
    want = next(iter(shuffled(num_workers=1)))
    with Children() as children:
        server = start_server(children, name, 1, num_workers=1)
        with join(name) as loader:
            batches = iter(loader)
            held = next(batches)
            if not mid_epoch:
                list(batches)
            server.kill(), server.join()
            with pytest.raises(pinlane.PeerDiedError, match=name):
                list(batches if mid_epoch else loader)
    assert_same(held, want)


class Faulty:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 1:
            raise FileNotFoundError(2, "no such photo")
        return index


def test_the_loaders_exception_takes_its_batchs_place(name):
    with Children() as children:
        server = start_server(children, name, 1, lambda: DataLoader(Faulty()))
        with join(name) as loader:
            batches = iter(loader)
            assert next(batches).item() == 0
            with pytest.raises(FileNotFoundError, match="no such photo") as caught:
                next(batches)
            assert caught.value.errno == 2
            assert [it.item() for it in batches] == [2]
        succeed(server)


class Reusing:
    """It has no length, and writes each batch over the last."""

    def __iter__(self):
        batch = torch.zeros(20_000)
        for _ in range(10):
            yield batch.add_(1)


def test_any_iterable_can_be_served_and_a_new_iterator_ends_the_old(name):
    with Children() as children:
        server = start_server(children, name, 1, Reusing)
        with join(name) as loader:
            with pytest.raises(TypeError, match="no length"):
                len(loader)
            old = iter(loader)
            next(old)
            assert_same(list(loader), [torch.full((20_000,), it + 1.0) for it in range(10)])
            with pytest.raises(RuntimeError, match=r"iter\(\)"):
                next(old)
        succeed(server)


@pytest.mark.parametrize("collate_fn", [None, box])
def test_pinning_is_the_private_copy(name, monkeypatch, collate_fn):
    """With a stand-in for torch's pinned memory, since the tests need no GPU."""
    pinned = set()

    def pin(tensor, kind):
        if tensor.untyped_storage().data_ptr() not in pinned:
            tensor = tensor.clone()
            pinned.add(tensor.untyped_storage().data_ptr())
        return tensor

    def consume():
        monkeypatch.setattr(_accelerator, "available", lambda _: "cpu")
        monkeypatch.setattr(_accelerator, "numbered", lambda device: device)
        monkeypatch.setattr(_accelerator, "pin", pin)
        with join(name, pin_memory=True) as loader:
            got = list(loader)
            assert loader.stats()["copied"] == 20
        assert_same(got, want)
        for batch in got:
            x = batch.x if collate_fn else batch["x"]
            assert x.zero_().untyped_storage().data_ptr() in pinned

    want = list(shuffled(collate_fn=collate_fn))
    with Children() as children:
        server = start_server(children, name, 2, collate_fn=collate_fn)
        succeed(children.start(consume), children.start(consume), server)


def test_a_generator_that_is_used_up_is_an_error(name):
    with Children() as children:
        server = start_server(children, name, 1, lambda: (it for it in range(3)))
        with join(name) as loader:
            assert list(loader) == [0, 1, 2]
            with pytest.raises(RuntimeError, match="generator, which an earlier epoch has used up"):
                list(loader)
            with pytest.raises(AttributeError, match=r"'dataset'.* serve\(\)"):
                _ = loader.dataset
        succeed(server)


def test_a_missing_server_is_named(name):
    with pytest.raises(TimeoutError, match=rf"serve\(loader, '{name}'\)"):
        SharedLoader(name, timeout=0)
