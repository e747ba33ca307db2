"""Proposes what followed the last time that a sequence's text ended as it does now.

It pays when a reply repeats its prompt or itself, as edits, quotations and the arguments of calls do.
"""

from ringmill.actors.executor.speculation.chances import (
    FROM_THE_MODEL,
    LONGEST_MATCH,
    chance_of,
    kind_of_match,
)
from ringmill.actors.executor.speculation.proposals import Proposals, propose
from ringmill.shm.arrays import Ints
from ringmill.shm.compiled import compiled, helper

# In a text that repeats, a match that is this long is likely to be at the right place.
_ENOUGH = 2 * LONGEST_MATCH


@helper
def longest_match(text: Ints) -> tuple[int, int]:
    """The longest ending of the text that it has had before: its length, and the position after it there.

    Of equally long ones it takes the latest.
    """
    last = len(text) - 1
    best = after = 0
    for end in range(last - 1, -1, -1):
        if text[end] != text[last]:
            continue
        length = 1
        while length <= end and length < _ENOUGH and text[end - length] == text[last - length]:
            length += 1
        if length > best:
            best = length
            after = end + 1
            if length == _ENOUGH:
                break
    return best, after


@compiled
def look_up(proposals: Proposals, leave_to_the_model: bool) -> None:
    """Go on from each sequence's proposals so far, or only where that is a better guess than the model's."""
    for slot in proposals.slots[: proposals.slot_count[0]]:
        draft = proposals.drafts[slot]
        if draft.length == draft.room:
            continue
        tokens = proposals.table.tokens[slot]
        tallies = proposals.tallies[slot]
        length, source = longest_match(tokens[: draft.start + draft.length])
        if length == 0:
            continue
        if leave_to_the_model and chance_of(tallies, kind_of_match(length)) < chance_of(
            tallies, FROM_THE_MODEL
        ):
            continue
        # If a token is right, the match is longer by one. The source may run on into these very proposals.
        while propose(proposals, slot, tokens[source], kind_of_match(length)):
            source += 1
            length += 1
