"""The bodies of requests. Unknown fields are ignored, and null means the default."""

import itertools
from dataclasses import fields
from typing import Any, Literal

from msgspec import Struct

from ringmill.actors.errors import RequestError
from ringmill.chat.pipeline import ChatOptions
from ringmill.chat.tools import is_function
from ringmill.inputs.prompts import Prompt
from ringmill.params import SamplingParams
from ringmill.web.transcript import warn_of_hosted_tool


class StreamOptions(Struct):
    """Whether a stream reports its usage: in a last event, and perhaps in every event as well."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Struct, kw_only=True):
    """The fields that every route which generates takes."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    request_id: str | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    logprobs_format: Literal["json", "base64"] | None = None
    max_completion_tokens: int | None = None
    vllm_xargs: dict[str, Any] | None = None
    best_of: int | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    # These two are llama.cpp's names for guided_grammar and guided_json.
    grammar: str | None = None
    json_schema: Any = None

    # These pass to the fields of SamplingParams that have the same names. A new sampling field goes here.
    n: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: str | None = None
    echo: bool | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int | None = None
    cache_salt: str | None = None

    # Other servers honour these, so they are refused by name and not ignored.
    suffix: Any = None
    prompt_embeds: Any = None
    logits_processors: Any = None
    lora_request: Any = None
    adapter: Any = None
    functions: Any = None
    function_call: Any = None
    audio: Any = None
    modalities: list[str] | None = None
    structural_tag: Any = None
    logprob_token_ids: Any = None
    prompt_logprob_token_ids: Any = None
    repetition_detection: Any = None
    watermarking: Any = None
    kv_transfer_params: Any = None
    ec_transfer_params: Any = None
    return_prompt_text: Any = None
    return_token_offsets: Any = None
    return_weight_versions: Any = None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def sampling_fields(self) -> dict[str, Any]:
        """The keyword arguments for SamplingParams."""
        self._refuse_unsupported()
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        given["max_tokens"] = self.token_limit
        given["extra_args"] = self.vllm_xargs
        given["stop"] = self.stop or None
        # The guided_* fields are vLLM's older spelling of structured_outputs.
        guided = _without_nulls({"grammar": self.grammar or None, "json": self.json_schema})
        guided |= _without_nulls({kind: getattr(self, f"guided_{kind}") for kind in _GUIDED_KINDS})
        if guided:
            if self.structured_outputs:
                raise RequestError(
                    "Give structured_outputs or the guided_* fields, not both.", "structured_outputs"
                )
            given["structured_outputs"] = guided
        return _without_nulls(given)

    def _refuse_unsupported(self) -> None:
        refuse_fields(self, _REFUSED)
        if self.modalities not in (None, ["text"]):
            raise RequestError("Only text is generated.", "modalities")
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is not supported unless it equals n. Use use_beam_search.", "best_of")
        if self.request_id and len(self.request_id) > _MAX_ID_LENGTH:
            raise RequestError(f"request_id may have at most {_MAX_ID_LENGTH} characters.", "request_id")


def refuse_fields(body: Struct, reasons: dict[str, str]) -> None:
    for name, why in reasons.items():
        if getattr(body, name):
            raise RequestError(f"{name} is not supported: {why}", name)


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


_MAX_ID_LENGTH = 256
_GUIDED_KINDS = ("json", "regex", "choice", "grammar", "whitespace_pattern")
_SAMPLING_FIELDS = [
    field.name
    for field in fields(SamplingParams)
    if field.name in Generation.__struct_fields__ and field.name != "adapter"
]
_REFUSED = {
    "suffix": "text cannot be inserted.",
    "prompt_embeds": "send text or token ids.",
    "logits_processors": "they load with --logits-processors, and take their arguments from vllm_xargs.",
    "lora_request": "give the adapter's name as the model.",
    "adapter": "give the adapter's name as the model.",
    "functions": "use tools.",
    "function_call": "use tool_choice.",
    "audio": "only text is generated.",
    "structural_tag": "use structured_outputs.",
    "logprob_token_ids": "ask for the top logprobs, perhaps with allowed_token_ids.",
    "prompt_logprob_token_ids": "use prompt_logprobs.",
    "repetition_detection": "use a penalty or a stop string.",
    "watermarking": "text is never watermarked.",
    "kv_transfer_params": "KV blocks stay in their engine.",
    "ec_transfer_params": "there is no encoder.",
    "return_prompt_text": "use return_token_ids, and /detokenize.",
    "return_token_offsets": "use /tokenize with return_token_strs.",
    "return_weight_versions": "a reply has one version, which is in each choice's weight_version.",
}


class Continuation(Generation, kw_only=True):
    """The fields of the routes that continue a prompt as it is, with no chat template."""

    logprobs: int | None = None
    thinking_token_budget: int | None = None

    def sampling_fields(self) -> dict[str, Any]:
        if self.thinking_token_budget is not None:
            raise RequestError("thinking_token_budget is supported only in a chat.", "thinking_token_budget")
        return super().sampling_fields() | {"logprobs": self.logprobs}


class Completion(Continuation, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | list[Any]

    def prompts(self) -> list[Prompt]:
        """`prompt` is one text, one list of ids, or a list of several of those."""
        if isinstance(self.prompt, str) or not self.prompt or not isinstance(self.prompt[0], str | list):
            return [self.prompt]
        return self.prompt


class ChatFields(Generation, kw_only=True):
    """The fields that the chat of every protocol takes, beside those that the protocol itself defines."""

    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: Any = None

    def chat_options(self, **protocols_own: Any) -> ChatOptions:
        """Where both are given, the field in the body wins over what the protocol's own imply."""
        if self.chat_template:
            raise RequestError(
                "A request cannot supply a template. Start the server with --chat-template.", "chat_template"
            )
        variables = (protocols_own.get("chat_template_kwargs") or {}) | (self.chat_template_kwargs or {})
        given = {
            "reasoning_effort": self.reasoning_effort,
            "thinking_token_budget": self.thinking_token_budget,
            "include_reasoning": self.include_reasoning,
            "chat_template_kwargs": variables,
        }
        return ChatOptions(**protocols_own | _without_nulls(given))


class SingleChat(ChatFields, kw_only=True):
    """For a protocol whose reply is one message."""

    def sampling_fields(self) -> dict[str, Any]:
        if self.n not in (None, 1):
            raise RequestError("This route gives one reply. For several, use chat completions.", "n")
        return super().sampling_fields()


class Conversation(ChatFields, kw_only=True):
    """The fields that decide a chat's prompt, which both chat completions and /tokenize take."""

    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def options(self) -> ChatOptions:
        tools = self.tools or []
        for tool in itertools.filterfalse(is_function, tools):
            if tool["type"] == "custom":
                raise RequestError("Custom tools are supported only by /v1/responses.", "tools")
            warn_of_hosted_tool(tool["type"])
        return self.chat_options(
            tools=list(filter(is_function, tools)),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
            chat_template_kwargs={"documents": self.documents} if self.documents else None,
        )


class Chat(Conversation, kw_only=True):
    """The body of /v1/chat/completions."""

    logprobs: bool | None = None
    top_logprobs: int | None = None

    def sampling_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return super().sampling_fields() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}


class Tokenize(Conversation, kw_only=True):
    """The body of /tokenize, which has either a prompt or messages."""

    prompt: str | None = None
    return_token_strs: bool | None = None


class Detokenize(Struct):
    """The body of /detokenize."""

    tokens: list[int]
    model: str | None = None
