"""Trains on the digits under Accelerate, with torch's loader and then on pinlane.

The first epoch skips five batches, as a resumed run would. It also runs under torchrun.
"""

import accelerate
import torch
from common import classifier, digits, report

import pinlane.accelerate
import pinlane.torch


def train(loader_class, prepare, skip_first_batches):
    torch.manual_seed(0)
    accelerator, model = accelerate.Accelerator(cpu=True), classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = loader_class(digits(), batch_size=64, shuffle=True, num_workers=2)
    model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
    losses = []
    for epoch in (skip_first_batches(loader, 5), loader):
        for images, labels in epoch:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    return losses, loader


if __name__ == "__main__":
    stock_losses, _ = train(
        torch.utils.data.DataLoader, accelerate.Accelerator.prepare, accelerate.skip_first_batches
    )
    losses, loader = train(
        pinlane.torch.DataLoader, pinlane.accelerate.prepare, pinlane.accelerate.skip_first_batches
    )
    report(stock_losses, losses, loader.stats())
