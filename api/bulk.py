"""Runs any number of prompts, as requests of a size that the engine admits."""

from collections.abc import Sequence

import trio

from ringmill.actors.errors import RequestError
from ringmill.engine import Engine
from ringmill.front.request import Request
from ringmill.inputs.prompts import Prompt
from ringmill.outputs import Result
from ringmill.params import SamplingParams

_SEQUENCES_IN_A_REQUEST = 512


class Bulk:
    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams],
        *,
        chat: bool = False,
    ) -> None:
        self._engine, self._prompts, self._chat = engine, prompts, chat
        self._params = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
        if not all(isinstance(each, SamplingParams) for each in self._params):
            raise RequestError("params must be a SamplingParams, or a list with one for each prompt.")
        if len(self._params) != len(prompts):
            raise RequestError(f"There are {len(prompts):,} prompts but {len(self._params):,} params.")
        self.total = sum(each.n for each in self._params)
        self._submitted = 0
        self._open: set[Request] = set()

    def finished(self) -> int:
        """How many sequences are done. Any thread may ask."""
        return self._submitted - sum(request.unfinished for request in self._open.copy())

    async def run(self) -> list[Result]:
        engine = self._engine
        results: dict[int, list[Result]] = {}
        room = trio.Semaphore(
            min(2 * engine.model.config.max_num_seqs, engine.model.options.max_queued_requests)
        )

        async def complete(first: int, request: Request) -> None:
            self._open.add(request)
            self._submitted += len(request.prompts) * request.params.n
            results[first] = await engine.complete(request)
            self._open.remove(request)
            room.release()

        try:
            async with trio.open_nursery() as nursery:
                first = 0
                while first < len(self._prompts):
                    await room.acquire()
                    params = self._params[first]
                    end = first + 1
                    limit = min(len(self._prompts), first + self._prompts_in_a_request(params))
                    while end < limit and self._params[end] is params:
                        end += 1
                    request = await engine.prepare(self._prompts[first:end], params, chat=self._chat)
                    nursery.start_soon(complete, first, request)
                    first = end
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return [result for first in sorted(results) for result in results[first]]

    def _prompts_in_a_request(self, params: SamplingParams) -> int:
        config, options = self._engine.model.config, self._engine.model.options
        context = config.max_model_len
        own, prompt = (
            0 if top is None else 1 + (config.max_logprobs if top < 0 else top)
            for top in (params.logprobs, params.prompt_logprobs)
        )
        volume = own * min(params.max_tokens or context, context) + max(prompt, own * params.echo) * context
        sequences = min(
            _SEQUENCES_IN_A_REQUEST,
            options.max_request_sequences,
            options.max_reply_logprobs // max(volume, 1),
        )
        return max(1, sequences // params.n)
