"""Lightning in one process. It rebuilds loaders only with several, in `on_each_rank.py`."""

import contextlib
import multiprocessing

import lightning
import pytest
import torch
from common import digits
from comparing import carried, run_example
from with_lightning import HARDWARE, QUIET, Digits

from pinlane.torch import DataLoader


class Watched(Digits):
    def __init__(self, on_step=lambda module: None):
        super().__init__()
        self.on_step, self.workers = on_step, set()

    def on_train_batch_end(self, *_):
        self.workers.update(multiprocessing.active_children())
        self.on_step(self)

    def predict_step(self, batch):
        return self.model(batch[0])


def test_the_example_has_the_stock_losses():
    assert run_example("with_lightning") == 2


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_workers_stop_at_teardown(persistent, fails):
    loader = DataLoader(digits(), 64, num_workers=2, persistent_workers=persistent)
    module = Watched(lambda module: 1 / (not fails))
    trainer = lightning.Trainer(max_steps=3, **HARDWARE, **QUIET)
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        trainer.fit(module, loader)
    assert [worker.exitcode for worker in module.workers] == [0, 0]


def test_prediction_rebuilds_the_loader_on_pinlane():
    module, trainer = Watched(), lightning.Trainer(**HARDWARE, **QUIET)
    stock = trainer.predict(module, torch.utils.data.DataLoader(digits(), 512))
    loader = DataLoader(digits(), 512, num_workers=2)
    assert torch.equal(torch.cat(trainer.predict(module, loader)), torch.cat(stock))
    assert trainer.predict_dataloaders is not loader
    assert carried(trainer.predict_dataloaders.stats()) == 4


class Validated(Digits):
    def validation_step(self, batch):
        pass


# An epoch has four steps. For each moment: its step, and what the saver and the Trainer are given.
CHECKPOINTS = {
    "in mid-epoch": (3, {"every_n_train_steps": 3}, {"max_epochs": 3}),
    "sharded, in mid-epoch": (6, {"every_n_train_steps": 6}, {"max_epochs": 3}),
    "sharded, at the last batch": (8, {"every_n_train_steps": 8}, {"max_epochs": 3}),
    "at the last batch": (4, {"every_n_train_steps": 4}, {"max_epochs": 3}),
    "after validation": (4, {"save_on_train_epoch_end": False}, {"max_epochs": 3}),
    "after the epoch": (4, {"save_on_train_epoch_end": True}, {"max_steps": 12}),
    "after the epoch, counting epochs": (4, {"save_on_train_epoch_end": True}, {"max_epochs": 3}),
}


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("moment", CHECKPOINTS)
def test_a_checkpoint_resumes_a_stateful_loader(moment, workers, persistent, tmp_path):
    step, saving, limit = CHECKPOINTS[moment]
    dataset = torch.utils.data.Subset(digits(), range(64))

    def run(seed, checkpoint=None):
        generator = torch.Generator().manual_seed(seed)
        options = {"num_workers": workers, "persistent_workers": persistent, "stateful": True}
        if moment.startswith("sharded"):
            options["sampler"] = torch.utils.data.DistributedSampler(dataset, 1, 0)
        else:
            options["shuffle"] = True
        loader = DataLoader(dataset, 16, generator=generator, **options)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving
        )
        module, settings = Validated(), QUIET | {"enable_checkpointing": True}
        trainer = lightning.Trainer(callbacks=saver, **limit, **HARDWARE, **settings)
        trainer.fit(module, loader, DataLoader(dataset, 64), ckpt_path=checkpoint)
        return module.losses, trainer.current_epoch

    losses, epochs = run(0)
    assert run(1, tmp_path / f"{step}.ckpt") == (losses[step:], epochs)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, int(batch)))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Stream(torch.utils.data.IterableDataset):
    """The second worker's shard is the longer one."""

    def __init__(self):
        self.place = self.epoch = 0

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        own = ([0], [1, 2, 3])[info.id] if info else range(4)
        while self.place < len(own):
            self.place += 1
            yield 10 * self.epoch + own[self.place - 1]
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.place, self.epoch = state["place"], state["epoch"]


class SizedStream(Stream):
    def __len__(self):
        return 4


# For each case: the dataset, the loader's options and the Trainer's. An epoch has four steps.
COUNTING = {
    "unsized": (Stream, {}, {}),
    "unsized, with workers": (Stream, {"num_workers": 2, "persistent_workers": True}, {}),
    "uneven shards": (SizedStream, {"num_workers": 2}, {}),
    "limited": (lambda: range(9), {"shuffle": True}, {"limit_train_batches": 4}),
}


@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__`")
@pytest.mark.parametrize("case", COUNTING)
def test_a_resume_is_exact_however_lightning_counts(case, tmp_path):
    make, options, limit = COUNTING[case]

    def run(seed, checkpoint=None):
        torch.manual_seed(seed)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / str(seed), "{step}", save_top_k=-1, every_n_train_steps=1
        )
        module, settings = Recorder(), QUIET | {"enable_checkpointing": True}
        trainer = lightning.Trainer(callbacks=saver, max_epochs=3, **limit, **HARDWARE, **settings)
        trainer.fit(
            module, DataLoader(make(), None, stateful=True, **options), ckpt_path=checkpoint
        )
        return module.seen

    seen = run(0)
    for step in (3, 4, 5):
        assert run(step, tmp_path / "0" / f"step={step}.ckpt") == seen[step:], f"step {step}"


def test_a_rebuilt_subclass_keeps_options_that_it_takes_as_kwargs():
    class Own(DataLoader):
        def __init__(self, dataset, **kwargs):
            super().__init__(dataset, on_worker_death="respawn", **kwargs)

    loader = Own(digits(), batch_size=512, stateful=True, seeding="batch")
    trainer = lightning.Trainer(**HARDWARE, **QUIET)
    trainer.predict(Watched(), loader)
    assert trainer.predict_dataloaders is not loader
    assert trainer.predict_dataloaders._pinlane.options == loader._pinlane.options
