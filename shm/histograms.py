"""Adding to a histogram, from a kernel or from Python."""

from ringmill.shm.arrays import Array
from ringmill.shm.compiled import compiled
from ringmill.shm.counters import LATENCY_BOUNDS, PROMPT_TOKENS, TOKEN_BOUNDS


@compiled
def observe(histograms: Array, which: int, value: float) -> None:
    """Count one value in row `which` of histograms[rows, buckets + 1], and add it to the sum."""
    bucket = 0
    for bound in LATENCY_BOUNDS if which < PROMPT_TOKENS else TOKEN_BOUNDS:
        if value > bound:
            bucket += 1
    histograms[which, bucket] += 1
    histograms[which, -1] += value
