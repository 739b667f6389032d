"""Running a Numba loop over tensors, on PyTorch's own threads.

PyTorch's OpenMP workers spin between operations, so a second pool would fight them for the cores. They are
handed machine code: a Python callback would have them queue for the interpreter's lock.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

Array = np.ndarray[Any, Any]

SHARE = 1 << 14
"""A thread is worth waking for this many values."""

# Sums may be reordered, so that they vectorise. Infinity and NaN keep their meaning.
_jit: Any = partial(numba.njit, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})
compiled = _jit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For functions that only kernels call; leaving out the other ways in saves compiling them."""

_ACCEPTED = (torch.float32, torch.bfloat16)
_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_SYMBOL = "rejoinder_parallel"
# Without an OpenMP to call, the symbol must still resolve; one part never reaches it.
binding.add_symbol(_SYMBOL, ctypes.cast(_PARALLEL or ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value)


def fusible(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _ACCEPTED


def threads_for(values: int) -> int:
    return min(torch.get_num_threads(), values // SHARE) if _PARALLEL and values >= SHARE else 1


def launch(kernel: Callable[..., None], threads: int, *arguments: Any) -> None:
    """Runs a `threaded` kernel. Tensors that it writes must be contiguous."""
    kernel(threads, *[array(value) if isinstance(value, Tensor) else value for value in arguments])


def array(tensor: Tensor) -> Array:
    """Shares the tensor's memory if that is contiguous. Call it without gradients."""
    tensor = tensor.contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """Turns `function(part, parts, *arguments)` into `kernel(parts, *arguments)`, which runs every part."""
    # Numba caches no closure over a compiled function, so each kernel gets a copy of `_kernel` with globals
    # of its own. It is filed under the function's source, whose changes then clear the cache.
    code = _kernel.__code__.replace(co_filename=function.__code__.co_filename)
    copy = FunctionType(code, {"__name__": function.__module__, "_parts": _in_parts(compiled(function))})
    copy.__qualname__ = f"{function.__name__}_threaded"
    return _jit(cache=True, nogil=True, no_cfunc_wrapper=True)(copy)


def _kernel(parts: int, *arguments: Any) -> None:
    if _parts(parts, arguments):  # type: ignore[name-defined]  # noqa: F821
        raise MemoryError  # allocation is all that can fail in one


def _in_parts(function: Any) -> Any:
    """An intrinsic that hands out the parts from a shared counter, and says whether any failed."""
    pointer, word = cgutils.voidptr_t, ir.IntType(32)
    task = ir.FunctionType(ir.VoidType(), [pointer])
    parallel = ir.FunctionType(ir.VoidType(), [task.as_pointer(), pointer, word, word])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one_part = function.get_compile_result(types.none(types.intp, types.intp, *signature.args[1]))
        context.add_linking_libs([one_part.library])
        zero, one = cgutils.intp_t(0), cgutils.intp_t(1)
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [*values, zero, zero])
        )

        work = ir.Function(builder.module, task, builder.module.get_unique_name("work"))
        work.linkage, inner = "internal", ir.IRBuilder(work.append_basic_block())
        shared = inner.bitcast(work.args[0], job.type)
        parts, given, taken, failed = (cgutils.gep_inbounds(inner, shared, 0, field) for field in range(4))
        with cgutils.for_range(inner, inner.load(parts)) as loop:
            part = inner.atomic_rmw("add", taken, one, "monotonic")
            with inner.if_then(inner.icmp_signed(">=", part, inner.load(parts))):
                loop.do_break()
            arguments = [part, inner.load(parts), *cgutils.unpack_tuple(inner, inner.load(given))]
            status, _ = context.call_internal_no_propagate(
                inner, one_part.fndesc, one_part.signature, arguments
            )
            with inner.if_then(status.is_error):
                inner.store(one, failed)
        inner.ret_void()

        with builder.if_else(builder.icmp_signed(">", values[0], one)) as (several, alone):
            with several:
                team = [work, builder.bitcast(job, pointer), builder.trunc(values[0], word), word(0)]
                builder.call(cgutils.get_or_insert_function(builder.module, parallel, _SYMBOL), team)
            with alone:
                builder.call(work, [builder.bitcast(job, pointer)])
        return builder.load(cgutils.gep_inbounds(builder, job, 0, 3))

    return intrinsic(lambda _, parts, arguments: (types.intp(types.intp, arguments), generate))
