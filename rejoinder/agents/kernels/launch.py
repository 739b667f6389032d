"""Compiling a loop with Numba, and running it over tensors on PyTorch's own threads.

PyTorch's OpenMP workers spin between operations, so a second pool of threads would fight them for the cores.
They are handed machine code, because a Python callback would make them queue for the interpreter's lock.
"""

import ctypes
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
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

# Sums may be reordered, so that they vectorise. Infinity and NaN keep their meaning.
_jit: Any = partial(numba.njit, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})
inlined = _jit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For functions that kernels call. Without inlining, a process that compiles would call the function's own
machine code, and one that loads the cache a copy that was optimised again and rounds differently."""

_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_SYMBOL = "rejoinder_parallel"
# Without OpenMP the symbol is never called, but it must still resolve.
binding.add_symbol(_SYMBOL, ctypes.cast(_PARALLEL or ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Turns `function(part, parts, *arrays)` into `run(parts, *tensors)`, which runs each part on a thread.

    Nothing checks bounds, so callers check shapes and indices. Tensors that it writes must be contiguous.
    """
    # Numba cannot cache a closure over a compiled function, so each kernel gets its own copy of `_kernel`.
    copy = FunctionType(_kernel.__code__, {"__name__": __name__, "_parts": _in_parts(inlined(function))})
    # Numba notices changes to one file only. The name, which is the cache's key, covers the whole folder.
    copy.__qualname__ = f"{function.__module__}.{function.__name__}_{_SOURCES.hexdigest()[:12]}"
    compiled = _jit(nogil=True, no_cfunc_wrapper=True)(copy)
    with suppress(RuntimeError):  # no folder is writable, so every process compiles for itself
        compiled.enable_caching()

    def run(parts: int, *arguments: Any) -> None:
        arrays = [_array(each) if isinstance(each, Tensor) else each for each in arguments]
        compiled(parts, parts > 1 and _PARALLEL is not None, *arrays)

    return run


def _array(tensor: Tensor) -> Array:
    """NumPy has no bfloat16, so that becomes uint16."""
    tensor = tensor.contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _kernel(parts: int, threaded: bool, *arguments: Any) -> None:
    if _parts(parts, arguments, threaded):  # type: ignore[name-defined]  # noqa: F821
        raise MemoryError  # allocation is all that can fail in a kernel


def _in_parts(function: Any) -> Any:
    """Generates code that runs `function` for every part, and returns whether any failed. OpenMP may grant
    fewer threads than were asked for, so each takes parts from a shared counter until none is left."""
    pointer, word = cgutils.voidptr_t, ir.IntType(32)
    task = ir.FunctionType(ir.VoidType(), [pointer])
    parallel = ir.FunctionType(ir.VoidType(), [task.as_pointer(), pointer, word, word])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one_part = function.get_compile_result(types.none(types.intp, types.intp, *signature.args[1]))
        context.add_linking_libs([one_part.library])
        zero, one = cgutils.intp_t(0), cgutils.intp_t(1)
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [*values[:2], zero, zero])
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

        with builder.if_else(values[2]) as (several, alone):
            with several:
                team = [work, builder.bitcast(job, pointer), builder.trunc(values[0], word), word(0)]
                builder.call(cgutils.get_or_insert_function(builder.module, parallel, _SYMBOL), team)
            with alone:
                builder.call(work, [builder.bitcast(job, pointer)])
        return builder.load(cgutils.gep_inbounds(builder, job, 0, 3))

    return intrinsic(lambda _, parts, arguments, threaded: (types.intp(parts, arguments, threaded), generate))
