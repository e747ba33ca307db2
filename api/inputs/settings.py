"""Turns SamplingParams into what the actors read: a row of settings, and words for the arena."""

import functools
import hashlib
import json
from typing import NamedTuple

import numpy as np

from ringmill.actors.config import MAX_CANDIDATES_PER_BEAM
from ringmill.actors.errors import RequestError
from ringmill.inputs.prompts import vocabulary_ids
from ringmill.inputs.structured_outputs import Constraint, read_constraint
from ringmill.loading.model import Model
from ringmill.params import LOGPROBS_MODES, SamplingParams
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.stops import build_automaton
from ringmill.shm.table import CANDIDATE_WORDS, SETTINGS, EarlyStopping
from ringmill.shm.traits import BEAM, SAMPLE, Traits, write_traits
from ringmill.shm.tree import build_tree

_GREEDY_BELOW = 1e-6  # a temperature
_MAX_BIAS = 100.0
_EARLY_STOPPING = {False: EarlyStopping.HEURISTIC, True: EarlyStopping.AT_ONCE, "never": EarlyStopping.NEVER}
_SPARE_CANDIDATES_FOR_STOP_STRINGS = 6  # for each beam


class EncodedSettings(NamedTuple):
    """What all the sequences of a request have in common, in the form that the actors read."""

    row: Array  # One SETTINGS record. Its arena ranges are empty until the request is given a slot.
    traits: Traits  # of its samples or beams
    arena_parts: dict[str, Ints]  # by the name of the field that will point to each
    grammar: str  # a GrammarSource, as JSON; empty for none
    logprobs: int  # how many top tokens to report; -1 for no logprobs at all
    prompt_logprobs: int  # likewise
    vector_size: int = 0  # for texts that are pooled

    @property
    def arena_words(self) -> int:
        return sum(map(len, self.arena_parts.values()))

    def beam_search_words(self, width: int, steps: int) -> dict[str, int]:
        """The room in the arena that each beam search needs for itself, by the name of its field."""
        # A candidate that ends a beam cannot continue one, so there must be more of them than beams.
        per_beam = max(2, 1 + len(self.arena_parts["stop_ids"]))
        if "stop_strings" in self.arena_parts:
            per_beam += _SPARE_CANDIDATES_FOR_STOP_STRINGS
        candidates = min(per_beam, MAX_CANDIDATES_PER_BEAM) * width
        return {
            "beam_slots": width,
            "candidates": candidates * CANDIDATE_WORDS,
            "beam_paths": width * steps * CANDIDATE_WORDS,
        }


class SettingsEncoder:
    """Encodes SamplingParams for one model, and refuses those that this model cannot honour."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._eos_ids = np.array(sorted(model.config.eos_ids), np.int32)
        self._choice_tree = functools.lru_cache(8)(self._build_choice_tree)

    @staticmethod
    def takes_long(params: SamplingParams) -> bool:
        """Whether `encode` could stall the event loop, and should run in a thread."""
        lists = (params.stop, params.stop_token_ids, params.logit_bias or (), params.allowed_token_ids or ())
        size = sum(map(len, lists)) + sum(map(len, params.stop))
        return bool(params.structured_outputs or params.response_format or params.bad_words or size > 1000)

    def encode(self, params: SamplingParams, grammar: str = "") -> EncodedSettings:
        """A chat gives a `grammar` of its own, which includes the params' structured output."""
        record = np.zeros(1, SETTINGS)
        row = record[0]
        traits = BEAM if params.use_beam_search else SAMPLE
        write_traits(row, traits)
        self._write_fixed_fields(row, params)

        source, choices = Constraint() if grammar else read_constraint(params, self._model.options)
        grammar = source.to_json() if source else grammar
        constrained = bool(grammar or choices)
        if constrained and not len(self._eos_ids):
            raise RequestError(
                "Structured output ends with EOS, and this model has none.", "structured_outputs"
            )
        parts = self._logit_parts(params, choices)
        penalised = params.presence_penalty or params.frequency_penalty or row["repetition_penalty"] != 1
        # A row without this flag skips all that comes between the model's logits and the draw.
        row["adjusts_logits"] = bool(
            parts or grammar or penalised or params.min_tokens or traits.in_beam_search
        )
        parts |= self._stop_parts(params, stop_at_eos=constrained or not params.ignore_eos)

        logprobs = int(row["logprobs"])
        prompt_logprobs = self._top_count(params.prompt_logprobs, "prompt_logprobs")
        if params.echo:
            prompt_logprobs = max(prompt_logprobs, logprobs)
        return EncodedSettings(record, traits, parts, grammar, logprobs, prompt_logprobs)

    def _write_fixed_fields(self, row: np.void, params: SamplingParams) -> None:
        """Those that are a number or a flag."""
        model = self._model
        # These are temperature, top_p, top_k, min_p and repetition_penalty, whose defaults are the model's.
        for name, default in model.sampling_defaults.items():
            value = default if getattr(params, name) is None else getattr(params, name)
            if name == "top_k" and value >= model.config.model.vocab_size:
                value = 0  # It rules nothing out, and might not fit its field.
            row[name] = value
        if row["top_p"] == 0:  # That leaves only the likeliest token.
            row["top_p"] = 1
            row["temperature"] = 0
        if row["temperature"] < _GREEDY_BELOW:
            row["temperature"] = 0
        row["presence_penalty"] = params.presence_penalty
        row["frequency_penalty"] = params.frequency_penalty
        row["priority"] = params.priority
        row["length_penalty"] = params.length_penalty
        row["early_stopping"] = _EARLY_STOPPING[params.early_stopping]
        row["logprobs"] = self._top_count(params.logprobs, "logprobs")
        row["prompt_logprobs"] = -1  # Only a shared prefill reports them.
        row["logprobs_mode"] = LOGPROBS_MODES.index(params.logprobs_mode_or(model.options.logprobs_mode))
        row["detokenize"] = params.detokenize
        row["skip_special_tokens"] = params.skip_special_tokens
        row["include_stop"] = params.include_stop_str_in_output
        if params.cache_salt is not None:
            row["salt"] = np.frombuffer(hashlib.sha256(params.cache_salt.encode()).digest(), np.uint64, 2)

    def _logit_parts(self, params: SamplingParams, choices: tuple[str, ...]) -> dict[str, Ints]:
        """The lists that change logits. shm/table.py says how each is laid out."""
        model = self._model
        parts = {}
        if params.logit_bias:
            ids = vocabulary_ids(model, list(params.logit_bias), "logit_bias")
            biases = [min(max(bias, -_MAX_BIAS), _MAX_BIAS) for bias in params.logit_bias.values()]
            parts["bias"] = np.concatenate([ids, np.array(biases, np.float32).view(np.int32)])
        if params.allowed_token_ids:
            parts["allowed"] = np.unique(vocabulary_ids(model, params.allowed_token_ids, "allowed_token_ids"))
        if params.bad_words:
            self._check_size(params, "bad_words")
            spellings = [space + (word.lstrip() or word) for word in params.bad_words for space in ("", " ")]
            banned = model.tokenizer.encode_continuations(spellings)
            possible = [ids for ids in banned if ids and max(ids) < model.config.model.vocab_size]
            parts["banned"] = np.array([item for ids in possible for item in (len(ids), *ids)], np.int32)
        if choices:
            parts["choices"] = self._choice_tree(choices)
        if used := self._processors_used(params):
            try:
                parts["processors"] = text_as_words(json.dumps([used, dict(params.extra_args or {})]))
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(
                    f"extra_args must be JSON, to reach the executor: {error}", "vllm_xargs"
                ) from None
        return parts

    def _stop_parts(self, params: SamplingParams, *, stop_at_eos: bool) -> dict[str, Ints]:
        """The lists that end a sequence."""
        parts = {"stop_ids": self._eos_ids if stop_at_eos else self._eos_ids[:0]}
        if params.stop_token_ids:
            given = vocabulary_ids(self._model, params.stop_token_ids, "stop_token_ids")
            parts["stop_ids"] = np.union1d(parts["stop_ids"], given)
        if params.stop:
            self._check_size(params, "stop")
            parts["stop_strings"] = build_automaton(params.stop)
        return parts

    def _build_choice_tree(self, choices: tuple[str, ...]) -> Ints:
        """Each choice is spelled one way, the tokenizer's, so beams that differ in ids differ in text."""
        spellings = self._model.tokenizer.encode_continuations(choices)
        vocabulary_ids(self._model, [max(ids, default=0) for ids in spellings], "choice")
        eos = self._model.config.eos_ids[0]
        return build_tree([[*ids, eos] for ids in spellings])

    def _processors_used(self, params: SamplingParams) -> list[int]:
        used = []
        for number, processor in enumerate(self._model.processors):
            try:
                if processor.validate(params.extra_args or {}):
                    used.append(number)
            except Exception as error:  # A plugin's fault must cost this request alone.
                raise RequestError(
                    f"{processor.__name__} refused the request: {error}", "vllm_xargs"
                ) from error
        return used

    def _top_count(self, asked: int | None, param: str) -> int:
        """A caller's None is the actors' -1, and a caller's -1 is the whole vocabulary."""
        if asked is None:
            return -1
        config = self._model.config
        count = config.model.vocab_size if asked == -1 else min(asked, config.model.vocab_size)
        if count > config.max_logprobs:
            raise RequestError(
                f"{param} asks for the top {count:,}; the limit is {config.max_logprobs:,} (--max-logprobs).",
                param,
            )
        return count

    def _check_size(self, params: SamplingParams, name: str) -> None:
        size = sum(len(text.encode()) for text in getattr(params, name))
        limit = self._model.options.max_stop_bytes
        if size > limit:
            raise RequestError(f"{name} has {size:,} bytes; the limit is {limit:,} (--max-stop-bytes).", name)


def text_as_words(text: str) -> Ints:
    """Text for the arena, padded with spaces to whole words."""
    data = text.encode()
    return np.frombuffer(data + b" " * (-len(data) % 4), np.int32)
