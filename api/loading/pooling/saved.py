"""Reads what sentence-transformers saves beside a model: its modules, prompts and length limit."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ringmill.actors.errors import StartupError
from ringmill.actors.model.pooler import MODULES_FILE, Activation, Dense, Module, PoolingMode, read_modules
from ringmill.loading.files import read_json
from ringmill.loading.pooling.recipe import Templating, TextRecipe

Config = TypeVar("Config")

# The first of these that a folder has counts. Early releases named the file after the family.
_TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]
_MODEL_FILE = "config_sentence_transformers.json"
SAVED_FILES = [MODULES_FILE, _MODEL_FILE, *_TRANSFORMER_FILES]

# The modules that are run, in the only order in which they may come. Dropout does nothing at inference.
_ORDER = ("Transformer", "LogitScore", "Pooling", "Dense", "Normalize")
_WITH_A_CONFIG = ("LogitScore", "Pooling", "Dense")
# Older releases save a switch for each mode. The results of several lie in this order.
_MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    "Identity": Activation.NONE,
    "Tanh": Activation.TANH,
    "ReLU": Activation.RELU,
    "GELU": Activation.GELU,
    "Sigmoid": Activation.SIGMOID,
    "Softmax": Activation.SOFTMAX,
}


class _TokenizerArguments(Struct, frozen=True):
    """What the library passes to the tokenizer."""

    model_max_length: int | None = None


class _TransformerConfig(Struct):
    """sentence_bert_config.json."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    tokenizer_args: _TokenizerArguments = _TokenizerArguments()
    processor_kwargs: _TokenizerArguments = _TokenizerArguments()  # its newer name
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None


class _ModelConfig(Struct):
    """config_sentence_transformers.json."""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class _PoolingConfig(Struct):
    """A Pooling module's config.json, but for the older switches."""

    pooling_mode: PoolingMode | tuple[PoolingMode, ...] = ()
    include_prompt: bool = True


class _DenseConfig(Struct):
    """A Dense module's config.json."""

    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


class _LogitScoreConfig(Struct):
    """A LogitScore module's config.json."""

    true_token_id: int
    false_token_id: int | None = None


def module_configs(folder: Path) -> list[str]:
    """The paths within the folder of the files that its modules cannot do without."""
    return [f"{each.path}/config.json" for each in read_modules(folder) if each.kind in _WITH_A_CONFIG]


def activation_named(name: str, place: object) -> Activation:
    """`name` is that of a class of torch, and `place` is the file that has it."""
    activation = _ACTIVATIONS.get(name.rpartition(".")[2])
    if activation is None or not name.startswith("torch."):
        raise StartupError(
            f"{place} names the activation {name!r:.100}. ringmill has {', '.join(_ACTIVATIONS)}."
        )
    return activation


class Saved:
    """The files of one folder. Where there are none, it gives the library's own defaults."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules = [each for each in read_modules(folder) if each.kind != "Dropout"]
        self._check_modules()
        paths = [folder / name for name in _TRANSFORMER_FILES]
        self._transformer_path = next(filter(Path.exists, paths), paths[0])
        self._transformer = _read(self._transformer_path, _TransformerConfig)
        self._model = _read(folder / _MODEL_FILE, _ModelConfig)
        self.max_length = (
            self._transformer.processor_kwargs.model_max_length
            or self._transformer.tokenizer_args.model_max_length
            or self._transformer.max_seq_length
        )
        self.size = self._model.truncate_dim
        if any(number is not None and number < 1 for number in (self.max_length, self.size)):
            raise StartupError(f"In {folder}, max_seq_length and truncate_dim must be positive.")

    def has(self, kind: str) -> bool:
        return bool(self._of_kind(kind))

    @property
    def activation(self) -> Activation | None:
        """That of a cross-encoder's scores, if it names one."""
        name = self._model.activation_fn
        return activation_named(name, self._folder / _MODEL_FILE) if name else None

    def modes(self) -> tuple[PoolingMode, ...]:
        """There are none if it has no Pooling module."""
        for module in self._of_kind("Pooling"):
            named = self._config_of(module, _PoolingConfig).pooling_mode
            switches = self._config_of(module, dict[str, Any])
            switched_on = tuple(mode for name, mode in _MODE_SWITCHES.items() if switches.get(name))
            return (named,) if isinstance(named, str) else named or switched_on or ("mean",)
        return ()

    def dense_layers(self, width: int) -> list[Dense]:
        """`width` is that of what the first one is given."""
        layers = []
        for module in self._of_kind("Dense"):
            config = self._config_of(module, _DenseConfig)
            place = self._folder / module.path
            if config.use_residual or config.module_input_name != "sentence_embedding":
                raise StartupError(f"{place} has a residual, or works on each token. Neither is supported.")
            if config.in_features != width:
                raise StartupError(f"{place} takes {config.in_features:,} values, but is given {width:,}.")
            activation = activation_named(config.activation_function, place)
            layers.append(Dense(f"{place.name}.linear", width, config.out_features, config.bias, activation))
            width = config.out_features
        return layers

    @property
    def gives_scores(self) -> bool:
        """A cross-encoder may have an embedder's modules, with a last Dense one that gives its scores."""
        outputs = [self._config_of(each, _DenseConfig).module_output_name for each in self._of_kind("Dense")]
        return outputs[-1:] == ["scores"]

    def score_tokens(self) -> tuple[int, ...]:
        """The token for yes, and any for no, of a reranker that is a language model. Others have none."""
        for module in self._of_kind("LogitScore"):
            config = self._config_of(module, _LogitScoreConfig)
            return tuple(id for id in (config.true_token_id, config.false_token_id) if id is not None)
        return ()

    def text_recipe(self) -> TextRecipe:
        prompts = {name: text or "" for name, text in (self._model.prompts or {}).items()}
        default = self._model.default_prompt_name
        if default is not None and default not in prompts:
            raise StartupError(f"{self._folder / _MODEL_FILE} has no prompt {default!r:.100}, its default.")
        poolings = [self._config_of(module, _PoolingConfig) for module in self._of_kind("Pooling")]
        return TextRecipe(
            prompts=prompts,
            default_prompt="" if default is None else prompts[default],
            pools_prompt=all(pooling.include_prompt for pooling in poolings),
            lower_case=self._transformer.do_lower_case,
            templating=self._templating(),
        )

    def _templating(self) -> Templating | None:
        processing = self._transformer.processing_kwargs or {}
        for name in ("text", "common"):
            if processing.get(name):
                raise StartupError(f"{self._transformer_path}: processing_kwargs.{name} is not supported.")
        message = self._transformer.modality_config.get("message")
        if message is None:
            return None
        return Templating(message.get("format") == "structured", processing.get("chat_template"))

    def _check_modules(self) -> None:
        path = self._folder / MODULES_FILE
        kinds = [module.kind for module in self._modules]
        for kind in kinds:
            if kind not in _ORDER:
                raise StartupError(f"{path} has the module {kind!r:.100}. ringmill runs {', '.join(_ORDER)}.")
        repeats = any(kinds.count(kind) > 1 for kind in _ORDER if kind != "Dense")
        if repeats or kinds != sorted(kinds, key=_ORDER.index):
            raise StartupError(f"{path} must have its modules in the order {', '.join(_ORDER)}.")

    def _of_kind(self, kind: str) -> list[Module]:
        return [module for module in self._modules if module.kind == kind]

    def _config_of(self, module: Module, kind: type[Config]) -> Config:
        path = self._folder / module.path / "config.json"
        if not path.exists():
            raise StartupError(f"{MODULES_FILE} lists a {module.kind} module, but {path} is missing.")
        return _read(path, kind)


def _read(path: Path, kind: type[Config]) -> Config:
    try:
        return msgspec.convert(read_json(path), kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a setting that makes no sense: {error}.") from None
