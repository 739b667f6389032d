"""Where the arithmetic runs, and in what precision."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from rejoinder.errors import RejoinderError

T = TypeVar("T")

MANY_ROWS = 128

_derived: ContextVar[dict[Hashable, Any] | None] = ContextVar("derived", default=None)


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise RejoinderError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise RejoinderError(f"There is no CUDA device {index} here. Pass --device cpu.")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    return device


def indices_on(device: torch.device, *arrays: np.ndarray) -> list[torch.Tensor]:
    """As int64 tensors, in one copy."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays], dtype=np.int64))
    parts = joined.to(device, non_blocking=True).split_with_sizes([array.size for array in arrays])
    return [
        part if array.ndim == 1 else part.view(array.shape) for part, array in zip(parts, arrays, strict=True)
    ]


@cache
def has_bfloat16(kind: str) -> bool:
    """Whether the hardware multiplies bfloat16 itself; emulating it is slower than float32."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def precision_for(rows: int, precision: str = "auto") -> str:
    """For decoding so many rows. With few, rounding the weights can cost more than bfloat16 saves."""
    return "float32" if precision == "auto" and rows < MANY_ROWS else precision


@contextmanager
def mixed_precision(device: torch.device, precision: str = "auto") -> Iterator[None]:
    """Matrix products in bfloat16, all else in float32. Leave the block before changing weights:
    it caches their rounded copies."""
    enabled = precision == "bfloat16" or (precision == "auto" and has_bfloat16(device.type))
    outer = _derived.set({})
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            yield
    finally:
        # Training may be nested in an outer block, which must not then see stale weights.
        _derived.reset(outer)
        (_derived.get() or {}).clear()
        torch.clear_autocast_cache()


def product_type(weight: torch.Tensor) -> torch.dtype:
    """The type in which `weight` is multiplied here and now."""
    kind = "cpu" if weight.is_cpu else "cuda"
    lowered = weight.dtype is torch.float32 and torch.is_autocast_enabled(kind)
    return torch.bfloat16 if lowered and torch.get_autocast_dtype(kind) is torch.bfloat16 else weight.dtype


def cached_for_weights(weights: Sequence[torch.Tensor], name: Hashable, compute: Callable[[], T]) -> T:
    """`compute()`, which depends only on `weights`. Without gradients, a `mixed_precision` block keeps it."""
    known = _derived.get()
    if known is None or torch.is_grad_enabled():
        return compute()
    if (key := (name, *map(id, weights))) not in known:
        known[key] = weights, compute()  # holding the weights keeps their ids from being reused
    return known[key][1]
