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


def test_a_checkpoint_resumes_a_stateful_loader_mid_epoch(tmp_path):
    path = tmp_path / "step-3.ckpt"

    def run(seed, checkpoint=None):
        torch.manual_seed(seed)
        loader = DataLoader(digits(), 256, shuffle=True, num_workers=2, stateful=True)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "step-{step}", every_n_train_steps=3, save_top_k=-1
        )
        saver.auto_insert_metric_name = False
        module, settings = Digits(), QUIET | {"enable_checkpointing": True}
        trainer = lightning.Trainer(max_epochs=2, callbacks=saver, **HARDWARE, **settings)
        trainer.fit(module, loader, ckpt_path=checkpoint)
        return module.losses

    assert run(0)[3:] == run(1, path)
