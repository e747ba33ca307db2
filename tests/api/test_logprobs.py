"""Logprobs of generated tokens and of prompts, against transformers."""

import numpy as np
import pytest

from ringmill import SamplingParams
from ringmill.actors.executor.sampling import workspace
from support import oracle
from support.live import figures, fingerprint
from support.rig import open_rig

(PROMPT,) = oracle.random_prompts([40], seed=3)


def assert_logprobs(logprobs, ids, expected, k):
    rows = np.arange(len(ids))
    assert logprobs.sampled.dtype == np.float32
    assert logprobs.ranks.dtype == logprobs.top_ids.dtype == np.int32
    np.testing.assert_allclose(logprobs.sampled[-len(ids) :], expected[rows, ids], atol=1e-3)
    ranks = 1 + np.count_nonzero(expected > expected[rows, ids][:, None], axis=1)
    assert logprobs.ranks[-len(ids) :].tolist() == ranks.tolist()
    assert logprobs.top_ids[-len(ids) :].tolist() == np.argsort(-expected)[:, :k].tolist()
    np.testing.assert_allclose(logprobs.top_logprobs[-len(ids) :], -np.sort(-expected)[:, :k], atol=1e-3)


@pytest.mark.parametrize("k", [0, 1, 6, 7, 20])
@pytest.mark.parametrize(("mode", "temperature"), [("raw_logprobs", 1), ("temperature_logprobs", 0.7)])
def test_logprobs_match_transformers_whatever_changes_the_sampling(llm, tiny, k, mode, temperature):
    fields = {"temperature": 0.7, "top_k": 30, "logit_bias": {7: 3}, "presence_penalty": 1}
    params = SamplingParams(
        seed=0, logprobs=k, prompt_logprobs=k, logprobs_mode=mode, ignore_eos=True, **fields
    )
    (result,) = llm.generate(PROMPT, params)
    ids = result.outputs[0].token_ids
    expected = (oracle.logits(tiny, [*PROMPT, *ids])[39:-1] / temperature).log_softmax(-1).numpy()
    assert_logprobs(result.outputs[0].logprobs, ids, expected, k)
    assert_logprobs(result.prompt_logprobs, PROMPT[1:], oracle.next_logprobs(tiny, PROMPT[:1], PROMPT[1:]), k)
    assert len(result.prompt_logprobs) == 40
    assert np.isnan(result.prompt_logprobs.sampled[0])


def test_a_row_that_asks_for_none_sends_none(llm):
    def written():
        return next(ring["written"] for ring in figures(llm)["rings"] if ring["name"] == "logprobs")

    before = written()
    plain, asking = llm.generate(
        [PROMPT] * 2, [SamplingParams(ignore_eos=True, logprobs=k) for k in (None, 0)]
    )
    assert plain.outputs[0].logprobs is None
    assert written() - before == len(asking.outputs[0].logprobs) == 16


def test_prompt_logprobs_are_computed_in_chunks_within_the_budget(tiny, monkeypatch):
    monkeypatch.setitem(workspace.PROMPT_LOGITS_BYTES, "cpu", 20_000)
    prompts = oracle.random_prompts([511] * 3)
    with open_rig(tiny, max_num_seqs=4, speculation="off") as rig:
        assert rig.executor._space.logits.nbytes <= 20_000
        results = rig.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=20))
    for prompt, result in zip(prompts, results, strict=True):
        expected = oracle.next_logprobs(tiny, prompt[:1], prompt[1:])
        np.testing.assert_allclose(
            result.prompt_logprobs.sampled[1:], expected[np.arange(510), prompt[1:]], atol=1e-3
        )
        np.testing.assert_allclose(
            result.prompt_logprobs.top_logprobs[1:], -np.sort(-expected)[:, :20], atol=1e-3
        )


@pytest.mark.parametrize("k", [0, 5, 6])
@pytest.mark.parametrize("length", [1, 2, 32, 33, 50])
def test_prompt_logprobs_are_complete_and_equal_warm_or_cold(llm, k, length):
    prompts = oracle.random_prompts([length], seed=100 + k)
    params = SamplingParams(max_tokens=2, seed=0, prompt_logprobs=k, cache_salt=f"{length}")
    (cold,) = llm.generate(prompts, params)
    (warm,) = llm.generate(prompts, params)
    assert len(warm.prompt_logprobs) == length
    assert fingerprint(cold) == fingerprint(warm)
    assert np.isfinite(warm.prompt_logprobs.sampled[1:]).all()
    assert cold.cached_tokens == 0
    assert (warm.cached_tokens > 0) == (k <= 5 and length > 16)


def test_score_gives_each_continuation_its_logprobs(llm, tiny, tokenizer):
    context = "the miller grinds"
    options = [" the grain", "", " and the wheel turns"]
    for option, logprobs in zip(options, llm.score(context, options), strict=True):
        ids = tokenizer.encode(option).ids
        expected = oracle.next_logprobs(tiny, tokenizer.encode(context).ids, ids)[np.arange(len(ids)), ids]
        assert logprobs.dtype == np.float32
        np.testing.assert_allclose(logprobs, expected, atol=1e-3)
