"""Decides whether a model generates or pools, and puts together the recipe of one that pools."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ringmill.actors.errors import StartupError
from ringmill.actors.model.pooler import Activation, Pooler, PoolingMode, read_modules
from ringmill.loading.config import text_settings
from ringmill.loading.families import Settings
from ringmill.loading.families.family import CLASSIFIER, head_of
from ringmill.loading.pooling.classifiers import classifier_head, read_labels, token_head, usual_activation
from ringmill.loading.pooling.recipe import PoolingRecipe
from ringmill.loading.pooling.saved import Saved
from ringmill.loading.source import Source
from ringmill.options import EngineOptions

logger = logging.getLogger("ringmill")

_MODES: dict[str, PoolingMode] = {"cls": "cls", "mean": "mean", "max": "max", "last": "lasttoken"}
_OPTIONS_FOR_GENERATING = ("draft_model", "lora_modules", "enable_lora", "logits_processors")


def pools(path: Path, source: Source, options: EngineOptions) -> bool:
    head = head_of(source.settings)
    cannot_generate = source.model.is_encoder or head == CLASSIFIER
    if options.runner == "generate":
        if cannot_generate or options.pooling:
            why = "--pooling is set" if options.pooling else "this model has no head that generates"
            raise StartupError(f"--runner generate cannot be honoured: {why}.")
        return False
    was_saved_to_pool = head == "Model" or bool(source.pooling or read_modules(path))
    return cannot_generate or was_saved_to_pool or options.runner != "auto" or bool(options.pooling)


def read_recipe(
    path: Path, source: Source, tokenizer_config: dict[str, Any], options: EngineOptions
) -> PoolingRecipe:
    for name in _OPTIONS_FOR_GENERATING:
        if getattr(options, name):
            raise StartupError(f"This model pools, and --{name.replace('_', '-')} is for one that generates.")
    saved = Saved(path)
    max_length = min(saved.max_length or _tokenizer_limit(tokenizer_config), source.model.max_positions)
    if saved.has("LogitScore") or (head_of(source.settings) == CLASSIFIER and not saved.has("Pooling")):
        if options.pooling:
            raise StartupError(
                "This model is a classifier, whose head sets its pooling. Leave out --pooling."
            )
        return _classifier(source, saved, max_length)
    if options.runner == "classify" and not saved.gives_scores:
        raise StartupError(
            "This model has no head that classifies or reranks. Use one whose architecture ends in "
            f"{CLASSIFIER}, or one that sentence-transformers has saved as a CrossEncoder."
        )
    return _embedder(source, saved, max_length, options.pooling or source.pooling)


def _embedder(source: Source, saved: Saved, max_length: int, chosen_mode: str | None) -> PoolingRecipe:
    # As in sentence-transformers, a language model pools its last position unless it is told otherwise.
    is_language_model = not source.model.is_encoder and head_of(source.settings) != "Model"
    modes = (_MODES[chosen_mode],) if chosen_mode else saved.modes()
    if not modes:
        modes = ("lasttoken" if is_language_model else "mean",)
        logger.warning(
            "%s has no modules.json to say how it pools. So it takes the %s, and is not normalised. "
            "If that is wrong, fetch the whole model or give --pooling.",
            source.checkpoint.place,
            "last position" if is_language_model else "mean",
        )
    layers = saved.dense_layers(len(modes) * source.model.hidden_size)
    width = layers[-1].columns if layers else len(modes) * source.model.hidden_size
    pooler = Pooler(modes, tuple(layers), max_length)
    if saved.gives_scores:
        labels = read_labels({"num_labels": width})
        return PoolingRecipe(
            saved.text_recipe(), pooler, width, width, _activation(source, saved, width), labels
        )
    # A GGUF file cannot say whether it is normalised, and llama.cpp's server normalises them all.
    activation = Activation.UNIT_LENGTH if saved.has("Normalize") or source.pooling else Activation.NONE
    return PoolingRecipe(saved.text_recipe(), pooler, width, min(saved.size or width, width), activation)


def _classifier(source: Source, saved: Saved, max_length: int) -> PoolingRecipe:
    model = source.model
    text = saved.text_recipe()
    if token_ids := saved.score_tokens():
        labels = read_labels({"num_labels": 1})
        layers = [token_head(model, token_ids)]
    else:
        labels = read_labels(source.settings)
        layers = classifier_head(source.settings, model, len(labels))
        text = replace(text, padding_id=None if model.is_encoder else _padding_id(source.settings))
    pooler = Pooler(("cls" if model.is_encoder else "lasttoken",), tuple(layers), max_length)
    return PoolingRecipe(
        text, pooler, len(labels), len(labels), _activation(source, saved, len(labels)), labels
    )


def _activation(source: Source, saved: Saved, labels: int) -> Activation:
    named = saved.activation
    return usual_activation(source.settings, labels) if named is None else named


def _padding_id(settings: Settings) -> int | None:
    id = text_settings(settings).get("pad_token_id")
    return id if isinstance(id, int) else None


def _tokenizer_limit(config: dict[str, Any]) -> int:
    """transformers writes a huge number where there is no limit."""
    limit = config.get("model_max_length")
    return int(limit) if isinstance(limit, int | float) and 1 <= limit < 2**31 else 2**31
