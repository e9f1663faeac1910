"""Trains a fastai Learner on the digits, with fastai's loader and then on pinlane."""

from common import classifier, digits, report
from fastai.data.all import DataLoaders, set_seed
from fastai.learner import Learner
from torch import nn
from torch.utils.data import random_split

import pinlane.fastai


def train(attach):
    set_seed(0)
    dls = attach(DataLoaders.from_dsets(*random_split(digits(), [0.8, 0.2]), num_workers=2))
    learn = Learner(dls, classifier(), loss_func=nn.CrossEntropyLoss())
    with learn.no_logging():
        learn.fit(2, lr=0.01)
    return [float(loss) for loss in learn.recorder.losses], dls


if __name__ == "__main__":
    stock_losses, _ = train(lambda dls: dls)
    losses, dls = train(pinlane.fastai.attach)
    report(stock_losses, losses, dls.train.stats())
