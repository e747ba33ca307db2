"""Adding to a latency histogram, from a kernel or from Python."""

from ringmill.shm.arrays import Array
from ringmill.shm.compiled import compiled
from ringmill.shm.counters import LATENCY_BOUNDS


@compiled
def observe(latencies: Array, which: int, seconds: float) -> None:
    """Count one latency in row `which` of the [histograms, buckets + 1] array, and add it to the sum."""
    bucket = 0
    for bound in LATENCY_BOUNDS:
        if seconds > bound:
            bucket += 1
    latencies[which, bucket] += 1
    latencies[which, -1] += seconds
