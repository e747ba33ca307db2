"""A request in the front: its prompts, their sequences, and the caller who waits for them."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import trio

from ringmill.actors.errors import RingmillError
from ringmill.front.arena import Lease
from ringmill.front.memory import Reservation
from ringmill.front.sequence import Sequence
from ringmill.inputs.processor import CheckedPrompt, CheckedRequest
from ringmill.loading.adapters.adapter import Adapter
from ringmill.outputs import FinishReason, Logprobs, Output, Result
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.traits import SHARED_PREFILL


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """One prompt, and the sequences that continue it."""

    ids: Ints
    seed: int
    max_tokens: int
    echo: str
    samples: list[Sequence]  # or beams
    prefill: Sequence | None = None  # the shared prefill, if it needs one
    cached_tokens: int = 0
    second_text: int = 0  # see SETTINGS

    def sequences(self) -> list[Sequence]:
        return [self.prefill, *self.samples] if self.prefill else self.samples

    def forks(self) -> int:
        """How many of the samples could start from a shared prefill. A search makes its own forks."""
        if not self.max_tokens or self.samples[0].traits.in_beam_search:
            return 0
        return sum(1 for sample in self.samples if not sample.tokens)

    @property
    def prefill_has_work(self) -> bool:
        """A shared prefill leaves the last token, so in a prompt of one token it has nothing to compute."""
        return self.prefill is not None and len(self.ids) > 1


class Request:
    """One call's work, from its checking to its last chunk.

    The front writes to it, and its caller waits on it and reads from it. Both run in the same trio loop.
    """

    def __init__(self, checked: CheckedRequest, *, streaming: bool, size: int, patient: bool) -> None:
        self.params = checked.params
        self.settings = checked.settings
        self.streaming = streaming
        self.request_ids: tuple[str, ...] = ()  # what a client may call it
        self.arrived_at = time.monotonic()
        self.weight_version = 0
        self.adapter: Adapter | None = None  # the version that it runs on, until it ends
        self.size = size  # roughly its bytes, without its outputs
        self.logprob_bytes = 8 * checked.logprob_count  # at most
        self.patient = patient  # It is never refused for want of memory.
        self.memory: Reservation | None = None  # while its caller is inside `Engine.running`

        # On its way to the actors.
        self.accepted = False  # It has passed every check.
        self.started = False  # It has had a slot.
        self.queue_order = (0, 0)  # its priority, and its number among arrivals
        self.needs_slots: deque[list[Sequence]] = deque()  # Each entry takes all its slots at once.
        self.grammar_key = 0
        self.adapter_place = 0
        self.lease: Lease | None = None  # on the arena, while any of its sequences has a slot
        self.settings_row: Array = checked.settings.row  # with the ranges of that lease
        self.crashes = 0  # as of the last restart; see crashes.py

        # On its way back.
        self.unfinished = 0  # samples or beams
        self.error: RingmillError | None = None
        self.executor_message = ""  # why the executor failed a sequence, if it does
        self._unread: dict[Sequence, None] = {}  # an ordered set of those that have a chunk for the stream
        self._waiters = trio.lowlevel.ParkingLot()
        self._gathering = False  # Its stream wants to hear of nothing but the end.

        self.prompts: list[SequenceGroup] = []
        for prompt in checked.prompts:
            self._add_prompt(prompt)

    # For the caller.

    @property
    def done(self) -> bool:
        return self.unfinished == 0

    @property
    def exhausted(self) -> bool:
        """Whether every chunk has been taken."""
        return self.done and not self._unread

    async def wait_until_accepted(self) -> None:
        while not self.accepted and not self.done:
            await self._waiters.park()
        self._raise_any_error()

    async def wait_until_done(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.done:
            await self._waiters.park()
        self._raise_any_error()

    async def wait_for_a_chunk(self) -> None:
        """Wait until `take_chunks` would not."""
        while not self._unread and not self.done:
            await self._waiters.park()

    async def take_chunks(self, gather: float = 0) -> list[Output]:
        """Wait for all that is new: a chunk for each sequence that has any. At the end, there are none.

        It first lets tokens `gather` for so many seconds, unless the request ends sooner.
        """
        if gather and not self.done:
            await self._wait_for_the_end(gather)
        elif self._unread or self.done:
            await trio.lowlevel.checkpoint()
        await self.wait_for_a_chunk()
        if not self._unread:
            self._raise_any_error()
        unread = self._unread
        self._unread = {}
        return [self._take_chunk(sequence) for sequence in unread]

    def result(self, prompt_index: int) -> Result:
        """What has come of one prompt so far. Its outputs' indices count within the prompt."""
        group = self.prompts[prompt_index]
        outputs = [
            sample.output(sample.sample_index, self.weight_version, group.echo)
            for sample in group.samples
            if not sample.absent
        ]
        return Result(group.ids, outputs, self.prompt_logprobs(prompt_index), group.cached_tokens)

    def outputs(self) -> Iterator[Output]:
        """Every output of a finished request. Their indices count across its prompts."""
        return (
            self._take_chunk(sample)
            for group in self.prompts
            for sample in group.samples
            if not sample.absent
        )

    def prompt_logprobs(self, prompt_index: int) -> Logprobs | None:
        """They are ready as soon as any of the prompt's sequences has a token or has ended."""
        group = self.prompts[prompt_index]
        prefill = group.prefill
        if prefill is None or not prefill.columns:
            return None
        if group.prefill_has_work and prefill.finish_reason != "length":
            return None
        prefill.allocate(bytes_per_token=0)
        assert prefill.column_ids is not None and prefill.column_values is not None
        # Nothing predicts the first token.
        prefill.column_ids[0] = 0
        prefill.column_values[0] = np.nan
        return prefill.logprobs(0, prefill.capacity)

    # For the front.

    def accept(self) -> None:
        self.accepted = True
        self._waiters.unpark_all()

    def notify(self, sequence: Sequence) -> None:
        """The sequence has new tokens or has ended. A caller that does not stream is woken only once."""
        if self.streaming and sequence.traits.generates and not sequence.absent:
            self._unread[sequence] = None
        if self.done or (self.streaming and not self._gathering):
            self._waiters.unpark_all()

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        self.unfinished -= 1
        if self.memory:  # The output stays here for as long as its caller takes to read it.
            self.memory.count_output(sequence.output_bytes)
        self.notify(sequence)

    def end_early(self, error: RingmillError | None) -> None:
        """Its caller gets the error, or without one, what has been made so far."""
        self.error = error
        self.needs_slots.clear()
        for group in self.prompts:
            for sample in group.samples:
                if sample.finish_reason is None:
                    sample.keep_partial_output()
                    if error is None:
                        self.finish(sample, "abort")
                    sample.inbox = None
        self.unfinished = 0
        self._waiters.unpark_all()

    def start_over(self) -> None:
        """The actors have lost it, so all of it that has not finished needs slots again."""
        self.needs_slots.clear()
        for group in self.prompts:
            self._ask_for_slots(group)

    async def _wait_for_the_end(self, seconds: float) -> None:
        self._gathering = True
        try:
            with trio.move_on_after(seconds):
                await self._waiters.park()
        finally:
            self._gathering = False

    def _add_prompt(self, prompt: CheckedPrompt) -> None:
        index = len(self.prompts)
        settings = self.settings
        samples = [
            Sequence(index, number, settings.traits, prompt.max_tokens, 1 + settings.logprobs)
            for number in range(self.params.n)
        ]
        group = SequenceGroup(prompt.ids, prompt.seed, prompt.max_tokens, prompt.echo, samples)
        group.second_text = prompt.second_text
        if settings.prompt_logprobs >= 0 or (len(samples) > 1 and group.forks() and len(prompt.ids) > 1):
            group.prefill = Sequence(index, 0, SHARED_PREFILL, len(prompt.ids), 1 + settings.prompt_logprobs)
        self.prompts.append(group)
        self.unfinished += len(samples)

        self._ask_for_slots(group)
        if not prompt.max_tokens and not group.prefill_has_work:
            for sample in samples:
                self.finish(sample, "length")

    def _ask_for_slots(self, group: SequenceGroup) -> None:
        if (prefill := group.prefill) and group.prefill_has_work:
            owes_logprobs = prefill.columns and prefill.finish_reason is None
            if owes_logprobs or group.forks() > 1:
                self.needs_slots.append([prefill])
        unfinished = [sample for sample in group.samples if sample.finish_reason is None]
        if not (group.max_tokens and unfinished):
            return
        if self.settings.traits.in_beam_search:
            self.needs_slots.append(unfinished)
        else:
            self.needs_slots.extend([sample] for sample in unfinished)

    def _take_chunk(self, sequence: Sequence) -> Output:
        sequence.read_inbox()
        prefix = "" if sequence.first_chunk_read else self.prompts[sequence.prompt_index].echo
        index = sequence.prompt_index * self.params.n + sequence.sample_index
        chunk = sequence.output(index, self.weight_version, prefix, sequence.tokens_read, sequence.bytes_read)
        sequence.tokens_read = sequence.tokens
        sequence.bytes_read = sequence.visible_bytes
        sequence.first_chunk_read = True
        return chunk

    def _raise_any_error(self) -> None:
        if self.error:
            raise self.error
