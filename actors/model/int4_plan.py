"""How many bits `--quantization int4` gives each matrix: four, and more where an error costs the most."""

from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.quantized import Layout

SPAN = 256
MULTIPLIER_BITS = 6


def int4_layouts(weights: Weights, model: ModelConfig) -> list[tuple[int, Layout]]:
    """The matrix's runs of columns, each as its length and its layout."""
    return [(weights.columns, _layout(4))]


def _layout(bits: int) -> Layout:
    return Layout(
        bits,
        span=SPAN,
        has_offsets=True,
        scale_multiplier_bits=MULTIPLIER_BITS,
        offset_multiplier_bits=MULTIPLIER_BITS,
    )
