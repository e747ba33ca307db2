"""Turns SamplingParams into what the actors read: a row of settings, and words for the arena."""

import functools
import hashlib
import json
from typing import NamedTuple

import numpy as np

from ringmill.actors.errors import RequestError
from ringmill.inputs.prompts import vocabulary_ids
from ringmill.inputs.structured_outputs import read_structure
from ringmill.loading.model import Model
from ringmill.params import LOGPROBS_MODES, SamplingParams
from ringmill.shm import traits
from ringmill.shm.arrays import Array, Ints
from ringmill.shm.stops import build_automaton
from ringmill.shm.table import SETTINGS, EarlyStopping
from ringmill.shm.tree import build_tree

_COLDEST = 1e-6  # below this, sampling is greedy
_MOST_BIAS = 100.0
_EARLY_STOPPING = {False: EarlyStopping.HEURISTIC, True: EarlyStopping.AT_ONCE, "never": EarlyStopping.NEVER}


class EncodedSettings(NamedTuple):
    """What all the sequences of a request have in common."""

    settings: Array  # one SETTINGS record, with no spans yet
    parts: dict[str, Ints]  # by the name of their span
    grammar: str
    prompt_logprobs: int

    @property
    def words(self) -> int:
        return sum(map(len, self.parts.values()))


class SettingsEncoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._eos_ids = np.array(sorted(model.config.eos_ids), np.int32)
        self._choice_tree = functools.lru_cache(8)(self._build_choice_tree)

    @staticmethod
    def takes_long(params: SamplingParams) -> bool:
        lists = (params.stop, params.stop_token_ids, params.logit_bias or (), params.allowed_token_ids or ())
        size = sum(map(len, lists)) + sum(map(len, params.stop))
        return bool(params.structured_outputs or params.response_format or params.bad_words or size > 1000)

    def interpret(self, params: SamplingParams) -> EncodedSettings:
        model = self._model
        settings = np.zeros(1, SETTINGS)
        row = settings[0]
        for name, default in model.sampling_defaults.items():
            value = default if getattr(params, name) is None else getattr(params, name)
            row[name] = 0 if name == "top_k" and value >= model.config.model.vocab_size else value
        if row["temperature"] < _COLDEST:
            row["temperature"] = 0
        row["presence_penalty"] = params.presence_penalty
        row["frequency_penalty"] = params.frequency_penalty
        row["priority"], row["length_penalty"] = params.priority, params.length_penalty
        row["early_stopping"] = _EARLY_STOPPING[params.early_stopping]
        for name, value in (traits.BEAM if params.use_beam_search else traits.SAMPLE)._asdict().items():
            row[name] = value
        row["logprobs"] = self._top_count(params.logprobs, "logprobs")
        row["prompt_logprobs"] = -1
        row["logprobs_mode"] = LOGPROBS_MODES.index(params.logprobs_mode)
        row["detokenize"] = params.detokenize
        row["skip_special_tokens"] = params.skip_special_tokens
        row["include_stop"] = params.include_stop_str_in_output
        if params.cache_salt is not None:
            row["salt"] = np.frombuffer(hashlib.sha256(params.cache_salt.encode()).digest(), np.uint64, 2)

        grammar, choices = read_structure(params, model.options)
        if (grammar or choices) and not len(self._eos_ids):
            raise RequestError(
                "Structured output ends with EOS, and this model has none.", "structured_outputs"
            )
        parts = self._shaping_parts(params, choices)
        penalised = params.presence_penalty or params.frequency_penalty or row["repetition_penalty"] != 1
        row["adjusts_logits"] = bool(
            parts or grammar or penalised or params.min_tokens or params.use_beam_search
        )

        parts["stop_ids"] = (
            self._eos_ids if not params.ignore_eos or grammar or choices else self._eos_ids[:0]
        )
        if params.stop_token_ids:
            given = vocabulary_ids(model, params.stop_token_ids, "stop_token_ids")
            parts["stop_ids"] = np.union1d(parts["stop_ids"], given)
        if params.stop:
            self._check_size(params, "stop")
            parts["stop_strings"] = build_automaton(params.stop)
        prompt_top = self._top_count(params.prompt_logprobs, "prompt_logprobs")
        return EncodedSettings(
            settings, parts, grammar, max(prompt_top, int(row["logprobs"]) if params.echo else -1)
        )

    def _shaping_parts(self, params: SamplingParams, choices: tuple[str, ...]) -> dict[str, Ints]:
        model, parts = self._model, {}
        if params.logit_bias:
            ids = vocabulary_ids(model, list(params.logit_bias), "logit_bias")
            biases = [min(max(bias, -_MOST_BIAS), _MOST_BIAS) for bias in params.logit_bias.values()]
            parts["bias"] = np.concatenate([ids, np.array(biases, np.float32).view(np.int32)])
        if params.allowed_token_ids:
            parts["allowed"] = np.unique(vocabulary_ids(model, params.allowed_token_ids, "allowed_token_ids"))
        if params.bad_words:
            self._check_size(params, "bad_words")
            spellings = [space + (word.lstrip() or word) for word in params.bad_words for space in ("", " ")]
            banned = model.tokenizer.encode_midway(spellings)
            possible = [ids for ids in banned if ids and max(ids) < model.config.model.vocab_size]
            parts["banned"] = np.array([word for ids in possible for word in (len(ids), *ids)], np.int32)
        if choices:
            parts["choices"] = self._choice_tree(choices)
        if used := self._processors_used(params):
            try:
                parts["processors"] = as_words(json.dumps([used, dict(params.extra_args or {})]))
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(
                    f"extra_args must be JSON, to reach the executor: {error}", "vllm_xargs"
                ) from None
        return parts

    def _build_choice_tree(self, choices: tuple[str, ...]) -> Ints:
        """Each choice is spelled one way, the tokenizer's, so beams that differ in ids differ in text."""
        config = self._model.config
        spellings = self._model.tokenizer.encode_midway(choices)
        vocabulary_ids(self._model, [max(ids, default=0) for ids in spellings], "choice")
        return build_tree([[*ids, config.eos_ids[0]] for ids in spellings])

    def _processors_used(self, params: SamplingParams) -> list[int]:
        used = []
        for number, processor in enumerate(self._model.processors):
            try:
                if processor.validate(params.extra_args or {}):
                    used.append(number)
            except Exception as error:  # a plugin's fault is this request's, and no other's
                raise RequestError(
                    f"{processor.__name__} refused the request: {error}", "vllm_xargs"
                ) from error
        return used

    def _top_count(self, asked: int | None, param: str) -> int:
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


def as_words(text: str) -> Ints:
    """Text for the arena, padded with spaces."""
    data = text.encode()
    return np.frombuffer(data + b" " * (-len(data) % 4), np.int32)
