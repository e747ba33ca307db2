"""One attention layer's heads, as its kernels are compiled for them."""

from dataclasses import dataclass
from typing import Self

from triton import next_power_of_2

from ringmill.actors.model.config import LayerConfig, ModelConfig
from ringmill.actors.model.rotary import pair_distance

SMALLEST_TILE_SIDE = 16  # that a tensor core takes


@dataclass(frozen=True)
class HeadShape:
    """The fields that have no comment are as in ModelConfig and LayerConfig."""

    heads: int
    kv_heads: int
    head_dim: int
    padded_heads: int
    padded_kv_heads: int
    padded_head: int
    width: int  # of the projection that gives the queries, and any keys and values
    query_stride: int  # from one query to the next there, which passes over any gate
    pairs: int  # how many pairs of a head's values are rotated
    pair_distance: int
    norm_across_heads: bool
    normed_values: bool
    query_growth: float
    query_growth_period: int

    @classmethod
    def of(cls, model: ModelConfig, layer: LayerConfig) -> Self:
        columns = model.mixer_columns(layer)
        return cls(
            heads=model.heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            padded_heads=next_power_of_2(model.heads),
            padded_kv_heads=next_power_of_2(layer.kv_heads),
            padded_head=max(SMALLEST_TILE_SIDE, next_power_of_2(layer.head_dim)),
            width=sum(columns),
            query_stride=columns[0] // model.heads,
            pairs=layer.rotary_dim // 2,
            pair_distance=pair_distance(layer),
            norm_across_heads=model.norm_across_heads,
            normed_values=model.normed_values,
            query_growth=model.query_growth,
            query_growth_period=model.query_growth_period,
        )

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.heads // self.kv_heads
