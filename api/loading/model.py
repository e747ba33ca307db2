"""All that the front knows of a model, read once at start-up."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import RequestError, StartupError
from ringmill.actors.model.checkpoint import Checkpoint, StoredTensor
from ringmill.actors.model.parameters import NullStorage, Parameters
from ringmill.actors.plugins import LogitsProcessor, resolve_processors
from ringmill.loading.config import read_model_config
from ringmill.loading.files import find_model, read_json
from ringmill.loading.finite import check_file
from ringmill.loading.held_files import HeldFiles
from ringmill.loading.sizing import fit_config
from ringmill.loading.tokenizer import Tokenizer
from ringmill.options import EngineOptions
from ringmill.params import SamplingParams

# The sampling settings whose defaults generation_config.json may give, and the values that change nothing.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Model:
    """A model as the front needs it. Only the executor loads the weights."""

    options: EngineOptions
    config: EngineConfig
    tokenizer: Tokenizer
    sampling_defaults: dict[str, Any]
    processors: list[type[LogitsProcessor]]
    tensors: dict[str, StoredTensor]  # those that the decoder uses
    unused_tensors: set[str]  # the checkpoint's other names
    held_files: HeldFiles

    @classmethod
    def load(cls, name: str, options: EngineOptions, progress: Callable[[str], None]) -> Self:
        processors = resolve_processors(options.logits_processors)
        folder = find_model(name, options.revision, progress, vet=read_model_config)
        progress("Reading the tokenizer")
        shape = read_model_config(folder)
        checkpoint = Checkpoint.open(folder)
        Parameters(shape, checkpoint, NullStorage())  # This checks every tensor, and fills `checkpoint.used`.
        tokenizer = Tokenizer(folder, shape.vocab_size)
        generation = read_json(folder / "generation_config.json")
        eos_ids = _eos_ids(folder, generation, tokenizer, shape.vocab_size)
        defaults = _sampling_defaults(generation if options.generation_config == "auto" else {})
        config = fit_config(
            name, folder, shape, checkpoint.used, eos_ids, list(processors), options, progress
        )
        progress("Checking the weights")
        held_files = HeldFiles(folder)
        for path in sorted({tensor.path for tensor in checkpoint.tensors.values()}):
            # On a first start both calls read the whole file, and the second finds it in memory.
            check_file(held_files.hold(path), checkpoint.used, config)
        return cls(
            options=options,
            config=replace(config, weight_files=tuple(held_files.files)),
            tokenizer=tokenizer,
            sampling_defaults=defaults,
            processors=list(processors.values()),
            tensors=checkpoint.used,
            unused_tensors=checkpoint.tensors.keys() - checkpoint.used.keys(),
            held_files=held_files,
        )


def _eos_ids(folder: Path, generation: dict[str, Any], tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    found = _ids(generation.get("eos_token_id"))
    if not found:
        found = _ids(read_json(folder / "config.json").get("eos_token_id")) + _ids(tokenizer.eos_id)
    return [token for token in dict.fromkeys(found) if 0 <= token < vocab_size]


def _ids(value: Any) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    given = {field: generation[field] for field in _NEUTRAL if generation.get(field) is not None}
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise StartupError(f"In generation_config.json, {error} Use --generation-config vllm.") from None
    return _NEUTRAL | given
