"""Chooses the proposals that a step tries: those that give the most tokens for the time that it will take."""

from ringmill.actors.executor.speculation.costs import Costs
from ringmill.actors.executor.speculation.proposals import Proposals
from ringmill.shm.arrays import Records
from ringmill.shm.compiled import compiled, helper

# Chances and costs are both estimates, so drafts must promise to be this much faster than none.
_LEAST_GAIN = 1.03
_NONE = -1


@helper
def _likeliest_unchosen(proposals: Proposals) -> int:
    """The slot whose next proposal has the best chance, or _NONE."""
    best = _NONE
    best_chance = 0.0
    for slot in proposals.slots[: proposals.slot_count[0]]:
        draft = proposals.drafts[slot]
        if draft.chosen < draft.length and proposals.proposed[slot, draft.chosen].chance > best_chance:
            best = slot
            best_chance = proposals.proposed[slot, draft.chosen].chance
    return best


@helper
def _take_likeliest(proposals: Proposals, costs: Costs, spent: float, most: int) -> tuple[int, float]:
    """Choose up to `most` proposals, likeliest first. Returns the best count to stop at, and its speed."""
    for slot in proposals.slots[: proposals.slot_count[0]]:
        proposals.drafts[slot].chosen = 0
    positions = proposals.positions[0]
    tokens = float(positions)
    best_count = 0
    best_speed = _LEAST_GAIN * tokens / (costs.by_positions[positions] + spent)
    for count in range(1, most + 1):
        slot = _likeliest_unchosen(proposals)
        if slot == _NONE:
            break
        draft = proposals.drafts[slot]
        tokens += proposals.proposed[slot, draft.chosen].chance
        draft.chosen += 1
        speed = tokens / (costs.by_positions[positions + count] + spent)
        if speed > best_speed:
            best_count = count
            best_speed = speed
    return best_count, best_speed


@helper
def choose(proposals: Proposals, costs: Costs, spent: float) -> float:
    """Set each draft's `chosen`. `spent` is what drafting has cost. Returns the tokens for a unit of cost."""
    count, speed = _take_likeliest(proposals, costs, spent, proposals.most_positions - proposals.positions[0])
    _take_likeliest(proposals, costs, spent, count)
    return speed


@compiled
def write_drafts(proposals: Proposals, costs: Costs, spent: float, plan: Records) -> None:
    """Choose, and say in the plan how many drafted tokens each row has."""
    choose(proposals, costs, spent)
    for slot in proposals.slots[: proposals.slot_count[0]]:
        draft = proposals.drafts[slot]
        plan[draft.row].drafts = draft.chosen
