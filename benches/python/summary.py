"""The figures that the README leads with: real jobs, and those that transport bounds."""

from statistics import median
from typing import NamedTuple

from report import short, table
from turns import Rates

# What each part calls a figure, and what a reader is told.
GROUPS = {
    "Real jobs": {
        "jpeg": "Photos, decoded and resized",
        "cache+crop": "Photos from the cache, cropped and flipped",
        "training": "Training a small CNN (images/s)",
        "training+cache": "The same with the cache (images/s)",
        "detection": "Detection",
        "text": "Tokenised text, padded",
        "tensors": "TensorDataset",
        "tensors+no_workers": "TensorDataset, no workers",
        "trainers": "4 trainers on the same photos (for each)",
        "queue": "A queue of 38.5 MB tensors",
    },
    "Samples that cost nothing to make": {
        "images_u8": "Images, 38.5 MB a batch",
        "tokens": "Tokens, 393 kB a batch",
        "tiny": "Tiny batches, 576 bytes",
    },
}


class Line(NamedTuple):
    label: str
    ours: float
    theirs: float

    @property
    def gain(self) -> str:
        ratio = self.ours / self.theirs
        return f"{ratio:.{int(ratio < 10)}f}x"


def lines(rates: Rates) -> dict[str, list[Line]]:
    """Each group's lines, as far as they have been measured."""
    groups = {
        title: [Line(it, *map(median, rates[key])) for key, it in labels.items() if key in rates]
        for title, labels in GROUPS.items()
    }
    return {title: group for title, group in groups.items() if group}


def show(rates: Rates) -> None:
    rows = []
    for title, group in lines(rates).items():
        rows.append([f"**{title}**", "", "", ""])
        rows += [[it.label, short(it.ours), short(it.theirs), it.gain] for it in group]
    if rows:
        table("Summary: batches/s", ["", "pinlane", "torch", "gain"], rows)
