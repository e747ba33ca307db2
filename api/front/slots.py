"""Gives sequences their slots: fills each one's row of the table and its inbox, and frees both after."""

import itertools

import numpy as np

from ringmill.actors.ports import Ports
from ringmill.front.arena import Arena, Lease
from ringmill.front.inbox import INBOX, new_inbox
from ringmill.front.request import Request
from ringmill.front.sequence import Sequence
from ringmill.shm.arrays import Array
from ringmill.shm.traits import write_traits


class SlotAllocator:
    """Knows which sequence has each slot, and which words of the arena go with it.

    Half of the slots are for shared prefills alone, so that a sample always has room to fork from one.
    """

    def __init__(self, ports: Ports, longest_token: int) -> None:
        self._table = ports.table
        self._control = ports.control
        self._longest_token = longest_token
        self.arena = Arena(ports.table.arena)
        self.inboxes = np.zeros(ports.config.slots, INBOX)
        self.assigned: dict[int, tuple[Request, Sequence]] = {}
        self._max_num_seqs = ports.config.max_num_seqs
        self._free_slots = list(reversed(range(self._max_num_seqs)))
        self._free_prefill_slots = list(reversed(range(self._max_num_seqs, ports.config.slots)))
        self._tickets = itertools.count(1)
        # Rows are copied as bytes, which numpy does ten times faster than records.
        self._settings_bytes = ports.table.settings.view(np.uint8).reshape(ports.config.slots, -1)

    def assign(self, request: Request, sequences: list[Sequence]) -> int | None:
        """Give a slot to one sequence, or to each beam of a search. Returns the first, or None if full."""
        free = self._free_slots_for(sequences[0])
        if len(free) < len(sequences):
            return None
        leases = self._lease_arena(request, sequences)
        if leases is None:
            return None
        slots = [free.pop() for _ in sequences]
        settings = request.settings_row
        if sequences[0].traits.in_beam_search:
            settings = self._lay_out_search(request, sequences, slots, leases[-1])
        ticket = next(self._tickets)
        for slot, sequence in zip(slots, sequences, strict=True):
            sequence.slot = slot
            sequence.ticket = ticket
            sequence.leases = leases
            for lease in leases:
                lease.holders += 1
            self.assigned[slot] = request, sequence
            self._fill_row(slot, request, sequence, settings)
            self._open_inbox(slot, request, sequence)
        return slots[0]

    def release(self, slot: int) -> None:
        """Call it only when no actor will look at the slot again."""
        request, sequence = self.assigned.pop(slot)
        for lease in sequence.leases:
            self.arena.release(lease)
        if request.lease and request.lease.holders == 0:
            request.lease = None
        sequence.slot = None
        sequence.inbox = None
        sequence.leases = ()
        self._free_slots_for(sequence).append(slot)

    def release_all(self) -> None:
        for slot in list(self.assigned):
            self.release(slot)

    def abort_idle_prefills(self) -> bool:
        """Abort the finished shared prefills, if nothing else has a slot. Tells whether there were any.

        They wait for samples that a more urgent request has overtaken, and may hold what that one needs.
        """
        if len(self._free_slots) < self._max_num_seqs:
            return False
        idle = [
            slot
            for slot, (_, prefill) in self.assigned.items()
            if prefill.finish_reason and not self._table.aborted[slot]
        ]
        self._table.aborted[idle] = True
        return bool(idle)

    def is_empty(self) -> bool:
        return not self.assigned and self.arena.is_empty()

    def _free_slots_for(self, sequence: Sequence) -> list[int]:
        return self._free_prefill_slots if sequence.traits.ends_with_prefill else self._free_slots

    def _lease_arena(self, request: Request, sequences: list[Sequence]) -> tuple[Lease, ...] | None:
        """The request's words, which its sequences share, and those of a search or a vector. All or none."""
        own_words = request.settings.vector_size
        if sequences[0].traits.in_beam_search:
            own_words = sum(
                request.settings.beam_search_words(len(sequences), sequences[0].capacity).values()
            )
        own: tuple[Lease, ...] = ()
        if own_words:
            own_lease = self.arena.lease(own_words)
            if own_lease is None:
                return None
            own = (own_lease,)
        if request.lease is None:
            request.lease = self.arena.lease(request.settings.arena_words)
            if request.lease is None:
                for lease in own:
                    self.arena.release(lease)
                return None
            request.settings_row = request.settings.row.copy()
            request.settings_row["grammar"] = request.grammar_key
            _write_adapter(request)
            for name, bounds in self.arena.fill(request.lease.start, request.settings.arena_parts).items():
                request.settings_row[name] = bounds
        return (request.lease, *own)

    def _lay_out_search(
        self, request: Request, beams: list[Sequence], slots: list[int], lease: Lease
    ) -> Array:
        """Divide a search's own words among its fields, and return the settings of its beams."""
        settings = request.settings_row.copy()
        start = lease.start
        for name, size in request.settings.beam_search_words(len(beams), beams[0].capacity).items():
            settings[name] = (start, start + size)
            start += size
        self.arena.words[slice(*settings["beam_slots"][0])] = slots
        return settings

    def _fill_row(self, slot: int, request: Request, sequence: Sequence, settings: Array) -> None:
        table = self._table
        group = request.prompts[sequence.prompt_index]
        prompt_length = len(group.ids)
        length = prompt_length + sequence.tokens  # After a restart, it has tokens already.

        self._settings_bytes[slot] = settings.view(np.uint8)
        row = table.settings[slot]
        row["ticket"] = sequence.ticket
        row["seed"] = group.seed
        row["sample_index"] = sequence.sample_index
        # Blocks from before a reset of the prefix cache may still be in use, and must not be found.
        row["salt"][1] ^= self._control.cache_resets
        row["prompt_length"] = prompt_length
        row["length"] = length
        row["min_length"] = prompt_length + request.params.min_tokens
        row["max_length"] = prompt_length + group.max_tokens
        # After a crash, the front needs to see at once whether the request is getting anywhere.
        row["streaming"] = request.streaming or request.crashes > 0
        row["arrived_at"] = request.arrived_at
        if sequence.traits.pools:
            row["second_text"] = group.second_text
            row["vector"] = sequence.leases[-1].start, sequence.leases[-1].end
        prefill = group.prefill
        if sequence is prefill:
            write_traits(row, sequence.traits)
            row["prompt_logprobs"] = request.settings.prompt_logprobs
            row["forks"] = group.forks()
        elif prefill and prefill.slot is not None and not sequence.tokens:
            row["prefill_slot"] = prefill.slot
            row["prefill_ticket"] = prefill.ticket

        table.tokens[slot, :prompt_length] = group.ids
        table.tokens[slot, prompt_length:length] = sequence.ids[: sequence.tokens]
        table.aborted[slot] = False
        table.stopped[slot] = False

    def _open_inbox(self, slot: int, request: Request, sequence: Sequence) -> None:
        sequence.allocate(self._longest_token if request.params.detokenize else 0)
        # A shared prefill's logprobs are those of the prompt, and the others' those of what follows it.
        prompt_length = len(request.prompts[sequence.prompt_index].ids)
        self.inboxes[slot] = new_inbox(
            sequence,
            first_position=prompt_length if sequence.traits.generates else 0,
            streaming=request.streaming and sequence.traits.draws_tokens,
        )
        sequence.inbox = self.inboxes[slot]


def _write_adapter(request: Request) -> None:
    if adapter := request.adapter:
        row = request.settings_row
        row["adapter_place"] = request.adapter_place
        row["adapter_key"] = adapter.key
        row["adapter_file"] = adapter.file.fileno()
        # Cached blocks are shared only by adapters with the same content, whatever their names.
        row["salt"] ^= np.frombuffer(adapter.digest, np.uint64)
