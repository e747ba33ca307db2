"""All that the front knows of a model, read once at start-up."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import replace

from ringmill.actors.config import EngineConfig
from ringmill.actors.errors import RequestError, StartupError
from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.plugins import LogitsProcessor, resolve_processors
from ringmill.loading.adapters.adapter import Adapter, AdapterReader
from ringmill.loading.config import text_settings
from ringmill.loading.draft_model import DraftSource
from ringmill.loading.families import Settings
from ringmill.loading.finding import find_model, find_tokenizer
from ringmill.loading.finite import check_file
from ringmill.loading.held_files import HeldFiles
from ringmill.loading.inventory import Inventory
from ringmill.loading.pooling.choice import pools, read_recipe
from ringmill.loading.pooling.recipe import PoolingRecipe
from ringmill.loading.sizing import fit_config, host_bytes
from ringmill.loading.source import Source, open_source
from ringmill.loading.tokenizer import Tokenizer, TokenizerFiles
from ringmill.options import EngineOptions
from ringmill.params import SamplingParams

# The sampling settings whose defaults generation_config.json may give, and the values that change nothing.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# The tasks that a model may have, as a message names them.
TASK_WORDS = {"generate": "generate text", "embed": "embed", "rerank": "rerank", "classify": "classify"}


@dataclass(frozen=True)
class Model:
    """A model as the front needs it. Only the executor loads the weights."""

    options: EngineOptions
    config: EngineConfig
    settings: Settings  # config.json, or what it would have said
    tokenizer: Tokenizer
    sampling_defaults: dict[str, Any]
    processors: list[type[LogitsProcessor]]
    tensors: dict[str, AnyTensor]  # those that the decoder uses
    unused_tensors: set[str]  # the checkpoint's other names
    held_files: HeldFiles
    step_bytes: int  # of weights, that a step of one position reads
    takes_updates: bool  # Its tensors are named and laid out as a trainer has them.
    max_new_tokens: int | None  # a limit on every reply
    adapter_reader: AdapterReader
    adapters: dict[str, Adapter]  # by name: those of --lora-modules, until the front changes them
    pooling: PoolingRecipe | None  # None if it generates
    weight_bytes: int  # in the host's memory
    draft_weight_bytes: int

    @property
    def tasks(self) -> tuple[str, ...]:
        """What it can be asked to do: see TASK_WORDS."""
        return self.pooling.tasks if self.pooling else ("generate",)

    def why_not(self, task: str, name: str) -> str | None:
        """Why the model, under that name, cannot do a task. None if it can."""
        if task in self.tasks:
            return None
        own = " and ".join(TASK_WORDS[each] for each in self.tasks)
        return f"The model {name:.200} cannot {TASK_WORDS[task]}. It can only {own}."

    def check_task(self, task: str) -> None:
        if refusal := self.why_not(task, self.config.model_name):
            raise RequestError(refusal, "model")

    @classmethod
    def load(cls, name: str, options: EngineOptions, progress: Callable[[str], None]) -> Self:
        processors = resolve_processors(options.logits_processors)
        path = find_model(name, options.revision, progress, options.download_dir, options.hf_overrides)
        progress("Reading the tokenizer")
        source = open_source(path, options.hf_overrides)
        tokenizer_files = _tokenizer_files(source, options, progress)
        pooling = None
        if pools(path, source, options):
            pooling = read_recipe(path, source, tokenizer_files.config, options)
        shape = replace(source.model, pooler=pooling.pooler if pooling else None)
        checkpoint = source.checkpoint
        inventory = Inventory(shape, checkpoint)
        unused_tensors = checkpoint.tensors.keys() - checkpoint.used.keys()
        source.check_unused(unused_tensors)
        tokenizer = Tokenizer(tokenizer_files, shape.vocab_size, generates=not pooling)
        if pooling and pooling.text.lower_case:
            tokenizer.lower_all_text()
        generation = source.generation()
        overrides = _checked_overrides(dict(options.override_generation_config or {}))
        eos_ids = _eos_ids(source.settings, generation | overrides, tokenizer, shape.vocab_size)
        defaults = _sampling_defaults(generation if options.generation_config == "auto" else {}, overrides)
        draft = DraftSource.open(options, tokenizer, progress) if options.draft_model else None
        config = fit_config(name, path, shape, inventory, eos_ids, list(processors), draft, options, progress)
        inventory.log(config)
        adapter_reader = AdapterReader(source.settings, config, options)
        adapters = adapter_reader.read_all(options.lora_modules or {})
        progress("Checking the weights")
        held_files = HeldFiles(path)
        for file in checkpoint.paths:
            # On a first start both calls read the whole file, and the second finds it in memory.
            check_file(held_files.hold(file), checkpoint.used, config)
        draft_weight_bytes = 0
        if draft and config.draft:
            draft_weight_bytes = draft.inventory.size(config.draft)
            config = replace(config, draft=draft.hold(config.draft, held_files))
        return cls(
            options=options,
            config=replace(config, weight_files=tuple(held_files.files)),
            settings=source.settings,
            tokenizer=tokenizer,
            sampling_defaults=defaults,
            processors=list(processors.values()),
            tensors=checkpoint.used,
            unused_tensors=unused_tensors,
            held_files=held_files,
            step_bytes=inventory.step_size(config),
            takes_updates=path.is_dir() and not inventory.is_quantized,
            max_new_tokens=overrides.get("max_new_tokens"),
            adapter_reader=adapter_reader,
            adapters=adapters,
            pooling=pooling,
            weight_bytes=host_bytes(config, inventory),
            draft_weight_bytes=draft_weight_bytes,
        )


def _tokenizer_files(
    source: Source, options: EngineOptions, progress: Callable[[str], None]
) -> TokenizerFiles:
    if not options.tokenizer:
        return source.tokenizer_files()
    return TokenizerFiles.read(find_tokenizer(os.fspath(options.tokenizer), progress, options.download_dir))


def _eos_ids(settings: Settings, generation: Settings, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """Those of the configs, and the tokenizer's too, since a fine-tune often changes only that one."""
    found = _ids(generation.get("eos_token_id"))
    if not found:
        found = _ids(settings.get("eos_token_id")) + _ids(text_settings(settings).get("eos_token_id"))
    found += tokenizer.end_ids
    return [token for token in dict.fromkeys(found) if 0 <= token < vocab_size]


def _ids(value: Any) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]


def _checked_overrides(overrides: Settings) -> Settings:
    """Those of --override-generation-config."""
    known = (*_NEUTRAL, "max_new_tokens", "eos_token_id")
    if unknown := overrides.keys() - set(known):
        raise StartupError(
            f"--override-generation-config cannot set {min(unknown)!r:.60}. It can set {', '.join(known)}."
        )
    most = overrides.get("max_new_tokens")
    if most is not None and (type(most) is not int or most < 1):
        raise StartupError(
            f"In --override-generation-config, max_new_tokens must be above 0, not {most!r:.40}."
        )
    try:
        SamplingParams(**{field: overrides.get(field) for field in _NEUTRAL})  # type: ignore[arg-type]
    except RequestError as error:
        raise StartupError(f"In --override-generation-config, {error}") from None
    return overrides


def _sampling_defaults(generation: Settings, overrides: Settings) -> dict[str, Any]:
    generation = generation | overrides
    given = {field: generation[field] for field in _NEUTRAL if generation.get(field) is not None}
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise StartupError(
            f"In the model's generation_config.json, config.json or GGUF header, {error} "
            "Use --generation-config vllm."
        ) from None
    return _NEUTRAL | given
