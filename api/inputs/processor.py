"""Checks and tokenizes a request, before it reaches a ring.

Only a grammar can be refused later, because it is the executor that compiles it.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import trio

from ringmill.actors.errors import RequestError
from ringmill.inputs.footprint import settings_bytes
from ringmill.inputs.prompts import Prompt, long_texts, prompt_ids
from ringmill.inputs.settings import EncodedSettings, SettingsEncoder
from ringmill.loading.model import Model
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Ints
from ringmill.shm.layout import ARENA_WORDS

_LARGE_SETTINGS_BYTES = 2 << 20


class CheckedPrompt(NamedTuple):
    """One prompt of a request, with what has been worked out for it alone."""

    ids: Ints
    seed: int
    max_tokens: int  # cut to what the context can hold
    echo: str  # the text that its outputs start with
    second_text: int = 0  # for a pair of texts that is pooled; see SETTINGS


class CheckedRequest(NamedTuple):
    """A request that the engine is able to run."""

    params: SamplingParams
    settings: EncodedSettings
    prompts: list[CheckedPrompt]

    @property
    def logprob_count(self) -> int:
        """The most that its reply could hold."""
        # A token has its own logprob and those of the top tokens. Without logprobs, -1 makes that none.
        for_a_token = 1 + self.settings.logprobs
        for_a_prompt_token = 1 + self.settings.prompt_logprobs
        return self.params.n * sum(
            prompt.max_tokens * for_a_token + len(prompt.ids) * for_a_prompt_token for prompt in self.prompts
        )


class InputProcessor:
    """Makes a CheckedRequest from a caller's arguments, or raises a RequestError that says why it cannot."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._encoder = SettingsEncoder(model)
        self._seeds = random.Random(model.options.seed)

    async def process(
        self, prompts: Sequence[Prompt], params: SamplingParams, *, chat: bool, exact: bool, grammar: str
    ) -> CheckedRequest:
        """Call `check_arguments` first.

        With `exact`, a max_tokens that the context cannot hold is refused, and not cut to fit.
        """
        if self._encoder.takes_long(params):
            limiter = long_texts() if settings_bytes(params) > _LARGE_SETTINGS_BYTES else None
            settings = await trio.to_thread.run_sync(
                self._encoder.encode, params, grammar, limiter=limiter, abandon_on_cancel=True
            )
        else:
            settings = self._encoder.encode(params, grammar)

        checked = []
        for prompt, ids in zip(prompts, await self._tokenize(prompts, params, chat), strict=True):
            max_tokens = self._fit_max_tokens(len(ids), params, exact)
            self._check_room(settings, params.n, len(ids), max_tokens)
            seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed) % 2**64
            checked.append(CheckedPrompt(ids, seed, max_tokens, self._echo(prompt, ids, params)))
        request = CheckedRequest(params, settings, checked)
        self._check_logprob_count(request)
        return request

    def check_arguments(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        """The checks that take no memory."""
        self._model.check_task("generate")
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}.")
        if not prompts:
            raise RequestError("The prompt is empty.", "prompt")
        limit = self._model.options.max_request_sequences
        if len(prompts) * params.n > limit:
            raise RequestError(
                f"The request asks for {len(prompts) * params.n:,} sequences (prompts x n); "
                f"the limit is {limit:,} (--max-request-sequences).",
                "n",
            )

    async def _tokenize(self, prompts: Sequence[Prompt], params: SamplingParams, chat: bool) -> list[Ints]:
        add_special_tokens = params.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = not chat  # A chat template writes its own.
        count = params.truncate_prompt_tokens
        if count == -1:
            count = max(1, self._model.config.max_model_len - (params.max_tokens or 1))
        keep = None
        if count is not None:
            keep = slice(count) if params.truncation_side == "right" else slice(-count, None)
        return await prompt_ids(self._model, prompts, add_special_tokens=add_special_tokens, keep=keep)

    def _echo(self, prompt: Prompt, ids: Ints, params: SamplingParams) -> str:
        if not (params.echo and params.detokenize):
            return ""
        if isinstance(prompt, str) and params.truncate_prompt_tokens is None:
            return str(prompt)
        return self._model.tokenizer.decode(ids)

    def _fit_max_tokens(self, length: int, params: SamplingParams, exact: bool) -> int:
        context = self._model.config.max_model_len
        most = self._model.max_new_tokens or context
        if params.min_tokens > most and most < context:
            raise RequestError(
                f"min_tokens is {params.min_tokens:,}; the limit is {most:,} (max_new_tokens).", "min_tokens"
            )
        must_fit = {"max_tokens": params.max_tokens if exact else 0, "min_tokens": params.min_tokens}
        for name, wanted in must_fit.items():
            if length + (wanted or 0) > context:
                raise RequestError(
                    f"The prompt has {length:,} tokens and {name} is {wanted:,}; "
                    f"the context limit is {context:,}. "
                    "Lower one of them or raise --max-model-len.",
                    name,
                )
        return int(min(context - length, most, context if params.max_tokens is None else params.max_tokens))

    def _check_room(self, settings: EncodedSettings, n: int, length: int, max_tokens: int) -> None:
        """Refuse what could not run even in an empty engine, since it would wait for ever."""
        config = self._model.config
        words = settings.arena_words
        if settings.traits.in_beam_search and max_tokens:
            if n > config.max_num_seqs:
                raise RequestError(
                    f"The beam width is {n}, "
                    f"but only {config.max_num_seqs} sequences can run at once. "
                    "Narrow it or raise --max-num-seqs.",
                    "n",
                )
            if 0 < config.states < n:
                raise RequestError(
                    f"The beam width is {n}, but the memory holds only {config.states:,} recurrent states. "
                    "Narrow it or raise --state-memory-bytes.",
                    "n",
                )
            blocks = config.beam_blocks(n, length, length + max_tokens)
            window_blocks = config.most_window_blocks(n, blocks)
            needs = [
                ("window", window_blocks, config.window_blocks),
                ("KV", blocks, config.blocks_beside(window_blocks)),
            ]
            for kind, needed, total in needs:
                if needed > total:
                    raise RequestError(
                        f"{n} beams of {max_tokens:,} tokens after a prompt of {length:,} "
                        f"need {needed:,} {kind} blocks, and there are {total:,}. "
                        "Lower n or max_tokens, or raise --kv-cache-memory-bytes.",
                        "n",
                    )
            words += sum(settings.beam_search_words(n, max_tokens).values())
        if words >= ARENA_WORDS:
            raise RequestError(
                f"The request's choices, stops and beams take {4 * words:,} bytes of shared memory; "
                f"the limit is {4 * ARENA_WORDS:,}. Use fewer."
            )

    def _check_logprob_count(self, request: CheckedRequest) -> None:
        count = request.logprob_count
        limit = self._model.options.max_reply_logprobs
        if count > limit:
            raise RequestError(
                f"The reply could hold {count:,} logprobs; the limit is {limit:,}. "
                "Lower max_tokens, n or logprobs, or raise --max-reply-logprobs.",
                "logprobs",
            )
