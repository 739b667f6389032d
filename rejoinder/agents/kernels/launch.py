"""Running a Numba loop over tensors, on PyTorch's own threads.

PyTorch's OpenMP workers spin between operations, so a second pool would fight them for the cores.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]

SHARE = 1 << 16
"""A thread is worth waking for this many values."""

# Sums may be reordered, so that they vectorise. Infinity and NaN keep their meaning.
compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})

_openmp = ctypes.CDLL(torch._C.__file__)
_ACCEPTED = (torch.float32, torch.bfloat16)


def fusible(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _ACCEPTED


def threads_for(values: int) -> int:
    return max(1, min(torch.get_num_threads(), values // SHARE)) if hasattr(_openmp, "GOMP_parallel") else 1


def launch(kernel: Callable[..., None], threads: int, *arguments: Any) -> None:
    """Calls `kernel(part, threads, *arguments)` for each part. Tensors that it writes must be contiguous."""
    values = [array(value) if isinstance(value, Tensor) else value for value in arguments]
    if threads == 1:
        return kernel(0, 1, *values)
    errors: list[BaseException] = []
    job = (kernel, threads, values, iter(range(threads)), errors)
    _openmp.GOMP_parallel(_work, ctypes.py_object(job), threads, 0)
    if errors:
        raise errors[0]


@ctypes.CFUNCTYPE(None, ctypes.py_object)
def _work(job: Any) -> None:
    kernel, threads, values, parts, errors = job
    try:
        for part in parts:
            kernel(part, threads, *values)
    except BaseException as error:  # ctypes would print it and carry on
        errors.append(error)


def array(tensor: Tensor) -> Array:
    """Shares the tensor's memory if that is contiguous. Call it without gradients."""
    tensor = tensor.contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
