"""Decides which drafted tokens stand.

A sequence with a draft has a row of logits for its own last token, and one for each drafted token. A token is
drawn from each row exactly as it would have been in a step of its own. The draft stands for as long as it
has what was drawn, and the rows after that count for nothing:

    row's input    the     quick   brown   dog
    drawn          quick   brown   fox     (void)      Two are accepted, and the step gives three tokens.

Most sequences have all their rows drawn at once. One with a grammar or a processor goes in rounds, a row at a
time, and only while its draft stands. So neither is ever shown a text that the model did not write.
"""

from ringmill.actors.executor.sampling.logprobs import record_count
from ringmill.actors.executor.sampling.workspace import Turn, Workspace
from ringmill.shm.arrays import Record
from ringmill.shm.compiled import compiled, inlined
from ringmill.shm.records import NO_TOKEN

# Slow grammars or processors cut their drafts short, so that they do not hold up a step many times over.
MOST_ROUND_SECONDS = 0.05


@inlined
def goes_in_rounds(settings: Record) -> bool:
    return bool(settings.grammar != 0 or settings.processors[1] > settings.processors[0])


@inlined
def _drew_the_draft(logit_row: Record) -> bool:
    return bool(logit_row.drafted != NO_TOKEN and logit_row.token == logit_row.drafted)


@inlined
def is_accepted(space: Workspace, row: int) -> bool:
    """Whether the row after this one counts, given that this one does. Call it after the last round."""
    return _drew_the_draft(space.rows[row]) and space.rows[row + 1].turn == Turn.PAST


@compiled
def end_round(space: Workspace) -> bool:
    """Give the turn to the rows after those that have drawn their drafts. Tells whether there are any."""
    any_now = False
    is_next = False
    for logit_row in space.rows[: space.row_count[0]]:
        if logit_row.turn == Turn.NOW:
            logit_row.turn = Turn.PAST.value
            is_next = _drew_the_draft(logit_row)
        else:
            if is_next:
                logit_row.turn = Turn.NOW.value
                any_now = True
            is_next = False
    return any_now


@compiled
def drop_void_logprobs(space: Workspace) -> int:
    """Keep only the LOGPROBS records of the rows that count. Returns how many are left."""
    kept = 0
    counts = True
    for row in range(space.row_count[0]):
        logit_row = space.rows[row]
        if counts:
            for index in range(record_count(space.table.settings[logit_row.slot].logprobs)):
                space.logprob_records[kept] = space.logprob_records[logit_row.first_record + index]
                kept += 1
        is_last_of_its_sequence = logit_row.drafted == NO_TOKEN
        counts = is_last_of_its_sequence or (counts and is_accepted(space, row))
    return kept
