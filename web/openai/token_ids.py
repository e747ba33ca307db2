"""vLLM's /inference/v1/generate, which takes ids and gives ids, so that nothing is tokenized twice."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ringmill.engine import Request
from ringmill.outputs import Output
from ringmill.web.openai.protocol import Continuation, Generation, StreamOptions, refuse_fields
from ringmill.web.openai.replies import ChoicesReply
from ringmill.web.openai.token_writer import TokenWriter
from ringmill.web.replies import Json

_REFUSED = {
    "features": "only token ids are taken.",
    "content_parts": "only token ids are taken.",
    "kv_transfer_params": "KV blocks stay in their engine.",
    "ec_transfer_params": "there is no encoder.",
}


class GenerateParams(Continuation, kw_only=True):
    """`sampling_params`, under the names of vLLM's class."""

    extra_args: dict[str, Any] | None = None


class Generate(Struct, kw_only=True):
    """The body."""

    token_ids: list[int]
    sampling_params: GenerateParams | None = None
    model: str | None = None
    request_id: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    output_mode: Literal["tokens", "text"] | None = None
    return_token_ids: bool | None = None  # of the prompt
    cache_salt: str | None = None
    priority: int | None = None
    features: Any = None
    content_parts: Any = None
    kv_transfer_params: Any = None
    ec_transfer_params: Any = None

    def generation(self) -> GenerateParams:
        """All its fields in one place, as the other routes have them."""
        refuse_fields(self, _REFUSED)
        params = self.sampling_params or GenerateParams()
        return replace(
            params,
            request_id=self.request_id,
            stream_options=self.stream_options,
            return_token_ids=self.return_token_ids,
            cache_salt=self.cache_salt or params.cache_salt,
            priority=self.priority or params.priority,
            vllm_xargs=params.extra_args,
            detokenize=bool(params.stop) or self.output_mode == "text",
        )


class GenerateReply(ChoicesReply):
    """A reply whose choices are ids."""

    ID_PREFIX = "generate"
    OBJECT = CHUNK_OBJECT = "generation"

    def __init__(
        self, request: Request, body: Generation, writer: TokenWriter, model_name: str, has_text: bool
    ) -> None:
        super().__init__(request, body, writer, model_name)
        self._has_text = has_text
        self._envelope["request_id"] = body.request_id or self.id
        self._envelope["output_mode"] = "text" if has_text else "tokens"

    def top_level_fields(self) -> Json:
        return self.prompt_fields(0)

    def choice_fields(self, output: Output, *, first: bool) -> Json:
        # TRL reads `sampling_mask` whether or not there is one.
        fields = {
            "token_ids": self.writer.integers(output.token_ids),
            "logprobs": self.choice_logprobs(output, self.writer.id_logprobs),
            "sampling_mask": None,
        }
        return fields | {"text": output.text} if self._has_text else fields
