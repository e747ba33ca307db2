"""What can be read from the GPU itself."""

import itertools
import subprocess
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import PackageNotFoundError, version

import trio

_PACKAGES = ("ringmill", "torch", "triton", "numba", "numpy", "transformers")
_POLL_MILLISECONDS = 20
# The driver reports each period's use when that period has ended, and a period may be as long as this.
_DRIVER_PERIOD_SECONDS = 1.0


def nvidia_smi(*fields: str) -> list[str]:
    """The command that prints these fields of the GPU that torch uses."""
    import torch

    uuid = torch.cuda.get_device_properties().uuid
    return ["nvidia-smi", f"--id=GPU-{uuid}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]


def describe_device() -> str:
    lines = [subprocess.check_output(nvidia_smi("name", "memory.total", "driver_version"), text=True).strip()]
    for package in _PACKAGES:
        try:
            lines.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            lines.append(f"{package} is not installed")
    return "\n".join(lines)


def measure_bandwidth() -> float:
    """How many bytes a second the GPU can read from its memory."""
    import torch

    values = torch.rand(1 << 28, device="cuda")
    events = [torch.Event("cuda", enable_timing=True) for _ in range(12)]
    for event in events:
        values.sum()
        event.record()
    events[-1].synchronize()
    milliseconds = min(first.elapsed_time(second) for first, second in itertools.pairwise(events))
    size = values.nbytes
    del values
    torch.cuda.empty_cache()
    return size / (milliseconds / 1000)


async def busy_seconds(work: Callable[[], Awaitable[None]]) -> float:
    """For how long a kernel was running while `work` ran, by the driver's own count."""
    command = [*nvidia_smi("utilization.gpu"), f"--loop-ms={_POLL_MILLISECONDS}"]
    await trio.sleep(_DRIVER_PERIOD_SECONDS)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            process.stdout.readline()  # It takes a while to start.
            began = time.perf_counter()
            await work()
            await trio.sleep(_DRIVER_PERIOD_SECONDS)
        finally:
            process.terminate()
        seconds = time.perf_counter() - began
        percents = [int(line.split()[0]) for line in process.stdout]
    return seconds * sum(percents) / len(percents) / 100
