"""All that is CUDA's own: pinned memory, events and graphs. On the CPU, each has a plain stand-in."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringmill.shm.arrays import Array

_FIRST_BYTES = 4 << 20
_ALIGNMENT = 16
_POLL_SECONDS = 20e-6


def multiprocessors(device: str) -> int:
    return torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 1


class Transfers:
    """Copies one step's arrays to and from the device through pinned memory, without waiting for them.

    Every copy is on the stream that the kernels are on, so it keeps its place among them.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._event: Any = torch.cuda.Event() if device == "cuda" else None  # type: ignore[no-untyped-call]
        self._buffers = [self._pinned(_FIRST_BYTES)]
        self._used = 0  # bytes of the last buffer

    def begin(self) -> None:
        """Start a step, reusing the memory. The step that last used it must be done, and have been read."""
        del self._buffers[:-1]
        self._used = 0

    def upload(self, array: Array, into: Tensor | None = None) -> Tensor:
        """Copy int32 or int64 values to the start of `into`, or to a new tensor."""
        source = torch.from_numpy(array.reshape(-1))
        staged = self._stage(source)
        np.copyto(staged.numpy(), array.reshape(-1))
        target = torch.empty_like(source, device=self._device) if into is None else into[: len(source)]
        return target.copy_(staged, non_blocking=True)

    def download(self, tensor: Tensor) -> Array:
        """The array has the values once `wait` has returned True."""
        return self._stage(tensor).copy_(tensor, non_blocking=True).numpy()

    def end(self) -> None:
        """Mark the end of the step on the stream."""
        if self._event:
            self._event.record()

    def wait(self, unless: Callable[[], bool] = lambda: False) -> bool:
        """Wait until the device reaches the step's end, or `unless` holds. Tells whether it has reached it.

        A CUDA fault is raised here.
        """
        while self._event and not self._event.query():
            if unless():
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def drain(self) -> None:
        """Wait for all that has been queued, and start afresh."""
        self.end()
        self.wait()
        self.begin()

    def _stage(self, like: Tensor) -> Tensor:
        """Pinned room for a tensor. A buffer that is outgrown is kept, since copies may still be using it."""
        if self._used + like.nbytes > len(self._buffers[-1]):
            self._buffers.append(self._pinned(2 * max(like.nbytes, len(self._buffers[-1]))))
            self._used = 0
        room = self._buffers[-1][self._used : self._used + like.nbytes]
        self._used += math.ceil(like.nbytes / _ALIGNMENT) * _ALIGNMENT
        return room.view(like.dtype).view(like.shape)

    def _pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._device == "cuda")


class Graphs:
    """Functions of fixed buffers, captured so that one launch replays all their kernels."""

    def __init__(self, *, capture: bool) -> None:
        self._pool = torch.cuda.graph_pool_handle() if capture else None
        # All graphs share one stream, since cuBLAS keeps a workspace for each stream that it meets.
        self._capture_stream: Any = torch.cuda.Stream() if capture else None  # type: ignore[no-untyped-call]

    def add(self, function: Callable[[], None]) -> Callable[[], None]:
        """Add the largest first, so that the rest fit in its memory. No two may run at once."""
        if self._pool is None:
            return function
        # Triton compiles and cuBLAS allocates on a first call, which must therefore not be the captured one.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            function()
        torch.cuda.current_stream().wait_stream(self._capture_stream)
        graph = torch.cuda.CUDAGraph()
        with _no_garbage_collection(), torch.cuda.graph(graph, pool=self._pool, stream=self._capture_stream):
            function()
        return graph.replay


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying an old graph while a new one is being captured would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
