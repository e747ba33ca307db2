"""`ringmill bench accuracy`: what narrower numbers cost, against transformers in float32.

On a GGUF file, transformers runs the file's own weights, so what is measured is each engine's arithmetic.
"""

from typing import Any

import numpy as np

from ringmill.blocking import LLM
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Array, Floats
from ringmill.tools.bench.peers.contender import open_peer
from ringmill.tools.bench.peers.environment import python_with
from ringmill.tools.bench.race import path_of, precision_of, say

_PROMPTS = (
    "The",
    "In 1848,",
    "def parse(",
    "Dear Sir,",
    "Theorem 2.",
    "Once upon a time",
    "Q: Why",
    "Step 1:",
)
_LENGTH = 256
_SETTINGS: dict[str, dict[str, Any]] = {
    "ringmill": {},
    "ringmill --kv-cache-dtype float16": {"kv_cache_dtype": "float16"},
    "ringmill --quantization int8": {"quantization": "int8"},
    "ringmill --quantization int4": {"quantization": "int4"},
}
_LLAMA_CPP_PRECISIONS = {"llama.cpp Q8_0": "int8", "llama.cpp Q4_K_M": "int4"}


def measure_accuracy(model: str, options: dict[str, Any]) -> None:
    """The text is the model's own, sampled with a seed, so that no data set is needed."""
    path = path_of(model)
    options = options | {"max_logprobs": -1, "generation_config": "vllm", "max_reply_logprobs": 1 << 27}
    with LLM(path, **options) as llm:
        results = llm.generate(
            _PROMPTS, SamplingParams(max_tokens=_LENGTH, ignore_eos=True, seed=0), progress=False
        )
    texts = [
        np.concatenate([each.prompt_token_ids, each.outputs[0].token_ids])[:_LENGTH].tolist()
        for each in results
    ]

    def peer_logprobs(name: str, precision: str) -> Floats:
        with open_peer(name, path, precision) as peer:
            logits = peer.logits(texts)[:, :-1]
        return logits.reshape(-1, logits.shape[-1])

    say("Running transformers")
    exact = peer_logprobs("transformers", precision_of(path, {}))
    print(f"| Over {len(exact):,} positions | Mean KL divergence | Top-1 agreement |\n|---|--:|--:|")
    is_gguf = path.is_file()
    for name, settings in ({"ringmill": {}} if is_gguf else _SETTINGS).items():
        with LLM(path, **options | settings) as llm:
            _report(name, exact, np.concatenate([_full_logprobs(llm, ids) for ids in texts]))
    if python_with("llama.cpp"):
        for name, precision in ({"llama.cpp": "gguf"} if is_gguf else _LLAMA_CPP_PRECISIONS).items():
            _report(name, exact, peer_logprobs("llama.cpp", precision))


def _full_logprobs(llm: LLM, ids: list[int]) -> Floats:
    """[len(ids) - 1, vocabulary]: the logprob of every token at each position after the first."""
    (result,) = llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=-1), progress=False)
    assert result.prompt_logprobs is not None
    order = result.prompt_logprobs.top_ids[1:]
    values = result.prompt_logprobs.top_logprobs[1:]
    by_id = np.empty_like(values)
    np.put_along_axis(by_id, order, values, 1)
    return by_id


def _report(name: str, exact: Floats, found: Floats) -> None:
    """Print a row of the table. Both arrays are [positions, vocabulary], of logits or of logprobs."""
    divergences = []
    for exact_row, found_row in zip(exact, found, strict=True):
        truth = _log_softmax(exact_row)
        divergences.append(np.exp(truth) @ (truth - _log_softmax(found_row)))
    agreement = np.mean(exact.argmax(1) == found.argmax(1))
    print(f"| {name} | {np.mean(divergences):.2e} | {agreement:.2%} |", flush=True)


def _log_softmax(row: Floats) -> Array:
    shifted = row.astype(np.float64) - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
