"""Runs any number of prompts, as requests of a size that the engine admits."""

from collections.abc import Iterator, Sequence

import trio

from ringmill.actors.errors import RequestError
from ringmill.engine import Engine, Request
from ringmill.inputs.prompts import Prompt
from ringmill.outputs import Result
from ringmill.params import SamplingParams

_SEQUENCES_IN_A_REQUEST = 512


def params_for_each(params: SamplingParams | Sequence[SamplingParams], count: int) -> list[SamplingParams]:
    listed = list(params) if isinstance(params, Sequence) else [params] * count
    if not all(isinstance(each, SamplingParams) for each in listed):
        raise RequestError("params must be a SamplingParams, or a list with one for each prompt.")
    if len(listed) != count:
        raise RequestError(f"There are {count:,} prompts but {len(listed):,} params.")
    return listed


class Bulk:
    """One call of LLM.generate or LLM.chat. It keeps the engine full without overfilling its queue."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams],
        *,
        grammars: Sequence[str] | None = None,
    ) -> None:
        """For a chat, `grammars` has that of each prompt's ChatPlan."""
        self._engine = engine
        self._prompts = prompts
        self._chat = grammars is not None
        self._grammars = grammars or [""] * len(prompts)
        self._params = params_for_each(params, len(prompts))
        self.total = sum(each.n for each in self._params)  # in sequences
        self._submitted = 0
        self._open: set[Request] = set()

    def finished(self) -> int:
        """How many sequences are done. Any thread may ask."""
        return self._submitted - sum(request.unfinished for request in self._open.copy())

    async def run(self) -> list[Result]:
        engine = self._engine
        results: dict[int, list[Result]] = {}  # by the index of each request's first prompt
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
                for first, end in self._divide():
                    await room.acquire()
                    request = await engine.prepare(
                        self._prompts[first:end],
                        self._params[first],
                        chat=self._chat,
                        grammar=self._grammars[first],
                        wait=True,
                    )
                    nursery.start_soon(complete, first, request)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return [result for first in sorted(results) for result in results[first]]

    def _divide(self) -> Iterator[tuple[int, int]]:
        """The range of prompts in each request. Neighbours with the same params and grammar share one."""
        first = 0
        while first < len(self._prompts):
            params = self._params[first]
            limit = min(len(self._prompts), first + self._prompts_in_a_request(params))
            end = first + 1
            while (
                end < limit and self._params[end] is params and self._grammars[end] == self._grammars[first]
            ):
                end += 1
            yield first, end
            first = end

    def _prompts_in_a_request(self, params: SamplingParams) -> int:
        options = self._engine.model.options
        sequences = min(
            _SEQUENCES_IN_A_REQUEST,
            options.max_request_sequences,
            options.max_reply_logprobs // max(self._most_logprobs_in_a_sequence(params), 1),
        )
        return max(1, sequences // params.n)

    def _most_logprobs_in_a_sequence(self, params: SamplingParams) -> int:
        config = self._engine.model.config
        context = config.max_model_len

        def columns(top: int | None) -> int:
            if top is None:
                return 0
            return 1 + (config.max_logprobs if top < 0 else top)

        for_a_token = columns(params.logprobs)
        for_a_prompt_token = max(columns(params.prompt_logprobs), for_a_token if params.echo else 0)
        return for_a_token * min(params.max_tokens or context, context) + for_a_prompt_token * context
