"""`Cached`: the same samples as its dataset gives, each made once."""

import collections
import copy
import io
import os
import pickle
import random
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
from PIL import Image
from support import START_METHODS, assert_same, command_for, eventually, mapping_of, on_linux
from torch.utils import data

from pinlane.torch import Cached, DataLoader
from pinlane.torch._cached import borrow_samples

Pair = collections.namedtuple("Pair", "left right")


class Marked(torch.Tensor):
    pass


class Made(data.Dataset):
    """Samples from a function of the index, with a count of the calls in this process."""

    def __init__(self, make, length=40):
        self.make, self.length, self.calls = make, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls += 1
        return self.make(index)


def photo(index):
    pixels = torch.arange(3 * 20 * 30).reshape(20, 30, 3).add(index).to(torch.uint8)
    return {"image": pixels.permute(2, 0, 1), "mask": np.full((1, 4), index), "label": index}


def flip(sample):
    if torch.rand(()) < 0.5:
        sample["image"].neg_()
    return sample


def jpeg(index):
    file = io.BytesIO()
    Image.fromarray(photo(index)["image"].permute(1, 2, 0).numpy()).save(file, "JPEG")
    return Image.open(file)


def epochs(cls, dataset, **options):
    torch.manual_seed(0)
    loader = cls(dataset, 4, shuffle=True, **options)
    return [batch for _ in range(2) for batch in loader]


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (DataLoader, {}),
        (DataLoader, {"num_workers": 2}),
        (data.DataLoader, {"num_workers": 2}),
        *(
            (
                DataLoader,
                {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": it},
            )
            for it in START_METHODS
        ),
    ],
)
def test_batches_are_those_of_the_dataset_and_each_sample_is_missed_once(cls, options):
    cached = Cached(Made(photo))
    assert cached.stats() == {"hits": 0, "misses": 0, "entries": 0, "bytes": 0}
    plain = {**options, "multiprocessing_context": None}
    assert_same(epochs(cls, cached, **options), epochs(data.DataLoader, Made(photo), **plain))
    stats = cached.stats()
    assert (stats["hits"], stats["misses"], stats["entries"]) == (40, 40, 40)
    assert 40 * 1800 < stats["bytes"] < 40 * 2600


def test_a_random_transform_in_place_gives_what_it_gives_without_a_cache():
    got = epochs(DataLoader, Cached(Made(photo), flip), num_workers=2)
    assert_same(got, epochs(data.DataLoader, Made(lambda it: flip(photo(it))), num_workers=2))


@pytest.mark.parametrize("transform", [None, lambda sample: sample])
def test_samples_of_every_kind_and_size_come_back_the_same(transform):
    table = torch.arange(12.0).reshape(3, 4)
    samples = [
        None,
        (table[0], table[1:, ::2], torch.empty(0, 3), torch.tensor(2), torch.ones(1, 2, 2)),
        {1: "key", "big": 2**80, "members": {"a", "b"}, "bytes": b"\0" * 5000},
        Pair(np.float32(1.5), np.array(["text", "more"])),
        [np.asfortranarray(np.eye(3)), np.array([{}, 1], object), float("inf")],
        table.to(torch.bfloat16).as_subclass(Marked),
        [table.to_sparse(), torch.ones(2, requires_grad=True), torch.ones(2).share_memory_()],
        torch.arange(700_000),
        list(range(1000)),
    ]
    cached = Cached(Made(samples.__getitem__, len(samples)), transform)
    for _ in range(2):
        assert_same(list(cached), samples)
    assert cached.stats()["hits"] == len(samples)


def test_an_image_is_kept_decoded():
    cached = Cached(Made(jpeg))
    cached[3].paste(0, (0, 0, 30, 20))
    assert cached[3].tobytes() == jpeg(3).tobytes()
    assert cached.stats()["bytes"] > 1800


def test_a_write_to_a_sample_reaches_neither_the_cache_nor_the_dataset():
    rows, arrays = torch.zeros(4, 3), np.zeros((4, 3))
    cached = Cached(Made(lambda it: (rows[it], arrays[it], Pair(arrays[it], 0))[: 2 + it], 2))
    for index in (0, 1) * 3:
        row, array, *_ = cached[index]
        assert not (row.any() or array.any())
        row += 1
        array += 1
    assert not (rows.any() or arrays.any())


@on_linux
def test_default_collation_reads_the_cache_itself_and_a_collate_fn_gets_copies(monkeypatch):
    cached = Cached(Made(photo))
    subset = data.Subset(cached, [7, 5, 3, 1])
    want = epochs(DataLoader, subset)
    (sample,) = borrow_samples(subset, [1])
    assert sample["label"] == 5 and "SYSV" in mapping_of(sample["image"].data_ptr())

    def collate(samples):
        return data.default_collate([{**it, "image": it["image"].mul_(1)} for it in samples])

    assert_same(epochs(DataLoader, subset, num_workers=1, collate_fn=collate), want)
    monkeypatch.setattr(Cached, "__getitem__", None)
    assert_same(epochs(DataLoader, subset, num_workers=1), want)


def test_a_dataset_that_half_fits_is_half_cached_and_whole():
    dataset = Made(lambda index: torch.full((10_000,), index, dtype=torch.uint8), 200)
    cached = Cached(dataset, memory_limit=1_025_000)
    for _ in range(2):
        assert [int(sample[-1]) for sample in cached] == list(range(200))
    assert cached.stats()["hits"] == 100 and cached.stats()["bytes"] <= 1_025_000


def test_past_the_budget_a_transform_still_gets_a_private_copy():
    table = torch.zeros(100, 10_000)
    cached = Cached(table, lambda row: row.add_(1), memory_limit=1_000_000)
    for _ in range(2):
        assert [float(row[0]) for row in cached] == [1] * 100
    assert 0 < cached.stats()["entries"] < 30 and not table.any()


MODULE_GENERATOR = np.random.default_rng()


def enclosing(generator):
    return lambda _: generator.random() < 0


class Drawing(Made):
    def __init__(self, generator, draw):
        super().__init__(None)
        self.steps, self.draw = [{"generator": generator}], draw

    def __getitem__(self, index):
        return self.draw(self.steps[0]["generator"]) < 0


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (Made(lambda _: torch.rand(()) < 0), "draws from torch's global"),
        (Made(lambda _: random.random() < 0), "draws from random's global"),
        (Made(lambda _: np.random.rand() < 0), "draws from numpy's global"),
        (Made(lambda index: index == 39 and random.random() < 0), "sample 39 draws"),
        (Made(lambda index: index == 38 and np.random.rand() < 0), "sample 38 draws"),
        (Drawing(np.random.default_rng(), lambda it: it.random()), r"steps\[0\]\['generator'\]"),
        (Drawing(torch.Generator(), lambda it: torch.rand((), generator=it)), "draws from dataset"),
        (Made(lambda _: MODULE_GENERATOR.random() < 0), "draws from .*MODULE_GENERATOR"),
        (Made(enclosing(random.Random())), "draws from generator"),
        (Made(lambda _: np.random.default_rng().random(3)), "differs each time"),
        (Made(lambda _: os.urandom(8)), "differs each time"),
        (Made(lambda _, row=torch.zeros(2): row.add_(1)), "differs each time"),  # noqa: B008
        (Made(lambda index: index > 20 and os.urandom(8), 130), "sample 128 differs"),
    ],
)
def test_a_random_dataset_is_refused(dataset, words, name):
    for cached in (Cached(dataset), Cached(dataset, name=name)):
        with pytest.raises(ValueError, match=f"{words}.*into `transform`"):
            list(cached)


def test_the_refusal_comes_out_of_a_loader_and_covers_datasets_that_know_the_epoch():
    with pytest.raises(ValueError, match="into `transform`"):
        epochs(DataLoader, Cached(Made(lambda it: flip(photo(it)))), num_workers=1)
    knows_the_epoch = type("Curriculum", (Made,), {"set_epoch": print})(photo)
    with pytest.raises(ValueError, match=r"dataset\.dataset\.set_epoch"):
        Cached(data.Subset(knows_the_epoch, [0]))


def test_a_dataset_that_seeds_itself_is_accepted_and_few_samples_are_made_twice():
    def seeded(index):
        torch.manual_seed(index)
        return torch.rand(2), np.random.default_rng(index).random()

    dataset = Made(seeded, 200)
    cached = Cached(dataset)
    for _ in range(2):
        assert_same(list(cached), [seeded(index) for index in range(200)])
    assert 1 <= dataset.calls - (200 + 16 + 1) <= 2


def test_a_dataset_whose_batches_are_not_its_samples_is_refused():
    class Doubling(Made):
        def __getitems__(self, indices):
            return [2 * self[index] for index in indices]

    assert Cached(data.Subset(Made(int), [5]))[0] == 5
    with pytest.raises(ValueError, match="__getitems__ gives another sample 5 than"):
        Cached(Doubling(int))[5]


def seeded_by_the_worker(index):
    return np.random.default_rng([torch.initial_seed(), index]).random()


def test_a_dataset_that_follows_its_workers_seed_is_refused_in_the_second_epoch():
    loader = DataLoader(Cached(Made(seeded_by_the_worker)), 4, num_workers=1)
    list(loader)
    with pytest.raises(ValueError, match=r"sample 0 is not the one that was cached.*`transform`"):
        next(iter(loader))


def test_a_dataset_that_is_changed_is_refused_and_one_that_has_lost_its_files_is_not():
    cached = Cached(Made(photo))
    for make in (photo, photo, lambda _: open("no such file")):  # noqa: SIM115
        cached.dataset.make = make
        assert_same(list(cached), [photo(index) for index in range(40)])

    def is_refused():
        try:
            return not list(cached)
        except ValueError as error:
            return "make a new Cached" in str(error)

    cached.dataset.make = lambda index: photo(index + 1)
    eventually(is_refused)
    with pytest.raises(ValueError, match="sample 9 is not the one"):
        cached[9]


def test_a_recheck_leaves_the_generators_alone_and_minds_no_order_of_keys():
    keys = ["a", "b"]
    cached = Cached(Made(lambda index: torch.manual_seed(index) and dict.fromkeys(keys, index)))
    list(cached)
    keys.reverse()
    calls, state = cached.dataset.calls, torch.get_rng_state()
    assert cached[3] == {"a": 3, "b": 3} and cached.dataset.calls == calls + 1
    assert torch.equal(state, torch.get_rng_state())


def test_a_name_is_shared_and_refused_to_another_dataset(name):
    first, second = Cached(Made(photo), name=name), Cached(Made(photo), flip, name=name)
    assert first.dataset.calls == 0
    list(first)
    list(second)
    # It makes 8 samples to compare with the first user's, and rechecks one or two of its hits.
    assert second.dataset.calls in (9, 10) and second.stats()["hits"] == 40
    worker = pickle.loads(pickle.dumps(second))
    list(worker)
    assert worker.dataset.calls <= second.dataset.calls + 2

    with pytest.raises(FileExistsError, match="Made of 41 samples"):
        Cached(Made(photo, 41), name=name)
    other = Cached(Made(lambda index: photo(index + 1)), name=name)
    for _ in range(2):
        with pytest.raises(FileExistsError, match="other samples"):
            other[20]


@pytest.mark.parametrize(
    "make",
    [
        lambda labels: data.TensorDataset(torch.zeros(500, 3), torch.tensor(labels)),
        lambda labels: data.Subset(Made(photo), labels),
        lambda labels: data.Subset(data.StackDataset(range(500), np.array(labels)), range(400)),
        lambda labels: [{"path": "a.jpg", "label": it} for it in labels],
    ],
)
def test_a_dataset_with_one_other_label_is_refused_the_name(make, name):
    labels = [0] * 500
    first, second = (Cached(make(labels.copy()), name=name) for _ in range(2))
    assert_same(first[3], second[3])
    labels[3] = 1
    with pytest.raises(FileExistsError, match="whose numbers in dataset"):
        Cached(make(labels), name=name)


def test_a_deep_copy_whose_dataset_changes_gets_its_own_samples():
    cached = Cached(Made(str))
    list(cached)
    clone = copy.deepcopy(cached)
    clone.dataset.make = float
    assert (clone[1], cached[1]) == (1.0, "1")


def with_a_set(index):
    return photo(index), {"cat", "dog", "bird", "fish"}


def rank(name):
    cached = Cached(Made(with_a_set), name=name)
    assert len(list(cached)) == 40
    print("filled", flush=True)
    sys.stdin.read()


def test_another_programs_samples_are_shared_until_the_last_user_is_killed(name):
    def entries():
        return Cached(Made(with_a_set), name=name).stats()["entries"]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command_for(rank, name), **pipes) as other:
        assert other.stdout.readline().strip() == b"filled"
        cached = Cached(Made(with_a_set), name=name)
        assert_same(cached[5], with_a_set(5))
        assert cached.stats()["hits"] == 1
        del cached
        assert entries() == 40
        other.kill()
    eventually(lambda: entries() == 0)


def test_bad_input_is_refused_and_a_bad_sample_spoils_only_itself(name):
    with pytest.raises(TypeError, match="map-style"):
        Cached(data.ChainDataset([]))
    with pytest.raises(TypeError, match="transform must be callable"):
        Cached([0], "flip")
    with pytest.raises(ValueError, match="memory_limit"):
        Cached([0], memory_limit=0)
    with pytest.raises(ValueError, match="empty"):
        Cached([0], name="")
    cached = Cached(Made(lambda it: 1 // it, 3), name=name)
    assert cached[-2] == 1
    with pytest.raises(ZeroDivisionError):
        cached[0]
    with pytest.raises(IndexError, match="index 3 is out of range for 3"):
        cached[3]
    with pytest.raises(TypeError, match="sample 0 must be picklable"):
        Cached([lambda: 0])[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_that_expects_only_the_image_gets_a_hint(workers):
    cached = Cached([(torch.zeros(2), 1)], transform=torch.neg)
    with pytest.raises(TypeError) as caught:
        list(DataLoader(cached, num_workers=workers))
    assert "the whole sample, which is a tuple" in "".join(traceback.format_exception(caught.value))


def test_an_attribute_of_the_wrapped_dataset_is_pointed_to():
    cached = Cached(torch.utils.data.TensorDataset(torch.zeros(2)))
    with pytest.raises(AttributeError, match=r"use \.dataset\.tensors"):
        _ = cached.tensors
    with pytest.raises(AttributeError, match=r"has no attribute 'classes'$"):
        _ = cached.classes
