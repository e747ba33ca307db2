"""What can be read from the GPU itself. Every function here blocks."""

import itertools
from importlib.util import find_spec


def has_a_gpu() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def gpu_uuid() -> str:
    """The driver's name for the GPU that torch uses. Its index may differ from torch's."""
    import torch

    return f"GPU-{torch.cuda.get_device_properties().uuid}"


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
