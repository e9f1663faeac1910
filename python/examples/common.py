"""What the examples share: scikit-learn's digits, a small model, and the comparison."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def digits():
    """1,797 images of 1 x 8 x 8 pixels, with their labels."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    return TensorDataset(images, torch.tensor(data.target))


def classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def report(stock_losses, losses, stats):
    """Fails unless both runs had the same losses, and every batch came through an arena."""
    assert losses == stock_losses, f"the losses differ:\n{losses}\n{stock_losses}"
    assert sum(stats["routes"].values()) == len(losses), stats
    print(
        f"{len(losses)} steps, loss {losses[0]:.3f} to {losses[-1]:.3f}, equal to the stock "
        f"loader's; {stats['bytes']} bytes came by {dict(stats['routes'])}"
    )
