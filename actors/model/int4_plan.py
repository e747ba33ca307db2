"""How many bits `--quantization int4` gives each matrix: four, and more where an error costs the most.

The layouts are those of llama.cpp's Q4_K with other widths, and the whole is about the size of its Q4_K_M.
"""

from ringmill.actors.model.gguf.blocks import Q4_K
from ringmill.actors.model.operations import MatrixRole, Weights
from ringmill.actors.model.quantized import WIDEST_PANEL, Layout

# For each of the matrices that a role stacks. An error in the head, or in what adds to the residual, is not
# averaged away by a later matrix.
_BITS: dict[MatrixRole, tuple[int, ...]] = {
    "embeddings": (4,),
    "positions": (8,),
    "mixer_in": (4, 5, 6),
    "mixer_out": (5,),
    "up": (4,),
    "down": (5,),
    "layer_input": (6,),
    "head": (6,),
}
# Rows that are not whole spans belong to small models, which lose the most by rounding.
# Q4_K_M widens them too.
_WIDER_BITS = {4: 5, 5: 6, 6: 8, 8: 8}


def int4_layouts(weights: Weights) -> list[tuple[int, Layout]]:
    """The matrix's runs of columns, each as its length and its layout."""
    widths = _BITS[weights.role][: len(weights.part_columns)]
    if weights.depth % Q4_K.span:
        widths = tuple(_WIDER_BITS[bits] for bits in widths)
    if len(widths) == 1 or any(columns % WIDEST_PANEL for columns in weights.part_columns):
        return [(weights.columns, Q4_K._replace(bits=round(sum(widths) / len(widths))))]
    pairs = zip(weights.part_columns, widths, strict=True)
    return [(columns, Q4_K._replace(bits=bits)) for columns, bits in pairs]
