"""Adding to a latency histogram, from a kernel or from Python."""

from ringmill.shm.arrays import Array
from ringmill.shm.compiled import compiled
from ringmill.shm.counters import LATENCY_BOUNDS


@compiled
def observe(latencies: Array, which: int, seconds: float) -> None:
    bucket = 0
    for bound in LATENCY_BOUNDS:
        bucket += seconds > bound
    latencies[which, bucket] += 1
    latencies[which, -1] += seconds
