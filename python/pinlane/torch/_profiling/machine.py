"""What the operating system tells about this thread, this process and the machine."""

import os
import re
import sys
import time
from pathlib import Path

from ..._interrupts import ignoring

if sys.platform == "linux":
    import resource

    def thread_usage() -> tuple[float, int]:
        """This thread's CPU seconds, and a count that grows whenever it sleeps."""
        return time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    def faulted_bytes() -> int:
        """A page for each fault. A forked process has copied no more than this from its parent."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()

else:

    def thread_usage() -> tuple[float, int]:
        """Sleeps are not counted here, so any time without the CPU is taken for one."""
        return time.thread_time(), time.perf_counter_ns()

    def faulted_bytes() -> int:
        return 0


def private_bytes() -> int | None:
    """The memory that this process has written and shares with no other. Only Linux tells."""
    text = b""
    with ignoring(OSError):
        text = Path("/proc/self/smaps_rollup").read_bytes() + Path("/proc/self/status").read_bytes()
    if not text:
        return None
    sizes = {name: int(size) << 10 for name, size in re.findall(rb"(\w+):\s+(\d+) kB", text)}
    # Linux calls a page of an arena private until the consumer has touched it. Such a page counts
    # fully in the proportional size, and one that is shared counts half at most.
    unread_batches = max(2 * sizes.get(b"Pss_Shmem", 0) - sizes.get(b"RssShmem", 0), 0)
    return sizes.get(b"Private_Dirty", 0) - unread_batches


def cores() -> float:
    """This process's share of the cores: ranks on one machine divide them."""
    count: float = os.cpu_count() or 1
    with ignoring(OSError, ValueError, ZeroDivisionError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, int(quota) / int(period))
    with ignoring(ValueError, ZeroDivisionError):
        count /= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if sys.platform == "linux":
        count = min(count, len(os.sched_getaffinity(0)))
    return count
