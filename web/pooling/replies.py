"""The bodies of the replies. An embedding goes from its array to JSON bytes with no object for a value."""

import time
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Iterator, Sequence
from typing import ClassVar

import msgspec
import numpy as np

from ringmill.chat.parts import new_id
from ringmill.engine import PoolingRequest
from ringmill.shm.arrays import Floats
from ringmill.web.openai.json_kernels import BYTES_PER_FLOAT, write_floats
from ringmill.web.replies import PIECE_BYTES, Json, WholeReply


def floats_as_json(vector: Floats) -> bytes:
    """Each reads back as the same float32."""
    out = np.empty(BYTES_PER_FLOAT * (len(vector) + 1), np.uint8)
    return out[: write_floats(out, vector)].tobytes()


class PoolingReply(WholeReply):
    """An object with the usage, and a list that has an item for each text."""

    ID_PREFIX: ClassVar[str]
    LIST: ClassVar[bytes] = b"data"

    def __init__(self, request: PoolingRequest, model_name: str, request_id: str | None) -> None:
        reply_id = f"{self.ID_PREFIX}-{request_id}" if request_id else new_id(self.ID_PREFIX)
        super().__init__(request, reply_id, request_id)
        self._vectors = request.vectors
        self._model_name = model_name

    @abstractmethod
    def _items(self, vectors: Floats) -> Iterator[bytes]: ...

    def whole_body(self) -> Iterator[bytes]:
        tokens = self.prompt_tokens
        head = {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self._model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        piece = bytearray(msgspec.json.encode(head).removesuffix(b"}") + b',"%b":[' % self.LIST)
        for number, item in enumerate(self._items(self._vectors())):
            if len(piece) > PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
            piece += b"," + item if number else item
        yield bytes(piece + b"]}")


class EmbeddingsReply(PoolingReply):
    """OpenAI's."""

    ID_PREFIX = "embd"

    def __init__(
        self, request: PoolingRequest, model_name: str, request_id: str | None, as_base64: bool
    ) -> None:
        super().__init__(request, model_name, request_id)
        self._as_base64 = as_base64

    def _items(self, vectors: Floats) -> Iterator[bytes]:
        for index, vector in enumerate(vectors):
            values = b'"%b"' % b64encode(vector.data) if self._as_base64 else floats_as_json(vector)
            yield b'{"object":"embedding","index":%d,"embedding":%b}' % (index, values)


class ScoreReply(PoolingReply):
    """A score for each pair, in their own order."""

    ID_PREFIX = "score"

    def _items(self, vectors: Floats) -> Iterator[bytes]:
        for index, score in enumerate(vectors[:, 0].tolist()):
            yield msgspec.json.encode({"object": "score", "index": index, "score": score})


class RerankReply(PoolingReply):
    """The best documents first. Of equal ones, the earlier comes first."""

    ID_PREFIX = "rerank"
    LIST = b"results"

    def __init__(
        self,
        request: PoolingRequest,
        model_name: str,
        request_id: str | None,
        top_n: int | None,
        documents: Sequence[str] | None,
    ) -> None:
        """`documents` are given if the reply should repeat them."""
        super().__init__(request, model_name, request_id)
        self._top_n = top_n
        self._documents = documents

    def _items(self, vectors: Floats) -> Iterator[bytes]:
        scores = vectors[:, 0]
        for index in np.argsort(-scores, kind="stable").tolist()[: self._top_n]:
            item: Json = {"index": index, "relevance_score": float(scores[index])}
            if self._documents:
                item["document"] = {"text": self._documents[index]}
            yield msgspec.json.encode(item)


class ClassifyReply(PoolingReply):
    """Each text's likeliest label, and the scores of them all."""

    ID_PREFIX = "classify"

    def __init__(
        self, request: PoolingRequest, model_name: str, request_id: str | None, labels: Sequence[str]
    ) -> None:
        super().__init__(request, model_name, request_id)
        self._labels = labels

    def _items(self, vectors: Floats) -> Iterator[bytes]:
        for index, scores in enumerate(vectors):
            label = self._labels[scores.argmax()]
            probs = msgspec.Raw(floats_as_json(scores))
            yield msgspec.json.encode(
                {"index": index, "label": label, "probs": probs, "num_classes": len(scores)}
            )
