"""Trains on the digits with a loader on each rank: torch's, and then pinlane's.

torchrun --standalone --nproc-per-node 2 with_torchrun.py
"""

import torch
import torch.distributed as dist
from common import classifier, digits, report
from torch.utils.data import DistributedSampler, TensorDataset

import pinlane.torch


def train(loader_class):
    torch.manual_seed(0)
    images, labels = digits().tensors
    # DistributedSampler would repeat samples to give each rank as many.
    count = len(labels) - len(labels) % dist.get_world_size()
    dataset = TensorDataset(images[:count], labels[:count], torch.arange(count))
    sampler = DistributedSampler(dataset)
    loader = loader_class(dataset, batch_size=32, sampler=sampler, num_workers=2)
    model = torch.nn.parallel.DistributedDataParallel(classifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        seen = torch.zeros(count)
        for batch, targets, numbers in loader:
            loss = torch.nn.functional.cross_entropy(model(batch), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            seen += numbers.bincount(minlength=count)
        dist.all_reduce(seen)
        assert (seen == 1).all(), "the ranks together must see each sample once"
    return losses, loader


def main():
    stock_losses, _ = train(torch.utils.data.DataLoader)
    losses, loader = train(pinlane.torch.DataLoader)
    report(stock_losses, losses, loader.stats())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
