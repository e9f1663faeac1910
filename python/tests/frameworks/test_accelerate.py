import pickle

import accelerate
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from comparing import OPTIONS, Counting, carried, numbers, options_of, run_example
from torch.utils.data import BatchSampler, RandomSampler

from pinlane.accelerate import prepare, skip_first_batches
from pinlane.torch import DataLoader

ROWS = range(40)
LOADERS = {
    "shuffled": lambda: {"dataset": ROWS, "batch_size": 6, "shuffle": True},
    "persistent": lambda: LOADERS["shuffled"]() | {"persistent_workers": True, "drop_last": True},
    "batch sampler": lambda: {
        "dataset": ROWS,
        "batch_sampler": BatchSampler(RandomSampler(ROWS), 6, False),
    },
    "iterable": lambda: {"dataset": Counting(), "batch_size": 6},
}


def accelerator_with(**config):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))


def shuffled(**options):
    return DataLoader(num_workers=2, **LOADERS["shuffled"](), **options)


def test_the_example_has_the_stock_losses():
    assert run_example("with_accelerate") == 1


def test_accelerate_alone_bypasses_pinlane():
    loader = shuffled()
    assert len(list(accelerator_with().prepare(loader))) == 7
    assert loader.stats()["batches"] == 0


@pytest.mark.parametrize(
    ("kind", "config"),
    [(kind, {}) for kind in LOADERS]
    + [
        ("shuffled", {"use_seedable_sampler": True, "data_seed": 3}),
        ("shuffled", {"dispatch_batches": True}),
        ("iterable", {"dispatch_batches": False}),
    ],
)
def test_prepared_and_skipping_loaders_give_the_stock_batches(kind, config):
    def run(loader_class, prepare, skip, **options):
        torch.manual_seed(0)
        original = loader_class(num_workers=2, **LOADERS[kind](), **options)
        loader = prepare(accelerator_with(**config), original)
        epochs = [numbers(loader), numbers(rest := skip(loader, 2)), numbers(loader)]
        return (epochs, torch.rand(1).item()), (original, loader, rest)

    stock, _ = run(torch.utils.data.DataLoader, Accelerator.prepare, accelerate.skip_first_batches)
    ours, loaders = run(DataLoader, prepare, skip_first_batches, **OPTIONS)
    assert ours == stock
    # Accelerate reads the batches of a stream that it skips.
    made = sum(map(len, ours[0])) + 2 * (kind == "iterable")
    for loader in loaders:
        assert (carried(loader.stats()), options_of(loader)) == (made, OPTIONS)


@pytest.mark.parametrize("kind", ["batch sampler", "iterable"])
def test_a_loader_that_was_not_prepared_skips_on_pinlane(kind):
    def run(loader_class, skip):
        torch.manual_seed(0)
        rest = skip(loader_class(num_workers=2, **LOADERS[kind]()), 2)
        return numbers(rest), rest

    batches, rest = run(DataLoader, skip_first_batches)
    assert batches == run(torch.utils.data.DataLoader, accelerate.skip_first_batches)[0]
    assert carried(rest.stats()) >= len(batches) > 0


def test_other_objects_are_prepared_as_accelerate_prepares_them():
    accelerator, model = accelerator_with(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    objects = (torch.utils.data.DataLoader(ROWS), optimizer, shuffled(), "text")
    stock, optimizer, ours, text = prepare(
        accelerator, *objects, device_placement=[True, True, False, True]
    )
    assert not isinstance(stock, DataLoader)
    assert not isinstance(skip_first_batches(stock, 1), DataLoader)
    assert isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer) and text == "text"
    assert isinstance(ours, DataLoader) and ours.device is None
    assert prepare(accelerator, ours) is ours
    assert not isinstance(accelerator.prepare(shuffled()), DataLoader)


def test_a_prepared_loader_pickles():
    loader = pickle.loads(pickle.dumps(prepare(accelerator_with(), shuffled(**OPTIONS))))
    assert (len(list(loader)), carried(loader.stats()), options_of(loader)) == (7, 7, OPTIONS)


def test_a_back_end_that_builds_its_own_loaders_is_refused(monkeypatch):
    monkeypatch.setattr(Accelerator, "_prepare_one", lambda self, obj, **options: list(obj))
    with pytest.raises(TypeError, match="builds loaders of its own"):
        prepare(accelerator_with(), DataLoader(ROWS))


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"stateful": True}, {}),
        ({}, {"use_stateful_dataloader": True}),
        ({"stateful": True}, {"dispatch_batches": True}),
        ({"stateful": True}, {"use_seedable_sampler": True, "data_seed": 3}),
    ],
)
@pytest.mark.parametrize("stop", [0, 5, 6])
def test_save_state_resumes_a_stateful_loader(tmp_path, options, config, stop):
    def start(seed):
        torch.manual_seed(seed)
        accelerator = accelerator_with(**config)
        return accelerator, prepare(accelerator, shuffled(**options))

    accelerator, loader = start(0)
    list(loader)
    batches = iter(loader)
    for _ in range(stop + 1):
        next(batches)
    accelerator.save_state(tmp_path)
    rest = [numbers(batches) or numbers(loader), numbers(loader)]

    accelerator, loader = start(1)
    accelerator.load_state(tmp_path)
    loader.set_epoch(1 if stop < 6 else 2)
    assert [numbers(loader), numbers(loader)] == rest
    assert carried(loader.stats()) == sum(map(len, rest))
