"""Makes a Request, or refuses: all that can be wrong with one is found here, before it reaches a ring."""

import random
from collections.abc import Sequence

import trio

from ringmill.actors.config import MAX_CANDIDATES_PER_BEAM
from ringmill.actors.errors import RequestError
from ringmill.front.request import Request
from ringmill.inputs.prompts import Prompt, prompt_ids
from ringmill.inputs.settings import EncodedSettings, SettingsEncoder
from ringmill.loading.model import Model
from ringmill.params import SamplingParams
from ringmill.shm.layout import ARENA_WORDS
from ringmill.shm.table import CANDIDATE_WORDS

_SPARE_CANDIDATES_FOR_STOP_STRINGS = 6


def search_words(rules: EncodedSettings, width: int, steps: int) -> dict[str, int]:
    """The arena that a beam search needs. Its candidates are enough even if every stop id is among them."""
    per_beam = max(2, 1 + len(rules.parts["stop_ids"]))
    per_beam += _SPARE_CANDIDATES_FOR_STOP_STRINGS * ("stop_strings" in rules.parts)
    candidates = min(per_beam, MAX_CANDIDATES_PER_BEAM) * width
    return {
        "beam_slots": width,
        "candidates": candidates * CANDIDATE_WORDS,
        "beam_paths": width * steps * CANDIDATE_WORDS,
    }


class Admission:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._rulebook = SettingsEncoder(model)
        self._seeds = random.Random(model.options.seed)

    async def prepare(
        self, prompts: Sequence[Prompt], params: SamplingParams, *, streaming: bool, chat: bool, exact: bool
    ) -> Request:
        """With `exact`, a max_tokens that the context cannot hold is refused, and not cut to fit."""
        model, limit = self._model, self._model.options.max_request_sequences
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}.")
        if not prompts:
            raise RequestError("The prompt is empty.", "prompt")
        if len(prompts) * params.n > limit:
            raise RequestError(
                f"The request asks for {len(prompts) * params.n:,} sequences (prompts x n); "
                f"the limit is {limit:,} (--max-request-sequences).",
                "n",
            )
        if self._rulebook.takes_long(params):
            rules = await trio.to_thread.run_sync(self._rulebook.interpret, params, abandon_on_cancel=True)
        else:
            rules = self._rulebook.interpret(params)
        special = not chat if params.add_special_tokens is None else params.add_special_tokens
        keep_last = params.truncate_prompt_tokens
        if keep_last == -1:
            keep_last = max(1, model.config.max_model_len - (params.max_tokens or 1))
        encoded = await prompt_ids(model, prompts, add_special_tokens=special, keep_last=keep_last)

        request = Request(params, rules, streaming=streaming)
        for prompt, ids in zip(prompts, encoded, strict=True):
            max_tokens = self._fit_max_tokens(len(ids), params, exact)
            self._check_room(rules, params, len(ids), max_tokens)
            seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed) % 2**64
            echo = ""
            if params.echo and params.detokenize:
                whole = isinstance(prompt, str) and params.truncate_prompt_tokens is None
                echo = str(prompt) if whole else model.tokenizer.decode(ids)
            request.add_prompt(ids, seed, max_tokens, echo)
        self._check_logprob_volume(request)
        return request

    def _fit_max_tokens(self, length: int, params: SamplingParams, exact: bool) -> int:
        context = self._model.config.max_model_len
        for name, wanted in (
            ("max_tokens", params.max_tokens if exact else 0),
            ("min_tokens", params.min_tokens),
        ):
            if length + (wanted or 0) > context:
                raise RequestError(
                    f"The prompt has {length:,} tokens and {name} is {wanted:,}; "
                    f"the context limit is {context:,}. "
                    "Lower one of them or raise --max-model-len.",
                    name,
                )
        return int(min(context - length, context if params.max_tokens is None else params.max_tokens))

    def _check_room(
        self, rules: EncodedSettings, params: SamplingParams, length: int, max_tokens: int
    ) -> None:
        config, words = self._model.config, rules.words
        if params.use_beam_search and max_tokens:
            if params.n > config.max_num_seqs:
                raise RequestError(
                    f"The beam width is {params.n}, "
                    f"but only {config.max_num_seqs} sequences can run at once. "
                    "Narrow it or raise --max-num-seqs.",
                    "n",
                )
            blocks = config.beam_blocks(params.n, length, length + max_tokens)
            if blocks > config.blocks:
                raise RequestError(
                    f"{params.n} beams of {max_tokens:,} tokens after a prompt of {length:,} "
                    f"need {blocks:,} KV blocks, and there are {config.blocks:,}. "
                    "Lower n or max_tokens, or raise --kv-cache-memory-bytes.",
                    "n",
                )
            words += sum(search_words(rules, params.n, max_tokens).values())
        if words >= ARENA_WORDS:
            raise RequestError(
                f"The request's choices, stops and beams take {4 * words:,} bytes of shared memory; "
                f"the limit is {4 * ARENA_WORDS:,}. Use fewer."
            )

    def _check_logprob_volume(self, request: Request) -> None:
        volume = sum(
            len(branches.samples) * branches.max_tokens * branches.samples[0].columns
            + len(branches.ids) * (request.rules.prompt_logprobs + 1) * len(branches.samples)
            for branches in request.prompts
        )
        limit = self._model.options.max_reply_logprobs
        if volume > limit:
            raise RequestError(
                f"The reply could hold {volume:,} logprobs; the limit is {limit:,}. "
                "Lower max_tokens, n or logprobs, or raise --max-reply-logprobs.",
                "logprobs",
            )
