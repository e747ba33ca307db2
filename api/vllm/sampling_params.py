"""vLLM's parameters, with vLLM's defaults. They can be assigned to, and become ringmill's at each call."""

import copy
from dataclasses import asdict, dataclass, field, fields
from enum import Enum
from typing import Any, Self

from ringmill import params as native
from ringmill.actors.errors import RequestError

_NATIVE_FIELDS = {each.name for each in fields(native.SamplingParams)}
# These change no result of an offline call.
_HARMLESS = (
    "spaces_between_special_tokens",
    "output_kind",
    "flat_logprobs",
    "skip_clone",
    "skip_reading_prefix_cache",
)


class RequestOutputKind(Enum):
    """Scripts may set it, but an offline call always gives whole results."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(slots=True)
class StructuredOutputsParams:
    """One of `json`, `regex`, `choice`, `grammar` and `json_object`, and how whitespace may be written."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


GuidedDecodingParams = StructuredOutputsParams  # its name in earlier versions of vLLM


def _as_mapping(structure: StructuredOutputsParams | dict[str, Any] | None) -> dict[str, Any] | None:
    if not isinstance(structure, StructuredOutputsParams):
        return structure
    return {
        name: value for name, value in asdict(structure).items() if value is not None and value is not False
    }


@dataclass(slots=True)
class SamplingParams:
    """How to generate. docs/requests.md describes the fields."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = field(default_factory=list)
    stop_token_ids: list[int] | None = field(default_factory=list)
    bad_words: list[str] | None = field(default_factory=list)
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    extra_args: dict[str, Any] | None = None

    spaces_between_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    flat_logprobs: bool = False
    skip_clone: bool = False
    skip_reading_prefix_cache: bool | None = None

    # These are refused.
    logits_processors: Any = None
    logprob_token_ids: Any = None
    prompt_logprob_token_ids: Any = None
    repetition_detection: Any = None
    thinking_token_budget: Any = None
    watermarking: Any = None

    def __post_init__(self) -> None:
        self.to_native()  # As in vLLM, a bad value is refused where it is written.

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def to_native(self, **changes: Any) -> native.SamplingParams:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _HARMLESS}
        guided = values.pop("guided_decoding")
        values["structured_outputs"] = _as_mapping(self.structured_outputs or guided)
        values["seed"] = None if self.seed == -1 else self.seed
        for name in values.keys() - _NATIVE_FIELDS:
            if (value := values.pop(name)) is not None and value is not False:
                raise RequestError(f"{name} is not supported by ringmill.", name)
        return native.SamplingParams(**values | changes)


@dataclass(slots=True)
class BeamSearchParams:
    """How to search. As in vLLM, beams are ranked by the model's own logprobs, whatever the temperature."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None

    def to_native(self, **changes: Any) -> native.SamplingParams:
        return native.SamplingParams(
            use_beam_search=True,
            n=self.beam_width,
            max_tokens=self.max_tokens,
            ignore_eos=self.ignore_eos,
            length_penalty=self.length_penalty,
            structured_outputs=_as_mapping(self.structured_outputs),
            allowed_token_ids=self.allowed_token_ids,
            repetition_penalty=1.0,
            logprobs=0,
            logprobs_mode="raw_logprobs",
            detokenize=False,
            **changes,
        )
