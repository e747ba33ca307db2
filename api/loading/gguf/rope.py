"""Turns what a GGUF file says of its rotary embeddings into config.json's settings."""

from collections.abc import Mapping

import numpy as np

from ringmill.actors.model.quantized import AnyTensor
from ringmill.actors.model.rotary import ORIGINAL
from ringmill.actors.model.stored import STORAGE, widened
from ringmill.loading.families import Settings
from ringmill.loading.gguf.metadata import Metadata

# These hold settings, which no layer takes.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_ATTENTION_FACTOR = "rope.scaling.attn_factor"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_YARN_NUMBERS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}


def rope_settings(
    metadata: Metadata, architecture: str, tensors: Mapping[str, AnyTensor], head_dim: int
) -> Settings:
    """Those of the layers without a window. `metadata` is the architecture's."""
    kind = metadata.get("rope.scaling.type", str) or "linear"
    factor = metadata.number("rope.scaling.factor") or metadata.number("rope.scale_linear")
    rotated = metadata.get("rope.dimension_count", int) or head_dim

    def factors(name: str) -> list[float]:
        tensor = tensors.get(name)
        if tensor is None or tensor.dtype not in STORAGE or tensor.shape != (rotated // 2,):
            raise metadata.fault(f"{name} is not {rotated // 2:,} floats")
        values = widened(tensor.read())
        if not (np.isfinite(values) & (values > 0)).all():
            raise metadata.fault(f"{name} has a factor that is not a positive number")
        return list(values.tolist())

    always, short, long = ROPE_TENSORS
    scaling: Settings = {}
    if always in tensors:
        # Llama 3's scaling is stored as a divisor for each frequency. That is longrope with one set of them.
        scaling = {"rope_type": "longrope", "short_factor": factors(always), "long_factor": factors(always)}
        scaling["attention_factor"] = 1.0
    elif short in tensors or long in tensors:
        scaling = {"rope_type": "longrope", "short_factor": factors(short), "long_factor": factors(long)}
        scaling["attention_factor"] = metadata.number(_ATTENTION_FACTOR)
    elif factor and kind != "none":
        scaling = {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            scaling |= _yarn_settings(metadata, architecture)
    original = metadata.get("rope.scaling.original_context_length", int) or None
    if scaling:
        scaling[ORIGINAL] = original
    _refuse_the_rest(metadata, scaling)
    return {
        "rope_scaling": scaling,
        "rope_parameters": {},  # Otherwise a family's usual scaling would stand in where the file has none.
        "partial_rotary_factor": share(rotated, head_dim),
        ORIGINAL: original,  # Phi-3 has it here.
    }


def share(rotated: int, head_dim: int) -> float:
    """It is multiplied by the head's size and rounded down, so half a value more makes that exact."""
    return 1.0 if rotated == head_dim else (rotated + 0.5) / head_dim


def _yarn_settings(metadata: Metadata, architecture: str) -> Settings:
    yarn: Settings = {name: metadata.number(key) for name, key in _YARN_NUMBERS.items()}
    yarn["truncate"] = metadata.get("rope.scaling.yarn_truncate", bool)
    if architecture == "gpt-oss" and yarn["truncate"] is None:
        yarn["truncate"] = False  # Its config.json says so, and earlier converters dropped that.
    if architecture == "olmo2" and yarn["attention_factor"] is None:
        yarn["attention_factor"] = metadata.number(_ATTENTION_FACTOR)  # where earlier converters put it
    if architecture == "mistral3" and (multiplier := metadata.number(_LOG_MULTIPLIER)):
        yarn |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return yarn


def _refuse_the_rest(metadata: Metadata, scaling: Settings) -> None:
    # The values at which each changes nothing, and the one that has been taken into the scaling.
    accepted = {
        _ATTENTION_FACTOR: (1, scaling.get("attention_factor")),
        _LOG_MULTIPLIER: (0, scaling.get("mscale_all_dim")),
        "rope.scaling.yarn_ext_factor": (1, -1),
    }
    for key, values in accepted.items():
        if (value := metadata.number(key)) not in (None, *values):
            raise metadata.bad_setting(key, f"is {value}, which is not supported")
