"""Where the arithmetic runs, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from rejoinder.errors import RejoinderError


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


@cache
def has_bfloat16(kind: str) -> bool:
    """Whether the hardware multiplies bfloat16 itself; emulating it is slower than float32."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def mixed_precision(device: torch.device, precision: str = "auto") -> Iterator[None]:
    """Matrix products in bfloat16, all else in float32. Leave the block before changing weights:
    it caches their rounded copies."""
    enabled = precision == "bfloat16" or (precision == "auto" and has_bfloat16(device.type))
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            yield
    finally:
        # PyTorch clears them only on leaving the outermost block, so nested training would see stale weights.
        torch.clear_autocast_cache()
