"""The two loaders that every part compares, and the settings that all loaders get."""

import torch

import pinlane.torch

OURS, STOCK = pinlane.torch.DataLoader, torch.utils.data.DataLoader
WORKERS, PREFETCH = 2, 2
