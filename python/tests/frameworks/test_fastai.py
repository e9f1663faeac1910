import copy
import functools
import multiprocessing
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from common import classifier
from comparing import carried, run_example
from digit_block import IMAGES, digit_loaders
from fastai.callback.data import WeightedDL
from fastai.data.all import (
    DataLoader,
    DataLoaders,
    TensorImage,
    TfmdDL,
    Transform,
    set_seed,
)
from fastai.distributed import DistributedDL
from fastai.learner import Learner
from fastai.tabular.all import TabularDataLoaders
from sklearn.datasets import load_wine
from support import assert_same, in_arena

from pinlane.fastai import attach


def stock(dls, **options):
    return dls


class Holding(Transform):
    """Stands for a transform with state on a GPU. torch's `meta` device is on every machine."""

    def __init__(self, state):
        self.tables = {"mean": state}

    def encodes(self, item):
        return item - self.tables["mean"].cpu()


def test_the_example_has_the_stock_losses():
    assert run_example("with_fastai") == 1


def test_training_and_predictions_equal_the_stock_loaders():
    def run(attach):
        learn = Learner(attach(digit_loaders()), classifier())
        learn.fit(2)
        test_dl = learn.dls.test_dl(range(200, 240))
        predictions = [learn.get_preds(), learn.get_preds(0), learn.get_preds(dl=test_dl)[0]]
        return [learn.recorder.losses, predictions, learn.predict(7)[2], torch.rand(1)], learn.dls

    results, dls = run(attach)
    assert_same(results, run(stock)[0])
    assert [carried(dl.stats()) for dl in dls] == [2 * 4 + 4, 2 * 2 + 2 + 2]


def tabular():
    table = load_wine(as_frame=True).frame
    return TabularDataLoaders.from_df(table, y_names="target", bs=32, num_workers=2).train


@pytest.mark.parametrize(
    "make",
    [
        lambda: digit_loaders().train,
        lambda: DataLoader(IMAGES[:40], bs=16, shuffle=True, num_workers=3),
        lambda: DataLoader(IMAGES[:5], bs=None, num_workers=2, persistent_workers=True),
        lambda: WeightedDL(IMAGES[:40], 16, wgts=range(40), shuffle=True, num_workers=2),
        tabular,
    ],
    ids=["block", "plain", "unbatched", "weighted", "tabular"],
)
def test_each_kind_of_loader_keeps_its_class_and_gives_the_stock_batches(make):
    def run(attach):
        set_seed(0)
        dl = attach(make())
        return [type(dl), list(dl), dl.one_batch(), list(dl.new())], dl

    results, dl = run(attach)
    assert_same(results, run(stock)[0])
    assert carried(dl.stats()) == 2 * len(dl)


def test_batches_lie_in_the_arena_and_other_loaders_stay_stock():
    ours, other = (TfmdDL(TensorImage(IMAGES[:8]), 4, num_workers=1) for _ in range(2))
    assert attach(ours) is ours
    assert [in_arena(batch) for dl in (ours, other) for batch in dl] == [True, True, False, False]
    assert not any(map(in_arena, other.new()))


def test_a_distributed_wrapper_stays_on_pinlane(monkeypatch):
    # fastai broadcasts the indices through CUDA only.
    monkeypatch.setattr(DistributedDL, "_broadcast", lambda self, indices, rank: indices)
    dl = attach(DataLoader(range(8), bs=2, num_workers=2))
    assert [batch.tolist() for batch in DistributedDL(dl, 1, 2)] == [[4, 5], [6, 7]]
    assert carried(dl.stats()) == 2


def test_a_copy_is_attached_and_counts_for_itself():
    dls = attach(digit_loaders())
    twin = copy.deepcopy(dls)
    assert len(list(twin.train)) == carried(twin.train.stats()) == 4
    assert dls.train.stats()["batches"] == 0


def test_an_export_loads_without_pinlane_and_a_pickle_brings_it_back(tmp_path):
    learn = Learner(attach(digit_loaders()), classifier(), path=tmp_path)
    learn.export()
    (tmp_path / "dls.pkl").write_bytes(pickle.dumps(learn.dls))
    assert b"pinlane" not in (tmp_path / "export.pkl").read_bytes()
    script = """
import pickle, sys, torch
sys.modules["pinlane"] = None
from fastai.learner import load_learner
learn = load_learner("export.pkl")
torch.manual_seed(0)
with learn.no_bar():
    print(learn.get_preds(dl=learn.dls.test_dl([500]))[0].tolist())
del sys.modules["pinlane"]
dl = pickle.load(open("dls.pkl", "rb")).train
print(len(list(dl)), dict(dl.stats()["routes"]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    torch.manual_seed(0)
    expected = learn.get_preds(dl=learn.dls.test_dl([500]))[0]
    assert output.splitlines() == [str(expected.tolist()), "4 {'shared': 4}"]
    assert carried(learn.dls.valid.stats()) == 1


def test_a_learner_trains_under_spawn_and_after_batch_is_never_pickled():
    def run(attach):
        dls, lock = digit_loaders(), threading.Lock()
        # The lock stands for CUDA storage: sending `after_batch` to a worker would raise.
        dls.train.after_batch.add(Transform(lambda tensor: lock and tensor))
        # Each spawned worker takes seconds to import fastai.
        dls.valid = dls.valid.new(num_workers=0)
        learn = Learner(attach(dls), classifier())
        learn.fit(1)
        return learn.recorder.losses, dls

    losses, dls = run(functools.partial(attach, multiprocessing_context="spawn"))
    assert_same(losses, run(stock)[0])
    assert carried(dls.train.stats()) == 4


@pytest.mark.parametrize("state", [threading.Lock(), lambda: 0], ids=["handle", "lambda"])
def test_state_that_cannot_be_spawned_is_named_with_the_cure(state):
    dl = TfmdDL(IMAGES, num_workers=2, after_item=Holding(state), after_batch=lambda batch: batch)
    attach(dl, multiprocessing_context=multiprocessing.get_context("spawn"))
    with pytest.raises((TypeError, pickle.PicklingError)) as caught:
        next(iter(dl))
    assert "The cause is dl.after_item.holding.tables['mean']. Create it in" in str(caught.value)
    assert len(dl.after_batch.fs) == 1


def test_device_state_that_a_forked_worker_uses_is_named_with_the_cure():
    transform = Holding(torch.zeros(1, device="meta"))
    dl = TfmdDL(IMAGES, num_workers=2, after_item=transform)
    with pytest.raises(RuntimeError) as caught:
        list(attach(dl, multiprocessing_context="fork"))
    assert "dl.after_item.holding.tables['mean'] is on meta, which a fork" in str(caught.value)
    assert 'attach with multiprocessing_context="spawn"' in str(caught.value)
    assert multiprocessing.active_children() == []


def test_the_consumer_moves_the_batch_to_the_device():
    dl = attach(TfmdDL(IMAGES[:8], 4, num_workers=2, device="meta"))
    assert [batch.device.type for batch in dl] == ["meta", "meta"]
    assert dl.stats()["bytes"] == IMAGES[:8].nbytes


def test_device_state_that_no_worker_uses_does_no_harm():
    dl = attach(TfmdDL(IMAGES[:8], 4, num_workers=2), multiprocessing_context="fork")
    dl.unused = torch.zeros(1, device="meta")
    assert len(list(dl)) == 2


def test_an_error_in_a_worker_does_not_blame_after_batch():
    after_batch = Holding(torch.zeros(1, device="meta"))
    dl = TfmdDL(IMAGES, num_workers=1, after_item=Holding(torch.ones(3)), after_batch=after_batch)
    with pytest.raises(RuntimeError, match="must match the size") as caught:
        list(attach(dl))
    assert "forked worker" not in str(caught.value)


def test_workers_stop_when_the_loop_is_left():
    dl = attach(DataLoader(IMAGES, bs=4, num_workers=2, persistent_workers=True))
    for _ in dl:
        assert len(multiprocessing.active_children()) == 2
        break
    assert multiprocessing.active_children() == []


def test_bad_arguments_attach_nothing():
    ours = DataLoader(IMAGES)
    with pytest.raises(TypeError, match=r"use pinlane\.torch\.DataLoader"):
        attach(DataLoaders(ours, torch.utils.data.DataLoader(IMAGES)))
    with pytest.raises(ValueError, match="multiprocessing_context must be one of"):
        attach(ours, multiprocessing_context="thread")
    with pytest.raises(ValueError, match="backing must be one of"):
        attach(ours, backing="disk")
    assert not hasattr(ours, "stats")
