"""The figures that the GPU backend is meant to reach."""

from collections.abc import Callable
from typing import NamedTuple


class Target(NamedTuple):
    """One of them, in words and as a test."""

    words: str
    is_met_by: Callable[[float], bool]

    def judge(self, figure: float, *, is_rehearsal: bool) -> str:
        if is_rehearsal:
            return f"Target: {self.words}, not judged in a rehearsal."
        return f"Target: {self.words}, {'met' if self.is_met_by(figure) else 'MISSED'}."


STEP = Target("at most 1.3x", lambda times_the_floor: times_the_floor <= 1.3)
BUSY = Target("at least 95%", lambda share: share >= 0.95)
BEAMS = Target("under 110 ms on an H100", lambda seconds: seconds < 0.110)
