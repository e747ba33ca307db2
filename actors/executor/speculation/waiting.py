"""Decides whether a GPU's next step is to wait for this one's tokens.

A step that is launched early keeps the device busy, but it can have no drafts, since they go on from tokens
that the host does not have yet. So a step waits only where a draft is likely to be right.

The choice never reads a sequence's last token, even if that has come. Timing therefore has no part in it, and
a request that runs alone always gets the same drafts.
"""

from ringmill.actors.executor.speculation.chances import chance_of, kind_of_match
from ringmill.actors.executor.speculation.look_up import longest_match
from ringmill.actors.executor.speculation.proposals import Proposals
from ringmill.shm.compiled import compiled

_LEAST_CHANCE = 0.45  # By the priors, that is a match of three tokens.


@compiled
def is_worth_waiting(proposals: Proposals) -> bool:
    for slot in proposals.slots[: proposals.slot_count[0]]:
        if proposals.table.settings[slot].grammar:
            return True  # Its masks wait for the token anyway.
        length, _ = longest_match(proposals.table.tokens[slot, : proposals.drafts[slot].start - 1])
        if length and chance_of(proposals.tallies[slot], kind_of_match(length)) >= _LEAST_CHANCE:
            return True
    return False
