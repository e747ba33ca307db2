"""vLLM's LLM."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from ringmill import blocking
from ringmill.actors.errors import RequestError
from ringmill.chat.template import ChatTemplate
from ringmill.front.controls import Mode
from ringmill.inputs.pooling.forms import paired
from ringmill.outputs import Output, Result
from ringmill.vllm.engine_args import EngineArgs
from ringmill.vllm.inputs import ReadPrompt, read_prompts
from ringmill.vllm.lora.loaded import LoadedAdapters
from ringmill.vllm.lora.request import LoRARequest
from ringmill.vllm.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput, logprobs_as_dicts
from ringmill.vllm.pooling import PoolingParams, PoolingRequestOutput, pooling_output
from ringmill.vllm.sampling_params import BeamSearchParams, SamplingParams

Value = TypeVar("Value")
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None

# What `tokenization_kwargs` may hold. Each is a field of ringmill's own SamplingParams.
_TOKENIZATION_FIELDS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class LLM:
    """It takes ringmill's options and vLLM's. `native` is the ringmill.LLM under it."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **options: Any) -> None:
        if "dtype" in options:
            options["dtype"] = str(options["dtype"] or "auto").removeprefix("torch.")
        self.native = blocking.LLM(model, seed=seed, **options)
        self._model = self.native.model
        self._adapters = LoadedAdapters(self.native)
        self._request_ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: object = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`prompts` is one or a list. The other arguments may have one value, or one for each prompt."""
        read = read_prompts(prompts)
        loras = _for_each(lora_request, read, "lora_request")
        params = _for_each(sampling_params or self.get_default_sampling_params(), read, "sampling_params")
        results = self._run(read, params, loras, priority, tokenization_kwargs or {}, use_tqdm)
        return [
            RequestOutput(next(self._request_ids), prompt.text, result, self._model.tokenizer, lora)
            for prompt, result, lora in zip(read, results, loras, strict=True)
        ]

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: object = True,
        lora_request: LoRARequests = None,
        *,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As in vLLM, a reply is the model's text. `native.chat` would parse its thought and its calls."""
        template = self._model.chat_template
        if chat_template is not None:
            template = ChatTemplate(self._model.tokenizer, chat_template)
        variables = dict(self._model.options.default_chat_template_kwargs or {}) | dict(
            chat_template_kwargs or {}
        )
        prompts = [
            template.render(
                conversation,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=variables,
            )
            for conversation in (
                messages if messages and isinstance(messages[0], list | tuple) else [messages]
            )
        ]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs={"add_special_tokens": False, **(tokenization_kwargs or {})},
        )

    def beam_search(
        self,
        prompts: Any,
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: object = False,
        concurrency_limit: int | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """`concurrency_limit` is not needed, since the scheduler runs as many searches as fit."""
        read = read_prompts(prompts)
        loras = _for_each(lora_request, read, "lora_request")
        results = self._run(read, [params] * len(read), loras, priority, {}, use_tqdm)
        return [
            BeamSearchOutput([self._beam(result, output, params, lora) for output in result.outputs])
            for result, lora in zip(results, loras, strict=True)
        ]

    def embed(self, prompts: Any, **options: Any) -> list[PoolingRequestOutput]:
        """This and the next two take `use_tqdm`, `pooling_params`, and how to tokenize."""
        return self._pool("embed", [each.prompt for each in read_prompts(prompts)], "prompts", **options)

    def classify(self, prompts: Any, **options: Any) -> list[PoolingRequestOutput]:
        return self._pool("classify", [each.prompt for each in read_prompts(prompts)], "prompts", **options)

    def score(self, queries: Any, documents: Any, /, **options: Any) -> list[PoolingRequestOutput]:
        return self._pool("rerank", paired(queries, documents), "documents", **options)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json."""
        return SamplingParams(**self._model.sampling_defaults, max_tokens=self._model.max_new_tokens or 16)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer, which needs that package. The engine itself does not use it."""
        import transformers

        options = self._model.options
        path = Path(self._model.config.folder)
        if path.is_file() and not options.tokenizer:
            return transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        return transformers.AutoTokenizer.from_pretrained(
            options.tokenizer or path, cache_dir=options.download_dir
        )

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """It always succeeds, and needs to stop no request for that."""
        self.native.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1, mode: Mode = "abort") -> None:
        """Every level frees the weights and the KV memory, and none needs the weights to be sent again."""
        self.native.sleep(mode)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """All of the engine wakes at once, whatever the tags."""
        self.native.wake_up()

    def _run(
        self,
        prompts: list[ReadPrompt],
        params: Sequence[SamplingParams | BeamSearchParams],
        loras: list[LoRARequest | None],
        priorities: Sequence[int] | None,
        tokenization: Mapping[str, Any],
        use_tqdm: object,
    ) -> list[Result]:
        _check_tokenization(tokenization)
        if not all(isinstance(each, SamplingParams | BeamSearchParams) for each in params):
            raise RequestError("sampling_params must be a ringmill.vllm.SamplingParams, or a list of them.")
        with self._adapters.using(loras) as adapters:
            # Neighbours that have one and the same params run as one request, so each is converted only once.
            converted = {}
            native_params = []
            for prompt, each, adapter, priority in zip(
                prompts,
                params,
                adapters,
                _for_each(0 if priorities is None else priorities, prompts, "priority"),
                strict=True,
            ):
                key = id(each), adapter, priority, prompt.cache_salt
                if key not in converted:
                    converted[key] = each.to_native(
                        adapter=adapter, priority=priority, cache_salt=prompt.cache_salt, **tokenization
                    )
                native_params.append(converted[key])
            return self.native.generate(
                [each.prompt for each in prompts], native_params, progress=bool(use_tqdm)
            )

    def _pool(
        self,
        task: str,
        texts: Sequence[Any],
        param: str,
        *,
        use_tqdm: object = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        if not isinstance(pooling_params, PoolingParams | None):
            raise RequestError("pooling_params must be one ringmill.vllm.PoolingParams, for all the prompts.")
        _check_tokenization(tokenization_kwargs or {})
        options = (pooling_params or PoolingParams()).to_native(task) | dict(tokenization_kwargs or {})
        if truncate_prompt_tokens is not None:
            options["truncate_prompt_tokens"] = truncate_prompt_tokens
        request = self.native.pool(task, texts, param, options, bool(use_tqdm))
        return [
            PoolingRequestOutput(next(self._request_ids), pooling_output(task, vector), text.ids.tolist())
            for text, vector in zip(request.prompts, request.vectors(), strict=True)
        ]

    def _beam(
        self, result: Result, output: Output, params: BeamSearchParams, lora: LoRARequest | None
    ) -> BeamSearchSequence:
        assert output.logprobs is not None
        tokenizer = self._model.tokenizer
        tokens = result.prompt_token_ids.tolist() + output.token_ids.tolist()
        if output.finish_reason == "stop" and not params.include_stop_str_in_output:
            tokens.pop()
        return BeamSearchSequence(
            tokens=tokens,
            logprobs=logprobs_as_dicts(output.token_ids, output.logprobs, tokenizer),
            cum_logprob=float(output.logprobs.sampled.sum(dtype=float)),
            text=tokenizer.decode(np.array(tokens), skip_special_tokens=params.skip_special_tokens),
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            lora_request=lora,
        )


def _check_tokenization(tokenization: Mapping[str, Any]) -> None:
    if unknown := tokenization.keys() - set(_TOKENIZATION_FIELDS):
        raise RequestError(
            f"tokenization_kwargs cannot have {min(unknown)}. It can have {', '.join(_TOKENIZATION_FIELDS)}."
        )


def _for_each(value: Value | Sequence[Value], prompts: list[ReadPrompt], name: str) -> list[Value]:
    if not isinstance(value, Sequence | np.ndarray):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise RequestError(f"There are {len(prompts):,} prompts, but {name} has {len(value):,} values.", name)
    return list(value)
