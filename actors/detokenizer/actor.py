"""The detokenizer's loop."""

import numpy as np

from ringmill.actors.detokenizer.text import TEXT_STATE, detokenize
from ringmill.actors.ports import Ports
from ringmill.shm.compiled import precompile
from ringmill.shm.records import OUTPUT, TEXT_BYTES

_BATCH = 4096  # It stops at the first token that reaches this many records.


class Detokenizer:
    """Reads tokens from the scheduler, and writes them with their bytes to the front."""

    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._tokens = ports.reader("tokens")
        self._output = ports.writer("output")
        self._states = np.zeros(ports.config.slots, TEXT_STATE)
        longest_token = int(np.diff(ports.vocabulary.offsets).max())
        self._records = np.zeros(_BATCH + longest_token // TEXT_BYTES + 1, OUTPUT)
        precompile(
            detokenize,
            self._tokens.peek(),
            ports.table,
            ports.vocabulary,
            self._states,
            self._records,
            _BATCH,
        )

    async def run(self) -> None:
        while True:
            if not await self.run_once():
                await self._ports.sleep()

    async def run_once(self) -> bool:
        """Pass on the tokens that have come, and tell whether there were any."""
        tokens = self._tokens.peek()
        if not len(tokens):
            return False
        ports = self._ports
        read, written, urgent = detokenize(
            tokens, ports.table, ports.vocabulary, self._states, self._records, _BATCH
        )
        await self._output.send(self._records[:written], wake=urgent)
        self._tokens.release(read)
        return True
