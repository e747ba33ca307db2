"""What a request should give, worked out plainly and with none of the engine's sampling code.

Each token takes a forward pass over the whole sequence, so no scheduler or cache is involved either.
"""

import itertools
import re
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tokenizers import Tokenizer

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.reference.backend import TorchBackend
from ringmill.actors.executor.batch import Batch
from ringmill.actors.executor.host_runner import HostBackend
from ringmill.actors.executor.parallel.team import Team
from ringmill.actors.model.checkpoint import Checkpoint
from ringmill.loading.config import read_model_config
from ringmill.outputs import Logprobs, Output, Result
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Array
from ringmill.shm.table import Table

_LONGEST_SEQUENCE = 64


class Reference:
    """The `torch` backend in float32, under a sampler in numpy and float64.

    It knows only what the check's requests need. A beam search has no penalties and runs to `max_tokens`,
    a regex is one class of characters repeated, and the model has no sampling defaults of its own.
    """

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        config = replace(
            config,
            model=read_model_config(folder),
            backend="torch",
            device="cpu",
            dtype="float32",
            kv_cache_dtype="float32",
            quantization=None,
            max_model_len=_LONGEST_SEQUENCE,
            max_num_batched_tokens=_LONGEST_SEQUENCE,
            block_size=_LONGEST_SEQUENCE,
            blocks=1,
            window_blocks=0,
            states=1,
        )
        self._eos_ids = config.eos_ids
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        # A new table is all zeros, so every entry is in slot 0 and block 0, and has state 0.
        self._batch = Batch.create(config, Table.private(1, _LONGEST_SEQUENCE, _LONGEST_SEQUENCE))
        self._batch.chunks["state_from"] = self._batch.chunks["snapshot_entry"] = -1
        self._logits = np.zeros((_LONGEST_SEQUENCE, config.model.vocab_size), np.float32)
        self._team = Team(1, np.zeros(64, np.int64))
        self._backend: HostBackend = TorchBackend(config, self._batch, self._logits, self._team)
        self._backend.load(Checkpoint.open(folder), lambda _: None)

    def close(self) -> None:
        self._team.close()

    def generate(self, prompt: list[int], params: SamplingParams) -> Result:
        """The result's outputs have ids, logprobs and scores, but no text and no finish reason."""
        if params.use_beam_search:
            outputs = self._search(prompt, params)
        else:
            outputs = [self._sample(prompt, params, index) for index in range(params.n)]
        prompt_logprobs = None
        if params.prompt_logprobs is not None:
            # Nothing predicts the first token.
            unknown = np.full((1, self._logits.shape[1]), np.nan)
            rows = np.vstack([unknown, self.logprobs(prompt[:1], prompt[1:])])
            prompt_logprobs = _summarise(rows, prompt, params.prompt_logprobs)
            prompt_logprobs.ranks[0] = 0
        return Result(np.array(prompt, np.int32), outputs, prompt_logprobs, 0)

    def logprobs(self, prompt: list[int], generated: list[int]) -> Array:
        """[generated, vocabulary]: the model's own distribution for each generated token."""
        return _log_softmax(self._forward(prompt + generated)[len(prompt) - 1 : -1])

    def _forward(self, ids: list[int]) -> Array:
        """[ids, vocabulary]: row i has the logits of the token after ids[i]."""
        entries = np.arange(len(ids), dtype=np.int32)
        self._batch.size[0] = len(ids)
        self._batch.chunk_count[0] = 1
        self._batch.chunks["end"][0] = len(ids)
        self._batch.token_ids[entries] = ids
        self._batch.positions[entries] = entries
        self._backend.forward(entries, entries)
        self._backend.logits(entries)
        return self._logits[: len(ids)].astype(np.float64)

    def _sample(self, prompt: list[int], params: SamplingParams, index: int) -> Output:
        assert params.seed is not None
        assert params.max_tokens is not None
        temperature = 1.0 if params.temperature is None else params.temperature
        generated: list[int] = []
        rows = []
        while len(generated) < params.max_tokens:
            raw = self._forward(prompt + generated)[-1]
            processed = _penalise(raw, prompt, generated, params)
            processed[~self._allowed(generated, params)] = -np.inf
            if temperature:
                processed = _filter(processed / temperature, params)
                fraction = _uniform(params.seed, index, len(prompt) + len(generated))
                token = np.searchsorted(np.exp(_log_softmax(processed)).cumsum(), fraction, side="right")
            else:
                token = processed.argmax()
            by_mode = {
                "raw_logprobs": raw,
                "temperature_logprobs": raw / (temperature or 1),
                "processed_logprobs": processed,
            }
            rows.append(_log_softmax(by_mode[params.logprobs_mode]))
            generated.append(int(token))
            if token in self._stop_ids(params):
                break
        return _output(index, generated, np.array(rows), params, None)

    def _search(self, prompt: list[int], params: SamplingParams) -> list[Output]:
        assert params.max_tokens is not None
        beams: list[tuple[float, list[int]]] = [(0.0, [])]
        for _ in range(params.max_tokens):
            candidates = [
                (score + logprob, [*generated, token])
                for score, generated in beams
                for token, logprob in enumerate(_log_softmax(self._forward(prompt + generated)[-1]))
            ]
            beams = sorted(candidates, reverse=True)[: params.n]
        length = params.max_tokens**params.length_penalty
        return [
            _output(index, generated, self.logprobs(prompt, generated), params, score / length)
            for index, (score, generated) in enumerate(beams)
        ]

    def _stop_ids(self, params: SamplingParams) -> list[int]:
        if params.ignore_eos and not params.structured_outputs:
            return list(params.stop_token_ids)
        return [*params.stop_token_ids, *self._eos_ids]

    def _allowed(self, generated: list[int], params: SamplingParams) -> Array:
        """For each token, whether it may come next."""
        tokens = range(self._logits.shape[1])
        structure = params.structured_outputs or {}
        allowed = set(params.allowed_token_ids or tokens)
        if "choice" in structure:
            choices = [[*self._encode(choice), self._eos_ids[0]] for choice in structure["choice"]]
            allowed &= {ids[len(generated)] for ids in choices if ids[: len(generated)] == generated}
        if "regex" in structure:
            characters = structure["regex"].partition("{")[0] + "+"
            allowed &= {each for each in tokens if re.fullmatch(characters, self._tokenizer.decode([each]))}
        if len(generated) < params.min_tokens:
            allowed -= set(self._stop_ids(params))
        for space, word in itertools.product(("", " "), params.bad_words):
            *before, last = self._encode(space + word)
            if not before or generated[-len(before) :] == before:
                allowed.discard(last)
        return np.isin(tokens, list(allowed))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def _penalise(raw: Array, prompt: list[int], generated: list[int], params: SamplingParams) -> Array:
    """A copy of the logits with the biases added, and then the penalties."""
    logits = raw.copy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    repetition = params.repetition_penalty or 1
    for token in {*prompt, *generated}:
        logits[token] = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
    for token in set(generated):
        logits[token] -= params.frequency_penalty * generated.count(token) + params.presence_penalty
    return logits


def _filter(logits: Array, params: SamplingParams) -> Array:
    """The logits with -inf for the tokens that min-p, top-k and top-p rule out, in that order."""
    kept = np.argsort(-logits)
    weights = np.exp(logits - logits.max())
    if params.min_p:
        kept = kept[weights[kept] >= params.min_p]
    if params.top_k:
        kept = kept[: params.top_k]
    if params.top_p:
        mass_before = weights[kept].cumsum() - weights[kept]
        kept = kept[mass_before < params.top_p * weights[kept].sum()]
    filtered = np.full_like(logits, -np.inf)
    filtered[kept] = logits[kept]
    return filtered


def _uniform(seed: int, sample_index: int, position: int) -> float:
    """The random number of one token: each of the three is added in turn, and hashed by SplitMix64."""
    bits = 0
    for number in (seed, sample_index, position):
        bits = (bits + number + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB % 2**64
        bits ^= bits >> 31
    return (bits >> 11) / 2**53


def _log_softmax(logits: Array) -> Array:
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def _summarise(rows: Array, ids: list[int], k: int) -> Logprobs:
    """Each token's logprob and rank in its row of [ids, vocabulary] logprobs, and the row's top k."""
    own = rows[np.arange(len(ids)), ids]
    ranks = 1 + np.count_nonzero(rows > own[:, None], axis=1)
    top_ids = np.argsort(-rows, kind="stable")[:, :k]
    top_values = np.take_along_axis(rows, top_ids, 1)
    return Logprobs(np.column_stack([ranks, top_ids]), np.column_stack([own, top_values]))


def _output(index: int, ids: list[int], rows: Array, params: SamplingParams, score: float | None) -> Output:
    logprobs = None if params.logprobs is None else _summarise(rows, ids, params.logprobs)
    return Output(index, "", np.array(ids, np.int32), logprobs, None, None, score)
