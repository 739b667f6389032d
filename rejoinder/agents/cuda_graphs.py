"""Repeating one step on a GPU as a CUDA graph: one launch, in place of a hundred that each take longer
to issue than to run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch


@dataclass
class _Recorder:
    stream: torch.cuda.Stream
    latest: torch.cuda.CUDAGraph | None = None
    """Kept so that the next graph can reuse its memory."""


@cache
def _recorder(device: torch.device) -> _Recorder:
    return _Recorder(torch.cuda.Stream(device))


def recorded(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Runs `step` once, and returns a fast way to run it again, good until the next recording.

    `step` must work in place, on tensors of fixed shapes, and never ask the GPU for a value.
    """
    if device.type != "cuda":
        step()
        return step
    recorder, main, graph = _recorder(device), torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
    recorder.stream.wait_stream(main)
    # Not `torch.cuda.graph`, which empties the allocator's cache each time.
    with torch.cuda.stream(recorder.stream):
        step()
        graph.capture_begin(
            pool=recorder.latest.pool() if recorder.latest else None, capture_error_mode="thread_local"
        )
        try:
            step()
        finally:
            graph.capture_end()
    main.wait_stream(recorder.stream)
    recorder.latest = graph
    return graph.replay
