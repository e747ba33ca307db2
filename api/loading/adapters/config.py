"""What adapter_config.json says."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import msgspec

Value = TypeVar("Value")
Rank = Annotated[int, msgspec.Meta(gt=0)]

# Settings that turn on something other than plain LoRA, with the name that users know it by.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained embeddings",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
    "lora_bias": "biases",
}
# PEFT turns on each variant with a `use_` or a `_config` setting. These few leave the arithmetic plain.
_PLAIN_SETTINGS = ("use_rslora", "megatron_config", "runtime_config")
_INITIALISATION_SETTINGS = ("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config")
# These take a part out of the base's weights as training begins, so the adapter suits only what is left.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class LoraConfig(msgspec.Struct):
    """The settings that matter to serving, with PEFT's defaults."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | set[str] = ""
    target_parameters: set[str] = set()
    exclude_modules: str | set[str] = ""
    layers_to_transform: int | list[int] | None = None
    base_model_name_or_path: str = ""

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Self:
        """A ValueError says what cannot be served."""
        _refuse_variants(settings)
        try:
            given = {name: value for name, value in settings.items() if value is not None}
            config = msgspec.convert(given, cls, strict=False)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                _compiled(pattern)
        except (msgspec.ValidationError, re.error) as error:
            raise ValueError(f"Its config has a setting that makes no sense: {error}.") from None
        return config

    def covers(self, module: str) -> bool:
        """Whether it surely adapts this module. Of a regex, or of a choice of layers, nothing is sure."""
        if (
            isinstance(self.target_modules, str)
            or self.exclude_modules
            or self.layers_to_transform is not None
        ):
            return False
        return _is_named(module, self.target_modules)

    def name_in_patterns(self, module: str) -> str:
        """Where PEFT adapts a parameter, as it does a router's, patterns are for the parameter's name."""
        return f"{module}.weight" if _is_named(f"{module}.weight", self.target_parameters) else module

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _is_named(name: str, endings: set[str]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[first:]) in endings for first in range(len(parts)))


@functools.lru_cache(1 << 14)  # An adapter may have one for each module, which is more than `re` keeps.
def _compiled(pattern: str) -> re.Pattern[str]:
    """A pattern is a regex for a module's whole name, or for what follows any dot in it."""
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def _by_pattern(values: dict[str, Value], module: str, default: Value) -> Value:
    return next((value for pattern, value in values.items() if _compiled(pattern).fullmatch(module)), default)


def _refuse_variants(settings: Mapping[str, Any]) -> None:
    merge = "Merge it into its base with PEFT's merge_and_unload, and serve that."
    if (kind := settings.get("peft_type") or "LORA") != "LORA":
        raise ValueError(f"Its peft_type is {kind!r:.60}, and only LORA is supported. {merge}")
    for name, value in settings.items():
        is_variant = name.startswith("use_") or name.endswith("_config")
        if value and (
            name in _UNSUPPORTED or (is_variant and name not in _PLAIN_SETTINGS + _INITIALISATION_SETTINGS)
        ):
            feature = _UNSUPPORTED.get(name, "a variant of LoRA")
            raise ValueError(f"It has {name:.60} ({feature}), which is not supported. {merge}")
    if (bias := settings.get("bias") or "none") != "none":
        raise ValueError(f"Its bias is {bias!r:.60}, and trained biases are not supported. {merge}")
    if str(method := settings.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise ValueError(
            f"Its init_lora_weights is {method!r:.60}, so it was trained on a changed base. Save it with "
            "path_initial_model_for_weight_conversion. If that base is the served one, set this to true."
        )
