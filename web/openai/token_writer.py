"""Ids and logprobs as JSON, with every token's spellings prepared once."""

import itertools
from base64 import b64encode
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from ringmill.loading.tokenizer import Tokenizer
from ringmill.outputs import Logprobs
from ringmill.shm.arrays import Bytes, Ints
from ringmill.web.openai import json_kernels
from ringmill.web.openai.json_kernels import ENTRY_OVERHEAD, FLOOR, Scores, Spellings

_SCRATCH_BYTES = 8 << 20


def scores_of(tokens: Ints, logprobs: Logprobs, top: int = -1) -> Scores:
    """With only the first `top` of the top tokens, unless that is -1."""
    columns = slice(None if top < 0 else 1 + top)
    ids, values = logprobs.column_ids[:, columns], logprobs.column_values[:, columns]
    return Scores(tokens, np.ascontiguousarray(ids), np.ascontiguousarray(values))


class TokenWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings, special = tokenizer.spellings, tokenizer.vocabulary.special
        last_with = {spelling: token for token, spelling in enumerate(spellings)}
        names = (
            _name(token, spelling, last_with[spelling] == token) for token, spelling in enumerate(spellings)
        )
        self._names = {
            False: _table(map(msgspec.json.encode, names)),
            True: _table(b'"token_id:%d"' % token for token in range(len(spellings))),
        }
        self._byte_lists = _table(msgspec.json.encode(list(spelling)) for spelling in spellings)
        self._hidden = {True: special, False: np.zeros_like(special)}
        begun = np.concatenate([[0], np.cumsum(tokenizer.vocabulary.text & 0xC0 != 0x80)])
        characters = np.diff(begun[tokenizer.vocabulary.offsets]).astype(np.int32)
        self.characters = {
            True: characters * ~special,
            False: characters,
        }  # by whether special ones are skipped
        longest = (int(np.diff(table.offsets).max()) for table in (self._names[False], self._byte_lists))
        self._entry_bytes = 2 * sum(longest) + ENTRY_OVERHEAD
        self._scratch = np.empty(_SCRATCH_BYTES, np.uint8)

        nothing = Scores(np.zeros(0, np.int32), np.zeros((0, 1), np.int32), np.zeros((0, 1), np.float32))
        self.integers(nothing.tokens)
        self.completion(nothing, nothing.tokens, as_ids=False, unscored=0)
        self.chat(nothing, as_ids=False, skip_special=False)
        self.prompt(nothing, as_ids=False)

    def integers(self, values: Ints) -> Raw:
        out = self._room(12 * len(values))
        return _raw(out, json_kernels.write_integers(out, values))

    def completion(self, scores: Scores, offsets: Ints, *, as_ids: bool, unscored: int) -> Raw:
        out = self._room(scores.ids.size * self._entry_bytes)
        return _raw(out, json_kernels.write_completion(out, scores, self._names[as_ids], offsets, unscored))

    def chat(self, scores: Scores, *, as_ids: bool, skip_special: bool) -> Raw:
        out = self._room(scores.ids.size * self._entry_bytes)
        hidden = self._hidden[skip_special]
        return _raw(out, json_kernels.write_chat(out, scores, self._names[as_ids], self._byte_lists, hidden))

    def prompt(self, scores: Scores, *, as_ids: bool) -> Raw:
        out = self._room(scores.ids.size * self._entry_bytes)
        return _raw(out, json_kernels.write_prompt(out, scores, self._names[as_ids]))

    def _room(self, size: int) -> Bytes:
        size += ENTRY_OVERHEAD
        return self._scratch if size <= len(self._scratch) else np.empty(size, np.uint8)


def as_base64(scores: Scores) -> dict[str, Any]:
    values = np.maximum(scores.values, np.float32(FLOOR))
    arrays = {
        "token_ids": scores.tokens,
        "sampled": values[:, 0],
        "ranks": scores.ids[:, 0],
        "top_ids": scores.ids[:, 1:],
        "top_logprobs": values[:, 1:],
    }
    encoded = {
        name: b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()
        for name, array in arrays.items()
    }
    return {"format": "base64", "shape": arrays["top_ids"].shape, **encoded}


def _raw(out: Bytes, size: int) -> Raw:
    return Raw(out[:size].tobytes())


def _table(entries: Iterable[bytes]) -> Spellings:
    listed = list(entries)
    offsets = np.fromiter(itertools.accumulate(map(len, listed), initial=0), np.int64)
    return Spellings(offsets, np.frombuffer(b"".join(listed), np.uint8))


def _name(token: int, spelling: bytes, is_the_usual_one: bool) -> str:
    """Names are the keys of a map, so tokens that would read alike are told apart."""
    if not spelling:
        return f"token_id:{token}"
    if is_the_usual_one and spelling.decode(errors="replace").encode() == spelling:
        return spelling.decode()
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
