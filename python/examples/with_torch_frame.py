"""Trains pytorch-frame's MLP on the digits as a table, with its loader and then on pinlane."""

import torch
import torch_frame
from common import report
from sklearn.datasets import load_digits
from torch_frame.nn import MLP

import pinlane.torch_frame


def train(loader_class):
    torch.manual_seed(0)
    table = load_digits(as_frame=True).frame
    stypes = dict.fromkeys(table, torch_frame.numerical) | {"target": torch_frame.categorical}
    dataset = torch_frame.data.Dataset(table, stypes, target_col="target").materialize()
    loader = loader_class(dataset, batch_size=64, shuffle=True, num_workers=2)
    model = MLP(32, 10, 2, dataset.col_stats, dataset.tensor_frame.col_names_dict)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for _ in range(2):
        for frame in loader:
            loss = torch.nn.functional.cross_entropy(model(frame), frame.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, loader


if __name__ == "__main__":
    stock_losses, _ = train(torch_frame.data.DataLoader)
    losses, loader = train(pinlane.torch_frame.DataLoader)
    report(stock_losses, losses, loader.stats())
