"""Finds the request that keeps killing the actors, so that it fails and its neighbours do not.

When the actors die, each sequence that was running is charged with a crash. It is cleared of them all as soon
as it makes a token. A request has as many crashes as its worst sequence, and the more it has, the more
apart from the others it is run. So the last crash, which fails it, can only have been its own doing.
"""

from collections.abc import Iterable

from ringmill.front.request import Request
from ringmill.front.sequence import Sequence
from ringmill.shm.table import State, Table

# With this many, a request is a suspect. It gets slots only when the suspects before it have made a token.
SUSPECT_CRASHES = 2
# With this many, nothing else gets a slot until it has made a token.
RUN_ALONE_CRASHES = 3
# With this many, it fails.
MAX_CRASHES = 4


def record_crash(table: Table, assigned: Iterable[Sequence]) -> None:
    """Charge the sequences that were running."""
    assigned = list(assigned)
    running = [sequence for sequence in assigned if table.state[sequence.slot] == State.RUNNING]
    # If none had started, it was starting one that killed the scheduler.
    for sequence in running or assigned:
        sequence.crashes = _sequence_crashes(sequence) + 1
        sequence.tokens_at_crash = sequence.tokens


def crashes_without_progress(request: Request) -> int:
    if request.done:
        return 0
    return max(_sequence_crashes(sequence) for group in request.prompts for sequence in group.sequences())


def _sequence_crashes(sequence: Sequence) -> int:
    tokens = sequence.tokens
    if sequence.inbox is not None and sequence.traits.draws_tokens:
        tokens = int(sequence.inbox["tokens"])
    made_progress = sequence.finish_reason is not None or tokens != sequence.tokens_at_crash
    return 0 if made_progress else sequence.crashes
