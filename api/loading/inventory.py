"""What a model's weights will be in memory, found without reading them."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from ringmill.actors.config import EngineConfig
from ringmill.actors.model.adapters import aligned_size
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.actors.model.config import ModelConfig
from ringmill.actors.model.dense_weights import find_dense_layers
from ringmill.actors.model.int4_plan import int4_layouts
from ringmill.actors.model.operations import Weights
from ringmill.actors.model.parameters import Parameters
from ringmill.actors.model.quantized import INT8, Layout, QuantizedTensor
from ringmill.options import format_size
from ringmill.shm.arrays import Floats

logger = logging.getLogger("ringmill")

# A matrix counts as widened if it grows by more than this. Wider scales alone add less.
_WIDENED_RATIO = 1.07


class Inventory:
    """A storage that only lists a model's matrices. Making one checks every tensor's name and shape."""

    def __init__(self, model: ModelConfig, checkpoint: Checkpoint) -> None:
        self._matrices: list[Weights] = []
        self._shares_read: list[float] = []  # of each of them, by a step of one position
        self._experts = model.experts
        self._dequantized = Parameters(model, checkpoint, self).dequantized
        find_dense_layers(model, checkpoint)
        self.tensors = checkpoint.used
        self._quantized = [tensor for tensor in self.tensors.values() if isinstance(tensor, QuantizedTensor)]

    def vector(self, values: Floats) -> None:
        return None

    def matrix(self, experts: Sequence[Weights], *, gated: bool = False) -> None:
        self._matrices += experts
        share = self._experts.chosen / len(experts) if len(experts) > 1 else 1.0
        is_looked_up = experts[0].role in ("embeddings", "positions")
        self._shares_read += [0.0 if is_looked_up else share] * len(experts)

    @property
    def is_quantized(self) -> bool:
        return bool(self._quantized)

    def size(self, config: EngineConfig) -> int:
        """The bytes that the matrices will take."""
        return sum(_size(weights, config) for weights in self._matrices)

    def step_size(self, config: EngineConfig) -> int:
        """The bytes of them that a step of one position reads."""
        shares = zip(self._matrices, self._shares_read, strict=True)
        return int(sum(_size(weights, config) * share for weights, share in shares))

    def adapter_values(self, rank: int) -> int:
        """What an adapter of this rank takes on a GPU, if it adapts every matrix that one position reads."""
        total = 0.0
        for weights, share in zip(self._matrices, self._shares_read, strict=True):
            for columns in weights.part_columns:
                total += share * (aligned_size(rank * weights.depth) + aligned_size(rank * columns))
        return aligned_size(math.ceil(total))

    def log(self, config: EngineConfig) -> None:
        """Say what a quantized checkpoint holds, and what of that is not kept as it is."""
        if not self._quantized:
            return
        logger.info("The weights take %s: %s.", format_size(self.size(config)), _counted(self._quantized))
        if config.backend == "torch":
            logger.warning("The torch backend widens every quantized matrix to %s.", config.dtype)
            return
        if self._dequantized:
            logger.warning(
                "Widened to floats, as a router or to agree with the matrices beside them: %s.",
                _counted(self._dequantized),
            )
        kept = [tensor for weights in self._matrices for tensor in weights.quantized]
        if rounded := [tensor for tensor in kept if tensor.dtype == "FP8"]:
            logger.warning("Rounded to 8-bit integers, with a scale for every 32: %s.", _counted(rounded))
        if wider := [tensor for tensor in kept if _has_grown(tensor)]:
            most = max(tensor.layout.bits_per_weight for tensor in wider)
            logger.warning("Widened without loss, to %.1f bits a weight or less: %s.", most, _counted(wider))


def _size(weights: Weights, config: EngineConfig) -> int:
    """As the backend will keep it."""
    bits: float = 32 if weights.dtype == "float32" or config.backend != "cpu" else 16
    if config.dtype in ("bfloat16", "float16"):
        bits = 16
    parts = [(weights.columns, bits)]
    if weights.quantized and config.backend != "torch":
        parts = [(tensor.shape[0], _bits(tensor.layout, config)) for tensor in weights.quantized]
    elif weights.quantizable and config.quantization == "int8":
        parts = [(weights.columns, INT8.bits_per_weight)]
    elif weights.quantizable and config.quantization == "int4":
        parts = [(columns, _bits(layout, config)) for columns, layout in int4_layouts(weights)]
    return math.ceil(sum(columns * bits for columns, bits in parts) * weights.depth / 8)


def _bits(layout: Layout, config: EngineConfig) -> float:
    """For each weight. A GPU gives a group's multipliers whole bytes."""
    spare = 8 * layout.multiplier_bytes - layout.multiplier_bits if config.backend == "triton" else 0
    return layout.bits_per_weight + spare / layout.group


def _has_grown(tensor: QuantizedTensor) -> bool:
    return math.prod(tensor.shape) * tensor.layout.bits_per_weight > _WIDENED_RATIO * 8 * tensor.size


def _counted(tensors: Iterable[QuantizedTensor]) -> str:
    counts = Counter(tensor.dtype for tensor in tensors).most_common()
    return ", ".join(
        f"{count:,} {'matrix' if count == 1 else 'matrices'} in {name}" for name, count in counts
    )
