"""How long the GPU is busy, by the driver's own count.

That is nvidia-smi's `utilization.gpu`. It is read from the library behind nvidia-smi, so that each sample
has its own time, however the output of a program would be buffered.
"""

import ctypes
import threading
import time
from collections.abc import Awaitable, Callable

import trio

from ringmill.actors.errors import RingmillError
from ringmill.tools.bench.gpu.report import Skipped

_LIBRARY = "libnvidia-ml.so.1"
_NOT_SUPPORTED = 3  # NVML_ERROR_NOT_SUPPORTED
_POLL_SECONDS = 0.02
# The driver reports each period's use when that period has ended, and a period may be as long as this.
_DRIVER_PERIOD_SECONDS = 1.0


class Utilization:
    """One GPU's counter. It counts the kernels of every process."""

    def __init__(self, uuid: str) -> None:
        try:
            self._library = ctypes.CDLL(_LIBRARY)
        except OSError:
            raise Skipped(f"The driver's {_LIBRARY} is not installed.") from None
        self._handle = ctypes.c_void_p()
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(self._handle))
        self._read_share()  # A GPU without the counter is found before any work is done.

    async def busy_seconds(self, work: Callable[[], Awaitable[None]]) -> float:
        """For how long a kernel was running while `work` ran."""
        done = threading.Event()

        async def work_and_settle() -> None:
            try:
                await work()
                await trio.sleep(_DRIVER_PERIOD_SECONDS)
            finally:
                done.set()

        await trio.sleep(_DRIVER_PERIOD_SECONDS)  # Earlier work must have left the counter.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work_and_settle)
            return await trio.to_thread.run_sync(self._sum_until, done, abandon_on_cancel=True)

    def _sum_until(self, done: threading.Event) -> float:
        seconds = 0.0
        last = time.perf_counter()
        while not done.wait(_POLL_SECONDS):
            now = time.perf_counter()
            seconds += self._read_share() * (now - last)
            last = now
        return seconds

    def _read_share(self) -> float:
        percents = (ctypes.c_uint * 2)()  # of the time with a kernel, and of the time with memory traffic
        self._call("nvmlDeviceGetUtilizationRates", self._handle, percents)
        return int(percents[0]) / 100

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status == _NOT_SUPPORTED:
            raise Skipped("The driver does not count this GPU's use, as when it is divided by MIG.")
        if status:
            raise RingmillError(f"The driver's {name} failed with error {status}.")
