"""Neither an interrupt nor a second thread loses a batch, and no epoch ends early in silence."""

import contextlib
import functools
import gc
import itertools
import random
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from interrupting import END, Preempted, next_or_interrupt
from sources import Counter, Made, augmented
from support import assert_same, in_fork, in_new_process, on_linux

from pinlane._interrupts import ignoring
from pinlane.torch import DataLoader


class Listed:
    """A sampler of the user's own, which cannot be drawn again."""

    def __iter__(self):
        yield from range(5, -1, -1)


LOADERS = {
    "shuffled": lambda: {"dataset": range(6), "shuffle": True},
    "seeded by batch": lambda: {"dataset": Made(6, augmented), "seeding": "batch"},
    "own generator": lambda: {"dataset": range(6), "shuffle": True, "generator": torch.Generator()},
    "own sampler": lambda: {"dataset": range(6), "sampler": Listed()},
    "stream": lambda: {"dataset": Counter(6)},
    "pickled": lambda: {"dataset": range(6), "collate_fn": set},
}


def make(kind, **options):
    torch.manual_seed(0)
    return DataLoader(batch_size=2, **LOADERS[kind](), **options)


def interrupted_once(batches, call, line, error):
    """The batches before the interrupt, or `None` if that call has fewer lines."""
    head = list(itertools.islice(batches, call))
    with contextlib.suppress(error):
        next_or_interrupt(batches, line, error)
        return None
    return head


@pytest.mark.parametrize("error", [KeyboardInterrupt, Preempted])
@pytest.mark.parametrize("kind", LOADERS)
def test_an_interrupt_at_any_line_loses_nothing_without_workers(kind, error):
    # The checkpoint is tried for one kind of exception, and the plain loader for the other.
    stateful = error is Preempted
    want = list(make(kind))
    stride = (1 + 3 * stateful) * (1 + 2 * (kind == "seeded by batch"))
    for call in (0, 1, 3):
        for line in itertools.count(0, stride):
            loader = make(kind, stateful=stateful)
            batches = iter(loader)
            if (head := interrupted_once(batches, call, line, error)) is None:
                break
            state = stateful and loader.state_dict()
            assert_same(head + list(batches), want, f"call {call}, line {line}")
            if state:
                resumed = make(kind, stateful=True)
                resumed.load_state_dict(state)
                assert_same(head + list(resumed), want, f"resumed, call {call}, line {line}")
        assert line > 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, Preempted])
@pytest.mark.parametrize("collate_fn", [None, set])
def test_an_interrupt_at_any_line_loses_nothing_with_workers(collate_fn, error):
    def make(workers):
        torch.manual_seed(0)
        options = {"num_workers": workers, "collate_fn": collate_fn, "stateful": True}
        return DataLoader(range(400), 2, shuffle=True, **options)

    want, loader, got, interrupts = list(make(0)), make(2), [], 0
    batches, lines = iter(loader), itertools.cycle(range(149))
    while not got or got[-1] is not END:
        try:
            got.append(next_or_interrupt(batches, next(lines), error))
        except error:
            interrupts += 1
            assert loader.state_dict()["progress"]["delivered"] == len(got)
    assert_same(got[:-1], want)
    assert interrupts > 50


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def read_under_signals(options):
    """Reads epochs until 500 interrupts have struck, however fast or slow the machine is."""
    armed, caught = [], 0

    def handler(number, frame):
        if armed:
            raise armed.pop()

    # The collector would run other objects' callbacks, in which Python drops an exception.
    gc.disable()
    signal.signal(signal.SIGALRM, handler)
    while caught < 500:
        batches, got, is_read = iter(DataLoader(range(1000), 1, **options)), [], False
        while not is_read:
            try:
                armed.append(Preempted)
                signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5, -2))
                # One native call takes and stores, so the test cannot lose a batch itself.
                got.extend(itertools.islice(batches, 1000 - len(got)))
                is_read = armed.pop()
            except Preempted:
                caught += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert torch.cat(got + list(batches)).tolist() == list(range(1000))


@on_linux
@pytest.mark.parametrize("options", [{}, {"seeding": "batch"}, {"num_workers": 2}], ids=str)
def test_real_signals_lose_nothing(options):
    in_new_process(read_under_signals, options)


def preempt(number, frame):
    raise Preempted


def preempt_tidily(number, frame, error=Preempted):
    del number, frame
    raise error


def preempt_after_a_walk(number, frame):
    while frame:
        frame = frame.f_back
    raise Preempted


def preempt_once(number, frame):
    del frame
    signal.signal(number, signal.SIG_DFL)
    raise Preempted


class TidyHandler:
    def __call__(self, *arguments):
        del arguments
        raise Preempted


class Signals:
    """Raises a signal from native code, so that the handler's caller is whoever called `len`."""

    __len__ = staticmethod(functools.partial(signal.raise_signal, signal.SIGTERM))


HANDLERS = [preempt, preempt_tidily, preempt_after_a_walk, preempt_once]


@pytest.mark.parametrize("place", [len, np.random.shuffle], ids=["python", "cython"])
@pytest.mark.parametrize("handler", [*HANDLERS, functools.partial(preempt_tidily), TidyHandler()])
def test_any_handler_is_recognised_wherever_it_runs(handler, place):
    hits = [Signals()]

    def visit(index):
        return place(hits.pop()) if index == 1 and hits else index

    with handling(signal.SIGTERM, handler):
        batches, got = iter(DataLoader(Made(3, visit), None)), []
        with pytest.raises(Preempted):
            got.extend(batches)
    assert got + list(batches) == [0, 1, 2]


def test_a_decorator_that_a_handler_shares_does_not_make_an_error_an_interrupt():
    def logged(function):
        def wrapper(*arguments):
            arguments = list(arguments)
            return function(*arguments)

        return wrapper

    with handling(signal.SIGTERM, logged(preempt)):
        batches = iter(DataLoader(Made(2, logged(lambda index: 1 // index)), None))
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert list(batches) == [1]


def test_a_handler_is_never_printed():
    class Unprintable(TidyHandler):
        __repr__ = None

    with handling(signal.SIGTERM, Unprintable()):
        got = list(DataLoader(range(2), None))
        # Python 3.10 itself prints the handler that it replaces.
        del Unprintable.__repr__
    assert got == [0, 1]


def test_an_ignored_exception_keeps_no_batch():
    def poll(batch):
        with ignoring(TimeoutError):
            raise TimeoutError
        return weakref.ref(batch)

    gc.disable()
    try:
        batch = poll(np.zeros(1))
        assert batch() is None
    finally:
        gc.enable()


def fail_tidily(index):
    del index
    raise ZeroDivisionError


@on_linux
@pytest.mark.parametrize("error", [KeyboardInterrupt, Preempted])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_batchs_error_and_an_interrupt_do_not_hide_each_other(workers, error):
    def count_errors():
        batches = iter(DataLoader(Made(1000, fail_tidily), None, num_workers=workers))
        errors = 0
        for line in range(500):
            try:
                next_or_interrupt(batches, line, error)
            except ZeroDivisionError:
                errors += 1
            except error:
                pass
        return errors, batches._num_yielded

    # A trace function that raises inside `except` leaves its thread in that exception for good.
    errors, delivered = in_fork(count_errors)
    assert 0 < errors == delivered < 500


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_epoch_whose_sampler_was_killed_is_not_complete(error, workers):
    def make(fails_at):
        class Fragile:
            def __iter__(self):
                for index in range(12):
                    if index == fails_at:
                        raise error
                    yield index

        return DataLoader(range(12), 2, sampler=Fragile(), num_workers=workers, stateful=True)

    loader, resumed, got = make(9), make(None), []
    batches = iter(loader)
    with pytest.raises(error):
        got.extend(batches)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"{error.__name__} ended the sampler \(Fragile\)"):
            got.extend(batches)
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(got + list(resumed)).tolist() == list(range(12))


@pytest.mark.parametrize("stateful", [False, True])
def test_a_stream_that_was_killed_goes_on_from_its_state_or_raises(stateful):
    hits = [KeyboardInterrupt]

    def visit(index):
        if index == 3 and hits:
            raise hits.pop()
        return index

    batches, got = iter(DataLoader(Counter(6, visit), 2, stateful=stateful)), []
    with pytest.raises(KeyboardInterrupt):
        got.extend(batches)
    if stateful:
        assert torch.cat(got + list(batches)).tolist() == list(range(6))
    else:
        with pytest.raises(RuntimeError, match="the epoch is not complete"):
            next(batches)


def test_an_interrupted_iter_keeps_the_loaded_state():
    hits = []

    class Slow:
        def __iter__(self):
            if hits:
                raise hits.pop()
            return iter(range(4))

    loader = DataLoader(range(4), None, sampler=Slow(), stateful=True)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    hits.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        iter(loader)
    assert list(loader) == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_share_an_iterator(workers):
    batches = iter(DataLoader(range(2000), 4, shuffle=True, num_workers=workers))
    shares = [[] for _ in range(4)]
    threads = [threading.Thread(target=share.extend, args=(batches,)) for share in shares]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert sorted(torch.cat([it for share in shares for it in share]).tolist()) == list(range(2000))


def test_next_inside_next_is_refused():
    batches = iter(DataLoader(Made(2, lambda index: index or next(batches)), None))
    with pytest.raises(RuntimeError, match=r"inside next\(\)"):
        next(batches)
    assert list(batches) == [1]


def stop_at_five(items):
    return next(iter(())) if 5 in items else items


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("culprit", ["dataset", "collate_fn"])
def test_a_stray_stop_iteration_names_its_indices(culprit, workers):
    dataset = Made(8, lambda index: stop_at_five([index])[0]) if culprit == "dataset" else range(8)
    collate_fn = stop_at_five if culprit == "collate_fn" else list
    batches, got = iter(DataLoader(dataset, 2, num_workers=workers, collate_fn=collate_fn)), []
    with pytest.raises(RuntimeError, match=r"raised StopIteration.*indices \[4, 5\]"):
        got.extend(batches)
    assert got + list(batches) == [[0, 1], [2, 3], [6, 7]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_does_not_end_a_stream(workers):
    with pytest.raises(RuntimeError, match="collate_fn raised StopIteration"):
        list(DataLoader(Counter(8), 2, num_workers=workers, collate_fn=stop_at_five))
