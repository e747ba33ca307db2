"""A request in the front: its prompts, its sequences, and the caller who waits for them."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import trio

from ringmill.actors.errors import RingmillError
from ringmill.front.arena import Lease
from ringmill.front.sequence import Sequence
from ringmill.inputs.settings import EncodedSettings
from ringmill.outputs import FinishReason, Logprobs, Output, Result
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.traits import Role


@dataclass(slots=True, eq=False)
class Branches:
    """One prompt, and the sequences that grow from it."""

    ids: Ints
    seed: int
    max_tokens: int
    echo: str
    stem: Sequence | None
    samples: list[Sequence]
    cached_tokens: int = 0

    def unstarted(self) -> int:
        return sum(not sample.tokens for sample in self.samples)


class Request:
    def __init__(self, params: SamplingParams, rules: EncodedSettings, *, streaming: bool) -> None:
        self.params, self.rules, self.streaming = params, rules, streaming
        self.prompts: list[Branches] = []
        self.unseated: deque[list[Sequence]] = deque()  # each entry takes its slots at once
        self.lease: Lease | None = None
        self.settings: Array = rules.settings
        self.grammar_key = 0
        self.arrived_at = time.monotonic()
        self.accepted = False  # nothing can refuse it any more
        self.error: RingmillError | None = None
        self.complaint = ""  # the executor's, for when it fails a sequence
        self.unfinished = 0
        self.place = (0, 0)  # in the waiting line
        self.ids: tuple[str, ...] = ()  # what a client may call it
        self.weight_version = 0
        self.strikes = 0  # those that stood at the last restart
        self._news: dict[Sequence, None] = {}
        self._waiters = trio.lowlevel.ParkingLot()

    def add_prompt(self, ids: Ints, seed: int, max_tokens: int, echo: str) -> None:
        number = len(self.prompts)
        params = self.params
        scored = self.rules.prompt_logprobs >= 0
        role = Role.BEAM if params.use_beam_search else Role.SAMPLE
        columns = int(self.settings["logprobs"][0]) + 1
        samples = [Sequence(number, sample, role, max_tokens, columns) for sample in range(params.n)]
        stem = None
        if scored or (max_tokens and role == Role.SAMPLE and params.n > 1 and len(ids) > 1):
            stem = Sequence(number, 0, Role.SHARED_PREFILL, len(ids), self.rules.prompt_logprobs + 1)
        self.prompts.append(Branches(ids, seed, max_tokens, echo, stem, samples))
        self.unfinished += len(samples)

        self._unseat(self.prompts[-1])
        if not max_tokens and (not stem or len(ids) == 1):
            for sample in samples:
                self.finish(sample, "length")

    def unseat_the_rest(self) -> None:
        """List again, as waiting for a slot, all that has not finished."""
        self.unseated.clear()
        for branches in self.prompts:
            self._unseat(branches)

    def standing_strikes(self) -> int:
        sequences = (each for branches in self.prompts for each in (branches.stem, *branches.samples) if each)
        return 0 if self.done else max(sequence.standing_strikes() for sequence in sequences)

    def abandon(self, error: RingmillError | None) -> None:
        self.error = error
        self.unseated.clear()
        for branches in self.prompts:
            for sample in branches.samples:
                if sample.finish_reason is None:
                    if sample.role == Role.SAMPLE:
                        sample.catch_up()
                    if error is None:
                        self.finish(sample, "abort")
                    sample.inbox = None
        self.unfinished = 0
        self.wake()

    @property
    def done(self) -> bool:
        return self.unfinished == 0

    @property
    def exhausted(self) -> bool:
        """Whether every chunk has been taken."""
        return self.done and not self._news

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        self.unfinished -= 1
        self.announce(sequence)

    def announce(self, sequence: Sequence) -> None:
        if self.streaming and not sequence.absent and sequence.role != Role.SHARED_PREFILL:
            self._news[sequence] = None
        if self.streaming or self.done:
            self.wake()

    def wake(self) -> None:
        self._waiters.unpark_all()

    async def wait_until_accepted(self) -> None:
        while not self.accepted and not self.done:
            await self._waiters.park()
        self._raise_any_error()

    async def wait_until_done(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.done:
            await self._waiters.park()
        self._raise_any_error()

    async def take_chunks(self) -> list[Output]:
        """All that is new, one chunk for each sequence that has any; none once all has been taken."""
        if self._news or self.done:
            await trio.lowlevel.checkpoint()
        while not self._news and not self.done:
            await self._waiters.park()
        if not self._news:
            self._raise_any_error()
        news, self._news = self._news, {}
        return [self._take(sequence) for sequence in news]

    def result(self, number: int) -> Result:
        """What has come of a prompt so far. Indices count within the prompt."""
        branches = self.prompts[number]
        outputs = [
            sample.output(sample.sample, self.weight_version, branches.echo)
            for sample in branches.samples
            if not sample.absent
        ]
        return Result(branches.ids, outputs, self.prompt_logprobs(number), branches.cached_tokens)

    def outputs(self) -> Iterator[Output]:
        """Every output of a finished request. Indices count across its prompts."""
        return (
            self._take(sample)
            for branches in self.prompts
            for sample in branches.samples
            if not sample.absent
        )

    def prompt_logprobs(self, number: int) -> Logprobs | None:
        """Ready as soon as any of the prompt's sequences has a token or has ended."""
        stem = self.prompts[number].stem
        if stem is None or not stem.columns or (stem.finish_reason != "length" and stem.capacity > 1):
            return None
        stem.allocate(0)
        assert stem.column_ids is not None and stem.column_values is not None
        stem.column_ids[0], stem.column_values[0] = 0, np.nan
        return stem.logprobs(0, stem.capacity)

    def _unseat(self, branches: Branches) -> None:
        stem = branches.stem
        left = [sample for sample in branches.samples if sample.finish_reason is None]
        unscored = stem and stem.columns and stem.finish_reason is None
        forks = branches.max_tokens and not self.params.use_beam_search and branches.unstarted() > 1
        if stem and len(branches.ids) > 1 and (unscored or forks):
            self.unseated.append([stem])
        if branches.max_tokens and left:
            self.unseated += [left] if self.params.use_beam_search else ([sample] for sample in left)

    def _take(self, sequence: Sequence) -> Output:
        sequence.catch_up()
        prefix = "" if sequence.begun else self.prompts[sequence.prompt].echo
        index = sequence.prompt * self.params.n + sequence.sample
        chunk = sequence.output(index, self.weight_version, prefix, sequence.tokens_read, sequence.bytes_read)
        sequence.tokens_read = sequence.tokens
        sequence.bytes_read = sequence.visible
        sequence.begun = True
        return chunk

    def _raise_any_error(self) -> None:
        if self.error:
            raise self.error
