"""What a family is, and the differences that several have in common."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

FULL = "full_attention"
SLIDING = "sliding_attention"
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
CLASSIFIER = "ForSequenceClassification"
# An architecture's name is its family's, and then its head's. `Model` is no head.
_HEAD = re.compile(r"(?:Text)?(LMHeadModel|Model|For[A-Z]\w*)$")
POOLED_HEADS = ("Model", CLASSIFIER, "ForMaskedLM", "ForPreTraining")


@dataclass(frozen=True)
class Family:
    """How to read the config.json of one `model_type`."""

    architecture: str
    defaults: Settings  # what transformers takes for the settings that config.json leaves out
    # Gives fields of ModelConfig, and fields of LayerConfig as lists with a value for each layer.
    differences: Callable[[Settings], Settings]
    aliases: dict[str, str] = field(default_factory=dict)  # its own names for the usual settings
    implements: tuple[str, ...] = ()  # settings that other families refuse

    def runs(self, architecture: str) -> bool:
        """Whether it is the family's own, or the same with a head that pools or that pooling leaves out."""
        head = head_of({"architectures": [architecture]})
        is_ours = _HEAD.sub("", architecture) == _HEAD.sub("", self.architecture)
        return architecture == self.architecture or (is_ours and head in POOLED_HEADS)


def head_of(config: Settings) -> str:
    """How the name of its architecture ends, such as ForCausalLM. It is empty if it names none."""
    named = config.get("architectures")
    found = _HEAD.search(str(named[0])) if isinstance(named, list) and named else None
    return found[1] if found else ""


def layers_of(config: Settings) -> range:
    return range(config["num_hidden_layers"])


def attention_biases(config: Settings) -> Settings:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.get("attention_bias") or False)


def layers_of_type(config: Settings, kind: str, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of this kind. `by_default` says so where config.json has no `layer_types`."""
    kinds = config.get("layer_types")
    return [kinds[layer] == kind if kinds else by_default(layer) for layer in layers_of(config)]


def windows(config: Settings, slides: Callable[[int], bool] = lambda _: True) -> Settings:
    size = config.get("sliding_window") or 0
    return {"window": [size if has_window else 0 for has_window in layers_of_type(config, SLIDING, slides)]}


def experts_in_place_of_mlps(config: Settings, sparse: list[bool]) -> Settings:
    sizes = [0 if has_experts else config["intermediate_size"] for has_experts in sparse]
    return {"has_experts": sparse, "intermediate_size": sizes}
