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
