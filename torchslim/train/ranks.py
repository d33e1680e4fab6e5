"""This process's place among those that share a job. Alone, every collective is a no-op."""

import atexit
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchslim.train.devices import choose_device

# Long enough for one rank to index or save while the others wait. A rank that dies closes its
# connections and is seen by its launcher, so that does not wait for this.
_PATIENCE = timedelta(hours=2)


def is_launched() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    local_count: int = 1
    host_group: Any = None  # Gloo, so that agreeing on flags never waits for a GPU.

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def mean(self, values: Sequence[float]) -> list[float]:
        if self.count == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return (total / self.count).tolist()

    def any(self, *flags: bool) -> list[bool]:
        return [share > 0 for share in self.mean(flags)]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def take_from_chief(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dist.broadcast(tensor, 0)

    @contextmanager
    def chief_first(self) -> Iterator[None]:
        """So that only one rank downloads, unpacks and indexes."""
        if not self.is_chief:
            self.any(False)
        yield
        if self.is_chief:
            self.any(False)

    def parallel(self, model: nn.Module, all_used: bool) -> nn.Module:
        if self.count == 1:
            return model
        on_gpu = self.device.type == "cuda"
        wrapped = DistributedDataParallel(
            model,
            device_ids=[self.device.index] if on_gpu else None,
            find_unused_parameters=not all_used,
        )
        if not on_gpu and self.count > 2:
            wrapped.register_comm_hook(self.count, _mean_in_rank_order)
        return wrapped


def _mean_in_rank_order(count: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring's order of addition follows DDP's buckets, which differ on the step after a resume."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(count)]
    work: Any = dist.all_gather(parts, bucket.buffer(), async_op=True)
    return work.get_future().then(lambda _: sum(parts[1:], parts[0]) / count)


@contextmanager
def joined(on_cpu: bool, rendezvous: str = "env://") -> Iterator[Ranks]:
    """Joins the job that `torchrun`'s variables describe, if they are set."""
    count = int(os.environ["WORLD_SIZE"]) if is_launched() else 1
    if count == 1:
        yield Ranks(choose_device(on_cpu))
        return
    rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
    local_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = choose_device(on_cpu, local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The groups last as long as the process: meeting twice through one store can hang.
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, _PATIENCE, count, rank)
        atexit.register(_leave)
    try:
        yield Ranks(device, rank, count, local_count, _host_group(dist.group.WORLD))
    except Exception:
        atexit.unregister(_leave)  # The others may be inside a collective, and leaving could hang.
        raise


@functools.cache
def _host_group(world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def _leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
