"""vLLM's parameters and results for `embed`, `classify` and `score`."""

from dataclasses import dataclass
from typing import Any

from ringmill.shm.arrays import Floats


@dataclass
class PoolingParams:
    """To vLLM, an embedding's activation is its normalising."""

    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None

    def to_native(self, task: str) -> dict[str, Any]:
        """As fields of PoolingOptions."""
        options = {name: value for name, value in vars(self).items() if value is not None}
        if task == "embed" and "use_activation" in options:
            options.setdefault("normalize", options.pop("use_activation"))
        return options


@dataclass
class EmbeddingOutput:
    """What `embed` gives for one prompt."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    """What `classify` gives for one prompt."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    """What `score` gives for one pair."""

    score: float


@dataclass
class PoolingRequestOutput:
    """All that came of one prompt or pair."""

    request_id: str
    outputs: EmbeddingOutput | ClassificationOutput | ScoringOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


def pooling_output(task: str, vector: Floats) -> EmbeddingOutput | ClassificationOutput | ScoringOutput:
    if task == "rerank":
        return ScoringOutput(float(vector[0]))
    return EmbeddingOutput(vector.tolist()) if task == "embed" else ClassificationOutput(vector.tolist())
