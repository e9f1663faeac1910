"""A training script that knows nothing of pinlane. It prints the same losses either way.

python unchanged.py
pinlane run unchanged.py
"""

import torch
from torch.utils.data import DataLoader, Dataset


class NoisyLines(Dataset):
    """Images of one bright row, whose number is the label."""

    def __len__(self):
        return 2048

    def __getitem__(self, index):
        image, row = torch.randn(32, 32), index % 32
        image[row] += 1
        return image, row


def main():
    torch.manual_seed(0)
    loader = DataLoader(NoisyLines(), 64, shuffle=True, num_workers=2, persistent_workers=True)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(32 * 32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        for images, rows in loader:
            loss = torch.nn.functional.cross_entropy(model(images), rows)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
