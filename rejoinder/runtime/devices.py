"""Where the arithmetic runs, and in what precision."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rejoinder.errors import RejoinderError

T = TypeVar("T")

_cache: ContextVar[dict[Hashable, tuple["_Watcher", Any]] | None] = ContextVar("cache", default=None)


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise RejoinderError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if device.type == "mps":
        if not torch.backends.mps.is_available() or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise RejoinderError("mps needs a Mac with a GPU, and a single process. Pass --device cpu.")
        return torch.device("mps", 0)
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise RejoinderError(f"There is no CUDA device {index} here. Pass --device cpu.")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    return device


def in_float64(values: torch.Tensor) -> torch.Tensor:
    """Apple's GPUs have no float64, so from one of those it comes back on the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def indices_on(device: torch.device, *arrays: np.ndarray) -> list[torch.Tensor]:
    """As int64 tensors, in one copy."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays], dtype=np.int64))
    parts = joined.to(device, non_blocking=device.type == "cuda").split_with_sizes(
        [array.size for array in arrays]
    )
    return [
        part if array.ndim == 1 else part.view(array.shape) for part, array in zip(parts, arrays, strict=True)
    ]


@cache
def has_bfloat16(kind: str) -> bool:
    """Whether the hardware multiplies bfloat16 itself; emulating it is slower than float32."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return kind == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def mixed_precision(device: torch.device, precision: str = "auto") -> Iterator[None]:
    """Matrix products in bfloat16, all else in float32. `cached_for_weights` keeps its results meanwhile."""
    enabled = precision == "bfloat16" or (precision == "auto" and has_bfloat16(device.type))
    outer = _cache.set({})
    try:
        # Autocast's own cache of rounded weights never notices that one has changed.
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False):
            yield
    finally:
        _cache.reset(outer)


def product_type(weight: torch.Tensor) -> torch.dtype:
    """The type in which `weight` is multiplied here and now."""
    kind = "cpu" if weight.is_cpu else weight.device.type
    lowered = weight.dtype is torch.float32 and torch.is_autocast_enabled(kind)
    return torch.bfloat16 if lowered and torch.get_autocast_dtype(kind) is torch.bfloat16 else weight.dtype


def cached_for_weights(weights: Sequence[torch.Tensor], name: Hashable, compute: Callable[[], T]) -> T:
    """`compute()`, which may depend on nothing but `weights` and `name`. Where no gradient is needed, it is
    kept until one of the weights changes or the `mixed_precision` block ends."""
    entries, key = _cache.get(), (name, *map(id, weights))
    if entries is None or torch.is_grad_enabled():
        return compute()
    if key in entries:
        watcher, value = entries[key]
        if watcher.state() == watcher.first:
            return value
        entries.clear()
    if any(weight.is_inference() for weight in weights):  # PyTorch does not count changes to these
        return compute()
    with torch.inference_mode(False), torch.no_grad():  # so that the result has a version counter too
        entries[key] = _Watcher(weights), (value := compute())
    return value


class _Watcher:
    """Tells when weights change. It holds them, so that no other tensor can take over their ids."""

    optimiser_steps = 0

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.weights = weights
        readable = (each.detach() for each in weights if each.is_cpu and each.dtype is not torch.bfloat16)
        self.samples = [each.numpy().ravel("K")[:: each.numel() // 8 + 1] for each in readable]
        self.first = self.state()

    def state(self) -> object:
        """PyTorch's version counters miss its fused optimisers, so steps are counted too. They also miss
        writes through `.data`, which a sample of the values shows unless only a few have changed."""
        versions = [(weight._version, weight.data_ptr()) for weight in self.weights]
        return versions, self.optimiser_steps, [sample.tobytes() for sample in self.samples]


@register_optimizer_step_post_hook
def _count_step(*_: object) -> None:
    _Watcher.optimiser_steps += 1
