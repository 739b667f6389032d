"""Fused loops: Numba on a CPU, and Triton on a GPU. Each does in one pass over memory what takes PyTorch
several. Every caller also has the plain PyTorch formula, which REJOINDER_KERNELS=0 selects.

A kernel's module is imported at its first use, so a process that runs none never imports a compiler.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

NAMES = ("products", "scan", "gates", "logits", "attention", "threads")
"""The modules of kernels, and "threads" for running them on more than one."""
enabled = set() if os.environ.get("REJOINDER_KERNELS") == "0" else set(NAMES)

VALUES_PER_THREAD = 1 << 14
"""On fewer values than this, waking a thread costs more than it saves."""


def applies(name: str, tensor: Tensor, or_bfloat16: bool = False) -> bool:
    """Whether the kernels called `name` are on, and `tensor` is a float32 one on the CPU."""
    readable = tensor.dtype is torch.float32 or (or_bfloat16 and tensor.dtype is torch.bfloat16)
    return readable and tensor.is_cpu and name in enabled


def threads_for(values: int) -> int:
    many = values >= 2 * VALUES_PER_THREAD and "threads" in enabled
    return min(torch.get_num_threads(), values // VALUES_PER_THREAD) if many else 1


def __getattr__(name: str) -> Any:
    if not find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return import_module(f"{__name__}.{name}")
