"""How to generate: the fields of a request, checked for all that can be known without a model."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, cast

from ringmill.actors.config import MAX_BEAM_WIDTH
from ringmill.actors.errors import RequestError

LOGPROBS_MODES = ("raw_logprobs", "temperature_logprobs", "processed_logprobs")

_INT32 = 2**31 - 1
_INT64 = 2**63 - 1
# The least and the most that each field may be.
_INTEGERS = {
    "n": (1, _INT32),
    "seed": (-_INT64 - 1, 2**64 - 1),
    "top_k": (-1, _INT64),
    "max_tokens": (0, _INT64),
    "min_tokens": (0, _INT32),
    "logprobs": (-1, _INT32),
    "prompt_logprobs": (-1, _INT32),
    "truncate_prompt_tokens": (-1, _INT64),
    "priority": (-_INT64, _INT64),
}
_TINY = 1e-30  # It stands for "above 0".
_NUMBERS = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (_TINY, 1e6),
    "length_penalty": (-10, 10),
}
_SWITCHES = (
    "ignore_eos",
    "include_stop_str_in_output",
    "use_beam_search",
    "echo",
    "detokenize",
    "skip_special_tokens",
)
_NEVER_NONE = ("n", "min_tokens", "priority", "presence_penalty", "frequency_penalty", "length_penalty")
# The default of logprobs_mode. It is a string of its own, so that `is` can tell it from a caller's choice.
_UNCHOSEN_MODE = "_".join(["raw", "logprobs"])


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. It is frozen, so one can serve any number of requests. See docs/requests.md.

    Where `temperature`, `top_p`, `top_k`, `min_p` or `repetition_penalty` is None, the model's
    generation_config.json decides.
    """

    n: int = 1
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    extra_args: Mapping[str, Any] | None = None

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str = _UNCHOSEN_MODE
    echo: bool = False

    response_format: Mapping[str, Any] | None = None
    structured_outputs: Mapping[str, Any] | None = None

    detokenize: bool = True
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int = 0
    cache_salt: str | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        for name in _INTEGERS:
            if isinstance(value := getattr(self, name), float):
                object.__setattr__(self, name, whole_number(value))
        if self.max_tokens == -1:  # That is llama.cpp's way to say that there is no limit.
            object.__setattr__(self, "max_tokens", None)
        for name, (low, high) in (_INTEGERS | _NUMBERS).items():
            if getattr(self, name) is not None or name in _NEVER_NONE:
                check_range(name, getattr(self, name), low, high, whole=name in _INTEGERS)
        for name in ("stop", "bad_words"):
            value = getattr(self, name)
            self._freeze(name, [value] if isinstance(value, str) else value, str)
            for text in getattr(self, name):
                check_text(text, name)
                _require(text != "", f"{name} cannot hold an empty string.", name)
        self._freeze("stop_token_ids", self.stop_token_ids, Integral)
        if self.allowed_token_ids is not None:
            self._freeze("allowed_token_ids", self.allowed_token_ids, Integral)
            _require(
                len(self.allowed_token_ids) > 0, "allowed_token_ids cannot be empty.", "allowed_token_ids"
            )
        for name in ("logit_bias", "extra_args", "response_format", "structured_outputs"):
            if getattr(self, name) is not None:
                _require(isinstance(getattr(self, name), Mapping), f"{name} must be a mapping.", name)
        if self.logit_bias:
            biases = self.logit_bias.values()
            valid = are_all(self.logit_bias, Integral) and are_all(biases, Real)
            valid = valid and all(map(operator.eq, biases, biases))  # NaN does not equal itself.
            _require(valid, "logit_bias must map token ids to numbers.", "logit_bias")
        for name in _SWITCHES:
            _require(getattr(self, name) in (True, False), f"{name} must be true or false.", name)
        for name in ("cache_salt", "adapter"):
            if getattr(self, name) is not None:
                check_text(getattr(self, name), name)
        self._check_combinations()

    def __getstate__(self) -> dict[str, Any]:
        """A mode that was not chosen is left out of a pickle, so that it comes back as the default."""
        return {name: value for name, value in vars(self).items() if value is not _UNCHOSEN_MODE}

    def logprobs_mode_or(self, default: str) -> str:
        """Its mode if one was given, and else `default`."""
        return default if self.logprobs_mode is _UNCHOSEN_MODE else self.logprobs_mode

    def _check_combinations(self) -> None:
        _require(
            self.logprobs_mode in LOGPROBS_MODES,
            f"logprobs_mode must be one of {', '.join(LOGPROBS_MODES)}.",
            "logprobs_mode",
        )
        _require(
            self.early_stopping in (True, False, "never"),
            'early_stopping must be true, false or "never".',
            "early_stopping",
        )
        _require(
            self.max_tokens is None or self.min_tokens <= self.max_tokens,
            f"min_tokens ({self.min_tokens:,}) cannot be more than max_tokens ({self.max_tokens}).",
            "min_tokens",
        )
        _require(
            self.truncate_prompt_tokens != 0, "truncate_prompt_tokens cannot be 0.", "truncate_prompt_tokens"
        )
        _require(
            self.truncation_side in (None, "left", "right"),
            'truncation_side must be "left" or "right".',
            "truncation_side",
        )
        _require(self.detokenize or not self.stop, "Stop strings need text, but detokenize is off.", "stop")
        _require(
            not self.use_beam_search or self.n <= MAX_BEAM_WIDTH,
            f"The beam width, n, is {self.n:,}; the limit is {MAX_BEAM_WIDTH}.",
            "n",
        )

    def _freeze(self, name: str, values: Any, kind: type) -> None:
        """Check a list field, and replace it by a tuple, which its caller cannot change afterwards."""
        if isinstance(values, tuple) and not values:
            return  # That is the default, and a server would check it for every request.
        complaint = f"{name} must be a list of {'strings' if kind is str else 'token ids'}."
        _require(isinstance(values, Iterable | None), complaint, name)
        items = () if values is None else tuple(values)
        if kind is Integral:
            items = whole_numbers(items)
        _require(are_all(items, kind), complaint, name)
        object.__setattr__(self, name, items)


def are_all(items: Iterable[Any], kind: type) -> bool:
    """Whether every item is of this kind, where a bool is not a number. It is quick on long lists."""
    return all(issubclass(found, kind) and found is not bool for found in set(map(type, items)))


def whole_number(value: Any) -> Any:
    """40.0 as 40, since many languages have one kind of number. Any other value is returned as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole_numbers(values: Any) -> Any:
    """The same for each of a list's values. It is quick on a long list that has no floats."""
    return tuple(map(whole_number, values)) if float in set(map(type, values)) else values


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string.", name)
    try:
        if not text.isascii():  # That is known without reading it, so most text is never copied.
            text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode: a lone surrogate is at {error.start:,}.", name
        ) from None


def check_range(name: str, value: Any, low: float, high: float, *, whole: bool) -> None:
    is_plain = type(value) is int or (type(value) is float and not whole)  # This is much the quicker test.
    if not is_plain and (isinstance(value, bool) or not isinstance(value, Integral if whole else Real)):
        raise RequestError(
            f"{name} must be {'an integer' if whole else 'a number'}, not {value!r:.40}.", name
        )
    if not low <= cast(float, value) <= high:
        least = "above 0" if low == _TINY else f"at least {low:,}"
        raise RequestError(f"{name} must be {least} and at most {high:,.0f}, not {value!r:.40}.", name)


def _require(condition: bool, message: str, param: str) -> None:
    if not condition:
        raise RequestError(message, param)
