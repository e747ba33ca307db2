"""All that the front knows of a model, read once at start-up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import RequestError, StartupError
from ringmill.actors.model.checkpoint import Checkpoint, Stored
from ringmill.actors.model.parameters import Nowhere, Parameters
from ringmill.actors.plugins import LogitsProcessor, resolve_processors
from ringmill.chat.template import ChatTemplate
from ringmill.inputs.json_limits import check_json_shape
from ringmill.loading.config import read_model_config
from ringmill.loading.files import find_model, read_json
from ringmill.loading.sizing import settle_config
from ringmill.loading.tokenizer import Tokenizer
from ringmill.options import EngineOptions
from ringmill.params import SamplingParams

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Model:
    options: EngineOptions
    config: EngineConfig
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    sampling_defaults: dict[str, Any]
    processors: list[type[LogitsProcessor]]
    tensors: dict[str, Stored]
    unused_tensors: set[str]  # the checkpoint's other names

    @classmethod
    def load(cls, name: str, options: EngineOptions, progress: Callable[[str], None]) -> Self:
        processors = resolve_processors(options.logits_processors)
        folder = find_model(name, options.revision, progress, vet=read_model_config)
        progress("Reading the tokenizer")
        shape = read_model_config(folder)
        checkpoint = Checkpoint.open(folder)
        Parameters(shape, checkpoint, Nowhere())
        tokenizer = Tokenizer(folder, shape.vocab_size)
        generation = read_json(folder / "generation_config.json")
        eos = _ids(generation.get("eos_token_id"))
        eos = eos or _ids(read_json(folder / "config.json").get("eos_token_id")) + _ids(tokenizer.eos_id)
        eos_ids = [token for token in dict.fromkeys(eos) if 0 <= token < shape.vocab_size]

        defaults = dict(_NEUTRAL)
        if options.generation_config == "auto":
            defaults |= {field: generation[field] for field in _NEUTRAL if generation.get(field) is not None}
        try:
            SamplingParams(**defaults)  # type: ignore[arg-type]
        except RequestError as error:
            raise StartupError(f"In generation_config.json, {error} Use --generation-config vllm.") from None
        check_json_shape(b"", options)  # compiles it
        return cls(
            options,
            settle_config(
                name, folder, shape, checkpoint.taken, eos_ids, list(processors), options, progress
            ),
            tokenizer,
            ChatTemplate(folder, tokenizer, options.chat_template),
            defaults,
            list(processors.values()),
            checkpoint.taken,
            checkpoint.tensors.keys() - checkpoint.taken.keys(),
        )


def _ids(value: Any) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]
