"""The processes that torchrun started. Alone, every function here is a no-op."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rejoinder.errors import RejoinderError

T = TypeVar("T")

# The others wait in a collective while rank 0 evaluates, which can take long at the paper's size.
PATIENCE = timedelta(hours=6)

_alone = False


def join(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        store, rank, world = next(dist.rendezvous("env://", timeout=PATIENCE))
        # torchrun keeps its store across restarts, dead workers' addresses included.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=PATIENCE)


def leave() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if not _alone and dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def share(items: int) -> slice:
    """This rank's contiguous part of `items`."""
    return slice(items * rank() // count(), items * (rank() + 1) // count())


def dealt(costs: Sequence[float]) -> list[int]:
    """A rank for each job, so that all have about as much to do."""
    loads, owners = [0.0] * count(), [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners


def pooled(tensors: list[Tensor], owners: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """Each of `tensors` as the rank that owns it has it, rounded to `dtype`, in one exchange."""
    if count() == 1 or not tensors:
        return tensors
    owned = [
        [t for t, owner in zip(tensors, owners, strict=True) if owner == each] for each in range(count())
    ]
    sizes = [[tensor.numel() for tensor in part] for part in owned]
    own = torch.cat([tensors[0].new_empty(0, dtype=dtype), *(t.flatten().to(dtype) for t in owned[rank()])])
    lengths = [sum(part) for part in sizes]
    dist.all_to_all_single(
        got := own.new_empty(sum(lengths)), own.repeat(count()), lengths, [len(own)] * count()
    )
    parts = [iter(row.split(part)) for row, part in zip(got.split(lengths), sizes, strict=True)]
    return [next(parts[owner]).view(t.shape).to(t.dtype) for t, owner in zip(tensors, owners, strict=True)]


def mean_in_bfloat16(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook for two CPU ranks, which swap their gradients. gloo's all-reduce sends twice as much, in two
    rounds, and is slow at adding bfloat16."""
    grads, other = bucket.buffer(), 1 - rank()
    theirs = torch.empty_like(own := grads.bfloat16())
    for request in [dist.irecv(theirs, other), dist.isend(own, other)]:
        assert request is not None
        request.wait()
    (done := torch.futures.Future[Tensor]()).set_result(grads.copy_(own.add_(theirs).mul_(0.5)))
    return done


def total(values: Tensor) -> Tensor:
    """The sum over ranks, without gradients."""
    values = values.detach().clone()
    if count() > 1:
        dist.all_reduce(values)
    return values


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def first_only(job: Callable[[], T]) -> T:
    """Runs `job` on rank 0, as if it were the only process; all get its result, or its error."""
    global _alone
    if count() == 1:
        return job()
    outcome: list[Any] = [None]
    if rank() == 0:
        _alone = True
        try:
            outcome[0] = job()
        except RejoinderError as error:
            outcome[0] = error
        finally:
            _alone = False
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], RejoinderError):
        raise outcome[0]
    return outcome[0]
