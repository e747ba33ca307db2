"""Where a model comes from: a folder of safetensors, or a GGUF file. Nothing past here knows which it was."""

from functools import cached_property
from pathlib import Path
from typing import Protocol

from ringmill.actors.errors import StartupError
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.gguf.header import read_gguf_header
from ringmill.loading.adapters.folders import refuse_a_lone_adapter, warn_of_an_adapter
from ringmill.loading.config import read_model_config, text_settings
from ringmill.loading.families import Settings
from ringmill.loading.files import read_json
from ringmill.loading.gguf.config import ROPE_TENSORS, gguf_model_config, gguf_settings
from ringmill.loading.gguf.metadata import Metadata
from ringmill.loading.gguf.tokenizer import GgufVocabulary
from ringmill.loading.overrides import Overrides, overridden
from ringmill.loading.rope import warn_of_lost_settings
from ringmill.loading.tied_head import with_saved_head
from ringmill.loading.tokenizer import TokenizerFiles

# generation_config.json's sampling settings that are floats, with their keys in a GGUF file.
_GGUF_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_GGUF_POOLING = {1: "mean", 2: "cls", 3: "last"}


class Source(Protocol):
    """A model's config, tensors, tokenizer and generation defaults."""

    settings: Settings  # config.json, or what it would have said
    model: ModelConfig
    checkpoint: Checkpoint
    pooling: str | None  # the value of --pooling that a GGUF file asks for

    def generation(self) -> Settings:
        """generation_config.json, or what it would have said."""

    def tokenizer_files(self) -> TokenizerFiles: ...

    def check_unused(self, names: set[str]) -> None:
        """Refuse the model if it would be wrong without these tensors, which the decoder does not take."""


def open_source(path: Path, overrides: Overrides = None) -> Source:
    """`overrides` take the place of settings of config.json."""
    return _Folder(path, overrides) if path.is_dir() else _Gguf(path, overrides)


class _Folder:
    """A model as transformers saves it."""

    def __init__(self, folder: Path, overrides: Overrides) -> None:
        self._folder = folder
        self.pooling: str | None = None
        refuse_a_lone_adapter(folder, str(folder))
        warn_of_an_adapter(folder)
        declared = read_model_config(folder, overrides)
        self.settings = overridden(read_json(folder / "config.json"), overrides)
        warn_of_lost_settings(text_settings(self.settings))
        self.checkpoint = Checkpoint.open(folder)
        self.model = with_saved_head(declared, self.checkpoint)

    def generation(self) -> Settings:
        path = self._folder / "generation_config.json"
        if path.exists():
            return read_json(path)
        outer = {name: value for name, value in self.settings.items() if value is not None}
        return text_settings(self.settings) | outer

    def tokenizer_files(self) -> TokenizerFiles:
        return TokenizerFiles.read(self._folder)

    def check_unused(self, names: set[str]) -> None:
        """config.json says all that matters, and a folder may hold an image tower or a trainer's buffers."""


class _Gguf:
    """A model in a GGUF file, or in the files of which that is the first."""

    def __init__(self, path: Path, overrides: Overrides) -> None:
        self.checkpoint = Checkpoint.open(path)
        self._metadata = Metadata(path, read_gguf_header(path).metadata)
        self.settings = overridden(gguf_settings(self._metadata, self.checkpoint.tensors), overrides)
        self.model = gguf_model_config(self.settings, self._metadata, self.checkpoint.tensors)
        own = self._metadata.of(self._metadata.require("general.architecture", str))
        self.pooling = _GGUF_POOLING.get(own.get("pooling_type", int) or 0)

    def generation(self) -> Settings:
        settings: Settings = {name: self._metadata.number(key) for name, key in _GGUF_SAMPLING.items()}
        settings["top_k"] = self._metadata.get("general.sampling.top_k", int)
        return settings | {"eos_token_id": self._vocabulary.end_ids()}

    def tokenizer_files(self) -> TokenizerFiles:
        return self._vocabulary.tokenizer_files()

    def check_unused(self, names: set[str]) -> None:
        """Here a tensor's presence is all that tells of a feature."""
        if unknown := names - {*ROPE_TENSORS, f"{self.model.names.head}.weight"}:
            raise StartupError(
                f"{self._metadata.path} has the tensor {min(unknown)!r:.100}, which is no part of its "
                "architecture as ringmill runs it. If the file is one of Ollama's, with the vision tower "
                "inside, use one from llama.cpp's converter."
            )

    @cached_property
    def _vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(self._metadata)
