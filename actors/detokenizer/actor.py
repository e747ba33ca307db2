"""The detokenizer's loop."""

import numpy as np

from ringmill.actors.detokenizer.text import TEXT_STATE, spell
from ringmill.actors.ports import Ports
from ringmill.shm.records import OUTPUT, TEXT_BYTES

_BATCH = 4096


class Detokenizer:
    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._tokens = ports.reader("tokens")
        self._output = ports.writer("output")
        self._states = np.zeros(ports.config.slots, TEXT_STATE)
        longest_token = int(np.diff(ports.vocabulary.offsets).max())
        self._pieces = np.zeros(_BATCH + longest_token // TEXT_BYTES + 1, OUTPUT)
        spell(self._tokens.peek()[:0], ports.table, ports.vocabulary, self._states, self._pieces[:_BATCH], 0)

    async def run(self) -> None:
        while True:
            if not await self.run_once():
                await self._ports.sleep()

    async def run_once(self) -> bool:
        """Spell the tokens that have come, and tell whether there were any."""
        tokens = self._tokens.peek()
        if not len(tokens):
            return False
        ports = self._ports
        read, written, urgent = spell(
            tokens, ports.table, ports.vocabulary, self._states, self._pieces, _BATCH
        )
        await self._output.send(self._pieces[:written], wake=urgent)
        self._tokens.release(read)
        return True
