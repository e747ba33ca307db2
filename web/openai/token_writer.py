"""Writes token ids and logprobs as JSON, without making a Python object for each."""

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
from ringmill.web.openai.json_kernels import ENTRY_OVERHEAD, MIN_LOGPROB, JsonTable, TokenLogprobs

_SCRATCH_BYTES = 8 << 20
_BYTES_PER_INTEGER = 12  # This is enough for an int32 and a comma.


def token_logprobs(tokens: Ints, logprobs: Logprobs, top: int = -1) -> TokenLogprobs:
    """The arrays as the kernels take them, with only the first `top` of the top tokens unless that is -1."""
    columns = slice(None if top < 0 else 1 + top)
    ids = np.ascontiguousarray(logprobs.column_ids[:, columns])
    values = np.ascontiguousarray(logprobs.column_values[:, columns])
    return TokenLogprobs(tokens, ids, values)


class TokenWriter:
    """Holds the JSON for every token of a vocabulary, and has the kernels paste it into replies.

    Each method returns finished JSON, which msgspec copies into a reply as it is. With `as_ids`, a token
    is named like "token_id:5" and not by its text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings = tokenizer.spellings
        special = tokenizer.vocabulary.special
        self.is_special = special
        text_names = _table(map(msgspec.json.encode, _token_names(spellings)))
        id_names = _table(b'"token_id:%d"' % token for token in range(len(spellings)))
        self._names = {False: text_names, True: id_names}  # The key is `as_ids`.
        self._byte_lists = _table(msgspec.json.encode(list(spelling)) for spelling in spellings)

        # The key of these two is `skip_special_tokens`.
        self._hidden = {True: special, False: np.zeros_like(special)}
        lengths = _text_lengths(tokenizer)
        self.text_lengths = {True: np.where(special, np.int32(0), lengths), False: lengths}

        longest = _longest_entry(text_names) + _longest_entry(self._byte_lists)
        self._bytes_per_logprob = 2 * longest + ENTRY_OVERHEAD
        self._scratch = np.empty(_SCRATCH_BYTES, np.uint8)
        self._compile_kernels()

    def integers(self, values: Ints) -> Raw:
        out = self._buffer(_BYTES_PER_INTEGER * len(values))
        size = json_kernels.write_integers(out, values)
        return Raw(out[:size].tobytes())

    def completion_logprobs(
        self, logprobs: TokenLogprobs, offsets: Ints, *, as_ids: bool, null_rows: int
    ) -> Raw:
        out = self._buffer(logprobs.ids.size * self._bytes_per_logprob)
        size = json_kernels.write_completion(out, logprobs, self._names[as_ids], offsets, null_rows)
        return Raw(out[:size].tobytes())

    def chat_logprobs(self, logprobs: TokenLogprobs, *, as_ids: bool, skip_special: bool) -> Raw:
        out = self._buffer(logprobs.ids.size * self._bytes_per_logprob)
        hidden = self._hidden[skip_special]
        size = json_kernels.write_chat(out, logprobs, self._names[as_ids], self._byte_lists, hidden)
        return Raw(out[:size].tobytes())

    def prompt_logprobs(self, logprobs: TokenLogprobs, *, as_ids: bool) -> Raw:
        out = self._buffer(logprobs.ids.size * self._bytes_per_logprob)
        size = json_kernels.write_prompt(out, logprobs, self._names[as_ids])
        return Raw(out[:size].tobytes())

    def id_logprobs(self, logprobs: TokenLogprobs) -> Raw:
        # A token's own logprob is written twice.
        out = self._buffer((logprobs.ids.size + len(logprobs.ids)) * ENTRY_OVERHEAD)
        size = json_kernels.write_by_id(out, logprobs)
        return Raw(out[:size].tobytes())

    def _buffer(self, size: int) -> Bytes:
        size += ENTRY_OVERHEAD
        return self._scratch if size <= len(self._scratch) else np.empty(size, np.uint8)

    def _compile_kernels(self) -> None:
        """Call each kernel once, so that no request has to wait for the compiler."""
        empty = TokenLogprobs(np.zeros(0, np.int32), np.zeros((0, 1), np.int32), np.zeros((0, 1), np.float32))
        self.integers(empty.tokens)
        self.completion_logprobs(empty, empty.tokens, as_ids=False, null_rows=0)
        self.chat_logprobs(empty, as_ids=False, skip_special=False)
        self.prompt_logprobs(empty, as_ids=False)
        self.id_logprobs(empty)


def as_base64(logprobs: TokenLogprobs) -> dict[str, Any]:
    """For `"logprobs_format": "base64"`: each array's little-endian bytes."""
    values = np.maximum(logprobs.values, np.float32(MIN_LOGPROB))
    arrays = {
        "token_ids": logprobs.tokens,
        "sampled": values[:, 0],
        "ranks": logprobs.ids[:, 0],
        "top_ids": logprobs.ids[:, 1:],
        "top_logprobs": values[:, 1:],
    }
    encoded = {
        name: b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()
        for name, array in arrays.items()
    }
    return {"format": "base64", "shape": arrays["top_ids"].shape, **encoded}


def _table(entries: Iterable[bytes]) -> JsonTable:
    listed = list(entries)
    offsets = np.fromiter(itertools.accumulate(map(len, listed), initial=0), np.int64)
    return JsonTable(offsets, np.frombuffer(b"".join(listed), np.uint8))


def _longest_entry(table: JsonTable) -> int:
    return int(np.diff(table.offsets).max())


def _text_lengths(tokenizer: Tokenizer) -> Ints:
    """For each token, how many characters start in it."""
    vocabulary = tokenizer.vocabulary
    starts_a_character = vocabulary.text & 0xC0 != 0x80  # UTF-8's continuation bytes are 10xxxxxx.
    characters_before = np.concatenate([[0], np.cumsum(starts_a_character)])
    return np.diff(characters_before[vocabulary.offsets]).astype(np.int32)


def _token_names(spellings: list[bytes]) -> Iterable[str]:
    """Names are the keys of a JSON object, so tokens that would read alike are told apart."""
    last_token_with = {spelling: token for token, spelling in enumerate(spellings)}
    for token, spelling in enumerate(spellings):
        is_utf8 = spelling.decode(errors="replace").encode() == spelling
        if not spelling:
            yield f"token_id:{token}"
        elif is_utf8 and last_token_with[spelling] == token:
            yield spelling.decode()
        else:
            yield "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
