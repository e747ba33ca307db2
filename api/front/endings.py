"""What the front does when a sequence's last record comes."""

import numpy as np

from ringmill.actors.errors import RequestError
from ringmill.front.pooling import PoolingRequest
from ringmill.front.request import Request, SequenceGroup
from ringmill.front.sequence import Sequence
from ringmill.shm.records import Ending
from ringmill.shm.table import CANDIDATE, Table

_OVERFLOW = (
    "the model's logits are NaN or -inf for every token. Its weights are finite, so its arithmetic "
    "overflowed. Use a wider --dtype and --kv-cache-dtype, or weights from before their training diverged."
)
_WITHOUT_A_RESULT = (Ending.NO_TOKEN, Ending.FAILED)


def note_cached_tokens(table: Table, request: Request, sequence: Sequence) -> None:
    """The count is known once the sequence has a token or has ended."""
    group = request.prompts[sequence.prompt_index]
    computed_the_prompt = group.prefill if group.prefill_has_work else group.samples[0]
    if sequence is computed_the_prompt:
        group.cached_tokens = min(int(table.cached[sequence.slot]), len(group.ids))


def end_sequence(table: Table, request: Request, sequence: Sequence, ending: Ending) -> RequestError | None:
    """Finish the sequence, or return the error that its whole request must fail with."""
    group = request.prompts[sequence.prompt_index]
    traits = sequence.traits
    # A search may find fewer results than it has beams, but it must find one.
    may_be_absent = traits.in_beam_search and sequence.sample_index > 0
    if ending in _WITHOUT_A_RESULT and not may_be_absent:
        return RequestError(_why_no_result(request, ending))

    note_cached_tokens(table, request, sequence)

    if isinstance(request, PoolingRequest):
        start, end = table.settings["vector"][sequence.slot]
        request.store(sequence, table.arena[start:end].view(np.float32))
    elif traits.ends_with_prefill:
        _finish_prefill(request, group, sequence)
    elif not traits.in_beam_search:
        _finish(request, sequence)
    elif sequence is group.samples[-1]:  # A search's beams end in order, so all have come.
        _finish_search(table, request, group.samples)
    return None


def _why_no_result(request: Request, ending: Ending) -> str:
    if ending == Ending.FAILED:
        return request.executor_message
    # The samplers treat a NaN as a token that is ruled out, so they cannot tell the two causes apart.
    if _can_rule_out_tokens(request):
        return (
            "No token is possible: the request's masks, grammar and processors rule out every one. "
            f"If it fails without them too, {_OVERFLOW}"
        )
    return f"No token can be drawn: {_OVERFLOW}"


def _can_rule_out_tokens(request: Request) -> bool:
    settings = request.settings
    has_lists = any(not name.startswith("stop_") for name in settings.arena_parts)
    return bool(has_lists or settings.grammar or request.params.min_tokens)


def _finish(request: Request, sequence: Sequence) -> None:
    assert sequence.inbox is not None
    sequence.read_inbox()
    ending = Ending(int(sequence.inbox["ending"]))
    if ending == Ending.STOP_STRING:
        sequence.stop_reason = request.params.stop[sequence.inbox["stop"]]
    elif ending == Ending.STOP_ID:
        last = int(sequence.ids[sequence.tokens - 1])
        if last in request.params.stop_token_ids:  # EOS gives no stop_reason.
            sequence.stop_reason = last
    sequence.absent = ending in _WITHOUT_A_RESULT
    request.finish(sequence, "length" if ending == Ending.LENGTH else "stop")


def _finish_prefill(request: Request, group: SequenceGroup, prefill: Sequence) -> None:
    prefill.finish_reason = "length"
    if request.memory:
        request.memory.count_output(8 * prefill.columns * prefill.capacity)
    if group.max_tokens == 0:  # Only the prompt's logprobs were wanted, so the samples never run.
        for sample in group.samples:
            request.finish(sample, "length")


def _finish_search(table: Table, request: Request, beams: list[Sequence]) -> None:
    for beam in beams:
        beam.score = float(table.score[beam.slot])
        _finish(request, beam)
    if beams[0].columns:
        _gather_beam_logprobs(table, beams)


def _gather_beam_logprobs(table: Table, beams: list[Sequence]) -> None:
    """Give each result the logprobs along its own path.

    Each step's top tokens were stored under the slot that the beam had at that step, and beams change slots.
    """
    start, end = table.settings["beam_paths"][beams[0].slot]
    paths = table.arena[start:end].view(CANDIDATE).reshape(len(beams), -1)
    steps = max(beam.tokens for beam in beams)
    ids = np.stack([np.asarray(beam.column_ids)[:steps] for beam in beams])
    values = np.stack([np.asarray(beam.column_values)[:steps] for beam in beams])
    for beam, padded_path in zip(beams, paths, strict=True):
        assert beam.column_ids is not None and beam.column_values is not None
        length = beam.tokens
        path = padded_path[:length]
        sources = table.settings["sample_index"][path["slot"]], np.arange(length)
        beam.column_ids[:length] = ids[sources]
        beam.column_values[:length] = values[sources]
        beam.column_ids[:length, 0] = path["rank"]
        beam.column_values[:length, 0] = path["logprob"]
