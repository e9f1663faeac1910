import gc
import multiprocessing
import random
import signal
import sys
import uuid

import pytest

pytest.register_assert_rewrite("support")
# A shell starts a background job with Ctrl-C ignored, and Python would leave it so.
signal.signal(signal.SIGINT, signal.default_int_handler)
# From Python 3.14 on the default is forkserver, where each worker would import torch again. The
# tests that are about start methods name theirs.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork")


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
