"""Trains on the digits with Lightning's Trainer and with Fabric, on torch's loader and pinlane.

Under torchrun, Lightning rebuilds each loader around a DistributedSampler.
"""

import os

import lightning
import torch
from common import classifier, digits, report

import pinlane.torch

RANKS = int(os.environ.get("WORLD_SIZE", 1))
HARDWARE = {"accelerator": "cpu", "devices": RANKS, "strategy": "ddp" if RANKS > 1 else "auto"}
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = classifier(), []

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def with_trainer(loader):
    module, trainer = Digits(), lightning.Trainer(max_epochs=2, **HARDWARE, **QUIET)
    trainer.fit(module, loader)
    return module.losses, trainer.train_dataloader


def with_fabric(loader):
    module, fabric = Digits(), lightning.Fabric(**HARDWARE)
    fabric.launch()
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    loader = fabric.setup_dataloaders(loader)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(model.training_step(batch))
            optimizer.step()
    return module.losses, loader


def train(run, loader_class):
    lightning.seed_everything(0, verbose=False)
    return run(loader_class(digits(), batch_size=64, shuffle=True, num_workers=2))


if __name__ == "__main__":
    for run in (with_trainer, with_fabric):
        stock_losses, _ = train(run, torch.utils.data.DataLoader)
        losses, loader = train(run, pinlane.torch.DataLoader)
        report(stock_losses, losses, loader.stats())
