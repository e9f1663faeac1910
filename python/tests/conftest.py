import gc
import multiprocessing
import random
import signal
import uuid

import pytest

pytest.register_assert_rewrite("support")
import support  # noqa: E402, F401  It chooses the start method.

# A shell starts a background job with Ctrl-C ignored, and Python would leave it so.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Each collection would otherwise walk all of torch's objects, and copy them in a forked worker.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture
def rng(request):
    return random.Random(request.param)


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    before = set(multiprocessing.active_children())
    yield
    if set(multiprocessing.active_children()) - before:
        gc.collect()
    assert set(multiprocessing.active_children()) <= before
