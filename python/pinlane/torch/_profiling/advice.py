"""Choosing the one change that is most likely to speed a loader up."""

import math
from dataclasses import dataclass
from typing import Literal

Cure = Literal[
    "more_workers", "no_workers", "cache", "prefetch", "shared_list", "persistent_workers", "none"
]

# A change is named only if it could save this share of the loop's time.
_WORTHWHILE = 0.1
# Sending a batch from a worker, or reading a sample from a cache, takes about this long.
_SEND_SECONDS, _HIT_SECONDS = 200e-6, 20e-6
# Workers gain nothing on a batch that takes less than this to make.
_QUICK_BATCH_SECONDS = 5 * _SEND_SECONDS
# Starting one more worker takes about this long, until a start has been measured.
_START_SECONDS = 0.02
# Even a worker that copies nothing of its dataset grows by some megabytes.
_NOTABLE_GROWTH = 48 << 20
_MOST_WORKERS, _MOST_PREFETCH = 32, 64


@dataclass(frozen=True)
class Facts:
    """Times are in seconds, over all the batches that were delivered."""

    batches: int
    samples: float
    workers: int
    prefetch: int
    cores: float
    waited: float
    """For batches, once the workers were running."""
    trained: float
    """Between taking a batch and asking for the next."""
    starting: float
    starts: int
    dataset: float
    collate: float
    send: float
    blocked: float
    slowest_batch: float
    memory_growth: int | None
    large_list: str | None
    """The dataset's attribute that holds very many Python objects."""
    can_cache: bool
    epoch_batches: int
    iterators: int
    """How often workers were started, or would have been."""
    loaders: int = 1


def advise(facts: Facts) -> tuple[Cure, str]:
    loop = facts.waited + facts.trained
    work = facts.dataset + facts.collate + facts.send
    if not facts.batches or not loop:
        return "none", "None: no batch has been loaded yet."

    is_waiting = facts.waited > _WORTHWHILE * loop
    is_slow_sample = facts.dataset > 10 * _HIT_SECONDS * facts.samples
    is_copying = facts.large_list and (facts.memory_growth or 0) > _NOTABLE_GROWTH
    if is_copying and not (is_waiting and is_slow_sample):
        return "shared_list", (
            f"Keep {facts.large_list} in a pinlane.SharedList. Each worker makes its own copy of "
            "a Python container."
        )
    alone, worthwhile = facts.dataset + facts.collate, _WORTHWHILE * (loop + facts.starting)
    is_quick = alone < _QUICK_BATCH_SECONDS * facts.batches
    is_outweighed = alone < max(facts.waited, _WORTHWHILE * facts.trained)
    is_light = is_quick or (is_outweighed and not is_slow_sample)
    if facts.workers and is_light and facts.waited + facts.starting - alone > worthwhile:
        return "no_workers", (
            "Set num_workers=0. Making the batches takes less time than starting the workers and "
            "waiting for them."
        )
    restarting = facts.starting * (1 - 1 / max(facts.starts, 1))
    if restarting > max(facts.waited, worthwhile):
        once = ", and make the loader only once" * (facts.loaders > 1)
        return "persistent_workers", (
            f"Set persistent_workers=True{once}. The workers were started {facts.starts} times."
        )
    if not is_waiting and facts.starting > worthwhile:
        return "none", "None: the wait was for the workers to start. After that they keep up."
    if not is_waiting:
        return "none", "None: training hardly waits for this loader."
    if work < _SEND_SECONDS * facts.batches or (is_quick and not facts.workers):
        return "none", "None: a batch takes too little time for another setting to help."

    # The least time that the loop could take with these workers, if none of them ever stood idle.
    least = max(facts.trained, work / max(facts.workers, 1))
    has_stragglers = facts.slowest_batch > 4 * work / facts.batches and facts.dataset > work / 2
    if facts.workers and has_stragglers and least < (1 - 2 * _WORTHWHILE) * loop:
        depth = math.ceil(facts.slowest_batch / (least / facts.batches) / facts.workers) + 1
        if (depth := min(depth, _MOST_PREFETCH)) > facts.prefetch:
            return "prefetch", (
                f"Set prefetch_factor={depth}. The workers keep up on average, but stand idle "
                "while training waits for a slow sample."
            )

    computing = max(1 - facts.blocked / work, 0.01)
    workers = min(_useful_workers(facts, work), round(facts.cores / computing))
    if workers > facts.workers and (facts.cores > 1 or computing < 0.5):
        why = "mostly waits, as for a disk" if computing < 0.5 else "leaves cores idle"
        return "more_workers", f"Set num_workers={workers}. Loading {why}."
    if computing < 0.5:
        limit = f", and an epoch has only {facts.epoch_batches} batches for the workers"
        return "none", (
            "None of pinlane's settings: loading mostly waits, as for a disk"
            f"{limit * (facts.workers >= facts.epoch_batches)}."
        )
    if facts.can_cache and facts.dataset > max(work / 2, 2 * _HIT_SECONDS * facts.samples):
        return "cache", (
            "Wrap the dataset in pinlane.torch.Cached, with its random part as the transform. "
            "More workers would not help, and each epoch makes the same samples again."
        )
    part = "the dataset" if facts.dataset > work / 2 else "collation and sending"
    return "none", f"None of pinlane's settings: most of the time goes to {part}."


def _useful_workers(facts: Facts, work: float) -> int:
    """Any more would outrun training, have no batch to make, or take longer to start than save."""
    needed = math.ceil(1.25 * work / max(facts.trained, 1e-9))
    start = facts.starting / (facts.starts * facts.workers or math.inf) or _START_SECONDS
    # An iterator takes `work / n + start * n`, which is least here.
    affordable = round(math.sqrt(work / max(facts.iterators, 1) / start))
    return min(needed, affordable, facts.epoch_batches, _MOST_WORKERS)
