"""The model families, each as its differences from Llama."""

from ringmill.loading.families import bert, gemma, gpt, lfm2, llama, olmo, qwen
from ringmill.loading.families.family import Family, Settings

__all__ = ["FAMILIES", "MULTIMODAL", "TOWERS", "Family", "Settings"]

# By config.json's model_type.
FAMILIES = llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES | lfm2.FAMILIES | olmo.FAMILIES | gpt.FAMILIES
FAMILIES |= bert.FAMILIES

# Models that also see or hear, with the model_type of their `text_config` where that does not name its own.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# What transformers calls the parts of those models that see and hear.
TOWERS = ("audio_tower", "embed_audio", "embed_vision", "multi_modal_projector", "vision_tower", "visual")


def is_in_a_tower(name: str) -> bool:
    """Whether a tensor with this canonical name belongs to one of those."""
    return name.removeprefix("model.").partition(".")[0] in TOWERS
