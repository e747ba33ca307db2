"""Bounds the time that masks add to a step, since every stream waits for them.

Each mask has some time free, which shrinks in a step that has very many. What a request's masks take beyond
that is its overrun. The requests that overrun share one allowance in each step, and owe the rest. When they
owe too much between them, those that owe most fail.

llguidance does not report the work that a mask took, so this goes by CPU time. That decides only whether a
request fails, and never which tokens it gets.
"""

from collections.abc import Mapping

from ringmill.actors.grammars import GrammarLimits

# The most that may be owed, in steps' allowances. It lets through a grammar with a few slow masks.
_STEPS_OF_CREDIT = 10
# A request may always owe this much, since a grammar's first masks are slow, and many may start at once.
_SMALL_DEBT_SECONDS = 0.025
# All of a step's masks have so many allowances free, or so many times what the model took, if that is more.
_FREE_ALLOWANCES = 5
_FREE_MODEL_STEPS = 2


def free_seconds_a_mask(limits: GrammarLimits, masks: int, model_seconds: float) -> float:
    """Without a bound on their sum, a thousand masks that are each just quick enough would be a stall."""
    in_all = max(_FREE_ALLOWANCES * limits.slow_mask_seconds, _FREE_MODEL_STEPS * model_seconds)
    return min(limits.ordinary_mask_seconds, min(in_all, limits.most_free_seconds) / masks)


class MaskBudget:
    """Keeps account of each request's overruns."""

    def __init__(self, allowance: float) -> None:
        self._allowance = allowance
        self.credit = _STEPS_OF_CREDIT * allowance
        self._debts: dict[float, float] = {}

    def charge(self, overruns: Mapping[float, float]) -> list[float]:
        """Take each request's overrun in a step, in seconds. Returns the requests that must fail."""
        owed = {request: self._debts.get(request, 0) + overrun for request, overrun in overruns.items()}
        debtors = sorted((request for request in owed if owed[request] > 0), key=owed.__getitem__)
        self._debts = {request: max(0, owed[request] - self._allowance / len(debtors)) for request in debtors}
        total = sum(self._debts.values())
        failed = []
        while total > self.credit and self._debts[debtors[-1]] > _SMALL_DEBT_SECONDS:
            failed.append(debtors.pop())
            total -= self._debts.pop(failed[-1])
        return failed


def spare_after(spare: float, overrun: float) -> float:
    """How far the next request in a step may overrun, after one that had `spare` seconds and took these.

    It shrinks, so that a hundred requests that hang do not each get the whole credit. It shrinks by half at
    most, so that one that hangs does not starve the next.
    """
    return max(spare - max(overrun, 0), spare / 2, _SMALL_DEBT_SECONDS)
