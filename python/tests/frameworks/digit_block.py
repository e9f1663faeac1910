"""A fastai DataBlock of the digits. Other processes import this, and it must not need pinlane."""

import torch
from common import digits
from fastai.data.all import (
    CategoryBlock,
    DataBlock,
    IndexSplitter,
    Normalize,
    TensorImage,
    Transform,
    set_seed,
)

IMAGES, LABELS = digits().tensors


def image_of(row):
    return TensorImage(IMAGES[row])


def label_of(row):
    return int(LABELS[row])


def jitter(image: TensorImage):
    return image + torch.rand(()) / 10


def digit_loaders():
    """Random in the workers, and with state in `after_batch`."""
    set_seed(0)
    block = DataBlock(
        blocks=(None, CategoryBlock),
        getters=(image_of, label_of),
        splitter=IndexSplitter(range(64)),
        item_tfms=Transform(jitter),
        batch_tfms=Normalize(),
    )
    return block.dataloaders(range(192), bs=32, num_workers=2)
