"""A grammar's follower: it computes masks, with one llguidance matcher for each sequence."""

import mmap
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from llguidance import LLMatcher

from ringmill.actors.executor.grammars.budget import spare_after
from ringmill.actors.executor.grammars.children import limit_time, peak_memory
from ringmill.actors.executor.grammars.messages import Cause, Failure, MaskOrder, Masks, Row
from ringmill.actors.executor.grammars.reply_matcher import ReplyMatcher

Matcher = LLMatcher | ReplyMatcher

# What consuming a token may take, beside its mask. A new follower consumes a sequence's whole output at once.
_SECONDS_A_TOKEN = 1e-4


class _Progress(NamedTuple):
    """How far one sequence has come in the grammar."""

    matcher: Matcher
    consumed: bytes  # ids, as int32


class Follower:
    """Every row comes with its whole output, so what a follower remembers only saves it work."""

    def __init__(self, start: Matcher, memory_before: int) -> None:
        self._start = start  # It has consumed nothing.
        self._memory_before = memory_before  # what the keeper had before it compiled the grammar
        self._sequences: dict[int, _Progress] = {}  # by slot

    def serve(self, executor: Connection, is_computing: mmap.mmap) -> None:
        """Answer orders. It returns when it is of no more use, and has said so."""
        while True:
            order: MaskOrder = executor.recv()
            spare = order.spare_seconds
            for rows in order.requests:
                is_computing[0] = True
                answer = self._answer(rows, order, spare)
                limit_time(0)
                is_computing[0] = False
                executor.send(answer)
                if isinstance(answer, Failure):
                    return
                spare = spare_after(spare, answer.overrun)

    def _answer(self, rows: list[Row], order: MaskOrder, spare: float) -> Masks | Failure:
        try:
            masks = self._masks(rows, order, spare)
            if masks.errors and self._is_spoiled():
                return Failure(Cause.REFUSED, next(iter(masks.errors.values())))
        except MemoryError:
            self._sequences.clear()  # to make room for the answer
            return Failure(Cause.MEMORY)
        return masks

    def _masks(self, rows: list[Row], order: MaskOrder, spare: float) -> Masks:
        """The process ends as soon as the rows so far have overrun by more than `spare` seconds."""
        ordinary = order.ordinary_seconds
        due = time.thread_time()  # when ordinary masks would have been done
        limit_time(spare + ordinary * len(rows))
        # A beam that took over another's history takes over a copy of its matcher too.
        for slot, parent, _ in rows:
            if parent != slot and (progress := self._sequences.get(parent)):
                self._sequences[slot] = _Progress(progress.matcher.deep_copy(), progress.consumed)

        masks = []
        forced = []
        errors = {}
        for place, (slot, _, output) in enumerate(rows):
            matcher, consumed = self._progress_towards(slot, output)
            tokens = memoryview(output)[len(consumed) :].cast("i")
            due += ordinary + _SECONDS_A_TOKEN * len(tokens)
            limit_time(max(due + spare - time.thread_time(), ordinary))
            for token in tokens:
                matcher.consume_token(token)
            self._sequences[slot] = _Progress(matcher, output)
            if order.most_forced:
                # Asking makes llguidance run on through the forced text, which must not touch later masks.
                forced.append(matcher.deep_copy().compute_ff_tokens()[: order.most_forced])
                continue
            masks.append(matcher.compute_bitmask())
            if matcher.is_error():
                errors[place] = error_of(matcher)
        overrun = time.thread_time() - due
        return Masks(b"".join(masks), errors, overrun, peak_memory() - self._memory_before, forced)

    def _progress_towards(self, slot: int, output: bytes) -> _Progress:
        progress = self._sequences.get(slot)
        if progress and output.startswith(progress.consumed):
            return progress
        return _Progress(self._start.deep_copy(), b"")

    def _is_spoiled(self) -> bool:
        """Copies of a matcher share their lexer, and once that has hit a limit it fails them all."""
        probe = self._start.deep_copy()
        probe.compute_bitmask()
        return probe.is_error()


def error_of(matcher: Matcher) -> str:
    """llguidance follows its message with a dump of its state and of the whole grammar."""
    return matcher.get_error().partition("<state>")[0].strip()[:600] or "llguidance gave no reason"
