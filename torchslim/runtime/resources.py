"""The cores and the memory that this process may use, inside a container too."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ASSUMED_MEMORY = 8 << 30  # Where the system does not say, as on Windows.


def core_count(local_world_size: int = 1) -> int:
    """The cores for one of this machine's processes: its share, within `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = max(min([cores or 1, *_cpu_quotas()]) // local_world_size, 1)
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    # torchrun sets it to 1 by itself, and one thread cannot decode for a GPU.
    by_torchrun = asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    return min(share, int(asked)) if asked.isdecimal() and int(asked) and not by_torchrun else share


def memory_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    total = _ASSUMED_MEMORY
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    stated = _cgroup_values("memory", "memory.max") + _cgroup_values(
        "memory", "memory.limit_in_bytes"
    )
    return min([total, *(int(value) for value in stated if value.isdecimal())])


@contextmanager
def limiting_threads(local_world_size: int = 1) -> Iterator[None]:
    """Keeps PyTorch's threads within `core_count`. Left alone, it counts the host's cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, core_count(local_world_size)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cpu_quotas() -> list[int]:
    """Each quota above this process, in cores. cgroup v2 has one file for it, and v1 two."""
    pairs = [tuple(line.split()) for line in _cgroup_values("cpu", "cpu.max")]
    quotas, periods = (_cgroup_values("cpu", f"cpu.cfs_{n}_us") for n in ("quota", "period"))
    pairs += zip(quotas, periods, strict=False)
    return [math.ceil(int(quota) / int(period)) for quota, period in pairs if quota.isdecimal()]


def _cgroup_values(controller: str, name: str) -> list[str]:
    """The content of a control file in this process's group, and in each group above it."""
    values = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            files = (_CGROUPS / controllers / each / name for each in (own, *own.parents))
            values += [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return values
