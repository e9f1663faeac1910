"""What is measured, and the gain over torch's loader that is aimed at."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import workloads
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate


def call_default(samples: list[Any]) -> Any:
    return default_collate(samples)


def stack(samples: list[Any]) -> Any:
    images, labels = zip(*samples, strict=True)
    return torch.stack(images), torch.tensor(labels)


def pad(samples: list[Any]) -> Any:
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(list(tokens), batch_first=True), torch.tensor(labels)


@dataclass(frozen=True)
class Case:
    workload: type[workloads.Workload]
    target: float
    """1 where decoding is all the work: level, with a tenth of the consumer's CPU."""
    collate_fn: Callable[[list[Any]], Any] | None = None
    epoch_batches: int | None = None
    """For short epochs, whose workers do not persist."""
    peer_target: float | None = 1
    """The gain over the best other loader. `None` where the peers are not tried."""

    def dataset(self, kind: workloads.Kind) -> workloads.Workload:
        if self.epoch_batches:
            return self.workload(kind, self.epoch_batches * self.workload.batch_size)
        return self.workload(kind)


CASES = {
    "images_u8": Case(workloads.ImagesU8, 13),
    "images_f32": Case(workloads.ImagesF32, 12, peer_target=None),
    "tokens": Case(workloads.Tokens, 45),
    "tabular": Case(workloads.Tabular, 30),
    "tiny": Case(workloads.Tiny, 50, peer_target=2),
    "jpeg": Case(workloads.Jpeg, 1),
    "images_u8+default_collate": Case(workloads.ImagesU8, 10, call_default, peer_target=None),
    "images_u8+stack": Case(workloads.ImagesU8, 3, stack),
    "tokens+pad_sequence": Case(workloads.VariableTokens, 10, pad),
    "images_u8+short_epochs": Case(workloads.ImagesU8, 4, epoch_batches=32, peer_target=None),
}
