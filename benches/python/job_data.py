"""Datasets as training scripts write them. Their samples are generated from a fixed seed."""

import io
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset, random_split
from workloads import SEED, Jpeg


def _photos(count: int) -> list[bytes]:
    rng = np.random.default_rng(SEED)
    return [Jpeg.photo(rng) for _ in range(count)]


def _resized(image: Image.Image) -> torch.Tensor:
    pixels = np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def shards(folder: Path) -> Any:
    """Tar files of photos and labels, read by WebDataset."""
    import webdataset

    photos, paths = _photos(16), [folder / f"shard-{number}.tar" for number in range(4)]
    for number, path in enumerate(paths):
        with tarfile.open(path, "w") as shard:
            for index in range(256 * number, 256 * (number + 1)):
                for kind, data in (("jpg", photos[index % len(photos)]), ("cls", b"%d" % index)):
                    entry = tarfile.TarInfo(f"{index:06}.{kind}")
                    entry.size = len(data)
                    shard.addfile(entry, io.BytesIO(data))
    stream = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False)
    return stream.decode("pil").to_tuple("jpg", "cls").map_tuple(_resized, int)


class Cycle(torch.utils.data.Dataset[Any]):
    """A long dataset that repeats a few samples."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return 1 << 16

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % len(self.samples)]


def texts(_: Path) -> Any:
    """What a tokenizer leaves: lists of 64 to 512 integers."""
    rng = np.random.default_rng(SEED)
    rows = [rng.integers(1, 50_000, length).tolist() for length in rng.integers(64, 513, 1031)]
    return Cycle([{"input_ids": it, "attention_mask": [1] * len(it), "label": 1} for it in rows])


def pad_lists(samples: list[Any]) -> Any:
    """Pads to the longest, as the collators of Transformers do."""
    width = max(len(it["input_ids"]) for it in samples)
    batch = {
        key: torch.tensor([it[key] + [0] * (width - len(it[key])) for it in samples])
        for key in ("input_ids", "attention_mask")
    }
    return batch | {"labels": torch.tensor([it["label"] for it in samples])}


class Detection(Cycle):
    """Photos as floats, each with its boxes, in the format of torchvision's detection models."""

    def __init__(self, _: Path) -> None:
        super().__init__(_photos(16))

    def __getitem__(self, index: int) -> Any:
        with Image.open(io.BytesIO(super().__getitem__(index))) as photo:
            pixels = np.array(photo.crop((0, 0, 500 - index % 64, 375 - index % 48)))
        image = torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float().div_(255)
        count = 1 + index % 12
        boxes = torch.arange(4.0 * count).view(count, 4) + index % 100
        return image, {
            "boxes": boxes,
            "labels": torch.arange(count) + 1,
            "image_id": index,
            "area": (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]),
            "iscrowd": torch.zeros(count, dtype=torch.int64),
        }


def transpose(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


def table(_: Path) -> Any:
    """100,000 rows of 64 floats, and their labels."""
    generator = torch.Generator().manual_seed(SEED)
    features = torch.randn(100_000, 64, generator=generator)
    return TensorDataset(features, torch.randint(10, (len(features),), generator=generator))


def split_table(folder: Path) -> Any:
    return random_split(table(folder), [0.8, 0.2], torch.Generator().manual_seed(SEED))[0]


def graphs(_: Path) -> Any:
    """Graphs the size of small molecules."""
    from torch_geometric.data import Data

    generator = torch.Generator().manual_seed(SEED)

    def graph(nodes: int) -> Any:
        return Data(
            x=torch.randn(nodes, 9, generator=generator),
            edge_index=torch.randint(nodes, (2, 2 * nodes), generator=generator),
            edge_attr=torch.randn(2 * nodes, 3, generator=generator),
            y=torch.randn(1, generator=generator),
        )

    return Cycle([graph(10 + number % 31) for number in range(1031)])


def join_graphs(samples: list[Any]) -> Any:
    """What PyG's own loader calls."""
    from torch_geometric.data import Batch

    return Batch.from_data_list(samples)


class Scalars(Cycle):
    """Lists of 256 NumPy scalars."""

    def __init__(self, _: Path) -> None:
        super().__init__(list(np.random.default_rng(SEED).random((1031, 256), np.float32)))

    def __getitem__(self, index: int) -> Any:
        return list(super().__getitem__(index))


def repeated_strings(_: Path) -> Any:
    words = [f"a label that many samples share, number {number}" for number in range(16)]
    return Cycle([[word] * 256 for word in words])


class DistinctStrings(Cycle):
    def __init__(self, _: Path) -> None:
        super().__init__([])

    def __getitem__(self, index: int) -> Any:
        return [f"{index}/{column}" for column in range(256)]


@dataclass
class Box:
    left: float
    top: float
    label: str


class Objects(Cycle):
    """Lists of 64 instances of a small class."""

    def __init__(self, _: Path) -> None:
        super().__init__([])

    def __getitem__(self, index: int) -> Any:
        return [Box(index / 2, top / 2, "cat") for top in range(64)]


def unchanged(samples: list[Any]) -> list[Any]:
    return samples
