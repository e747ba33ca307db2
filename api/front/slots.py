"""Gives sequences their slots: fills each one's row of the table and its inbox, and frees both after."""

import itertools

import numpy as np

from ringmill.actors.ports import Ports
from ringmill.front.arena import Arena, Lease
from ringmill.front.inbox import INBOX
from ringmill.front.request import Request
from ringmill.front.sequence import Sequence
from ringmill.inputs.processor import search_words
from ringmill.shm.arrays import Array
from ringmill.shm.traits import SHARED_PREFILL, Role


class SlotAllocator:
    def __init__(self, ports: Ports, longest_token: int) -> None:
        self._table, self._longest_token = ports.table, longest_token
        self.arena = Arena(ports.table.arena)
        self.inboxes = np.zeros(ports.config.slots, INBOX)
        self.seated: dict[int, tuple[Request, Sequence]] = {}
        count = ports.config.max_num_seqs
        self._free_slots = list(range(count))[::-1]
        self._free_stem_slots = list(range(count, 2 * count))[::-1]
        self._resets = ports.counters.totals["cache_resets"].view(np.uint64)
        self._tickets = itertools.count(1)
        # Rows are copied as bytes, which numpy does ten times faster than records.
        self._settings_bytes = ports.table.settings.view(np.uint8).reshape(2 * count, -1)

    def seat(self, request: Request, sequences: list[Sequence]) -> int | None:
        """Seat one sequence, or all the lanes of a search. Returns the slot to submit, or None if no room."""
        first = sequences[0]
        free = self._slots_for(first)
        if len(free) < len(sequences):
            return None
        leases = self._lease(request, sequences)
        if leases is None:
            return None
        slots = [free.pop() for _ in sequences]
        settings = request.settings
        if first.role == Role.BEAM:
            settings, start = settings.copy(), leases[1].start
            self.arena.words[start : start + len(slots)] = slots
            for name, size in search_words(request.rules, len(slots), first.capacity).items():
                settings[name], start = (start, start + size), start + size
        ticket = next(self._tickets)
        for slot, sequence in zip(slots, sequences, strict=True):
            sequence.slot, sequence.ticket, sequence.leases = slot, ticket, leases
            for lease in leases:
                lease.holders += 1
            self.seated[slot] = request, sequence
            self._fill_row(slot, request, sequence, settings)
            self._open_inbox(slot, request, sequence)
        return slots[0]

    def vacate(self, slot: int) -> None:
        request, sequence = self.seated.pop(slot)
        for lease in sequence.leases:
            self.arena.release(lease)
        if request.lease and request.lease.holders == 0:
            request.lease = None
        sequence.slot, sequence.inbox, sequence.leases = None, None, ()
        self._slots_for(sequence).append(slot)

    def dismiss_stems(self) -> bool:
        """Abort the finished stems, if nothing else is seated. Tells whether there were any.

        They wait for samples that a more urgent request has overtaken, and may hold what that one needs.
        """
        if len(self._free_slots) < len(self.inboxes) // 2:
            return False
        idle = [
            slot
            for slot, (_, stem) in self.seated.items()
            if stem.finish_reason and not self._table.aborted[slot]
        ]
        self._table.aborted[idle] = True
        return bool(idle)

    def is_empty(self) -> bool:
        return not self.seated and self.arena.is_empty()

    def _slots_for(self, sequence: Sequence) -> list[int]:
        return self._free_stem_slots if sequence.role == Role.SHARED_PREFILL else self._free_slots

    def _lease(self, request: Request, sequences: list[Sequence]) -> tuple[Lease, ...] | None:
        own: tuple[Lease, ...] = ()
        if sequences[0].role == Role.BEAM:
            search = self.arena.lease(
                sum(search_words(request.rules, len(sequences), sequences[0].capacity).values())
            )
            if search is None:
                return None
            own = (search,)
        if request.lease is None:
            request.lease = self.arena.lease(request.rules.words)
            if request.lease is None:
                for lease in own:
                    self.arena.release(lease)
                return None
            request.settings = request.rules.settings.copy()
            request.settings["grammar"] = request.grammar_key
            for name, span in self.arena.fill(request.lease.start, request.rules.parts).items():
                request.settings[name] = span
        return (request.lease, *own)

    def _fill_row(self, slot: int, request: Request, sequence: Sequence, settings: Array) -> None:
        table, branches = self._table, request.prompts[sequence.prompt]
        length, stem = len(branches.ids), branches.stem
        self._settings_bytes[slot] = settings.view(np.uint8)
        row = table.settings[slot]
        row["ticket"] = sequence.ticket
        row["seed"] = branches.seed
        row["sample_index"] = sequence.sample
        row["salt"][1] ^= self._resets[0]  # blocks from before a reset may still be in use
        row["prompt_length"], row["length"] = length, length + sequence.tokens
        row["min_length"] = length + request.params.min_tokens
        row["max_length"] = length + branches.max_tokens
        # After a death, the front needs to see at once whether the request is getting anywhere.
        row["streaming"] = request.streaming or request.strikes > 0
        row["arrived_at"] = request.arrived_at
        if sequence.role == Role.SHARED_PREFILL:
            row["prompt_logprobs"] = request.rules.prompt_logprobs
            for name, value in SHARED_PREFILL._asdict().items():
                row[name] = value
            forks = branches.max_tokens and not request.params.use_beam_search
            row["forks"] = branches.unstarted() if forks else 0
        elif sequence.role == Role.SAMPLE and stem and stem.slot is not None and not sequence.tokens:
            row["prefill_slot"], row["prefill_ticket"] = stem.slot, stem.ticket
        table.tokens[slot, :length] = branches.ids
        table.tokens[slot, length : length + sequence.tokens] = sequence.ids[: sequence.tokens]
        table.aborted[slot] = table.stopped[slot] = False

    def _open_inbox(self, slot: int, request: Request, sequence: Sequence) -> None:
        sequence.allocate(self._longest_token * request.params.detokenize)
        buffers = (sequence.ids, sequence.text, sequence.column_ids, sequence.column_values)
        self.inboxes[slot] = (
            *(0 if buffer is None else buffer.ctypes.data for buffer in buffers),
            0 if sequence.role == Role.SHARED_PREFILL else len(request.prompts[sequence.prompt].ids),
            sequence.capacity,
            sequence.columns,
            request.streaming and sequence.role == Role.SAMPLE,
            *(sequence.tokens, sequence.whole, sequence.visible, sequence.whole),
            *(0, 0, False, False, False),
        )
        sequence.inbox = self.inboxes[slot]
