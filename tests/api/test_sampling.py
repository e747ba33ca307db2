"""Sampling and ending fields, against plain references."""

import numpy as np
import pytest
import torch

import ringmill
from ringmill import RequestError, SamplingParams
from support import oracle
from support.checkpoints import EOS
from support.live import figures, fingerprint

(PROMPT,) = oracle.random_prompts([12])


def reference_distribution(logits, prompt, generated, params):
    logits = logits.astype(np.float64)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *generated}:
        penalty = params.repetition_penalty or 1
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        if token in generated:
            logits[token] -= params.frequency_penalty * generated.count(token) + params.presence_penalty
    if params.allowed_token_ids:
        logits[np.setdiff1d(np.arange(len(logits)), params.allowed_token_ids)] = -np.inf
    weights = np.exp((logits - logits.max()) / (params.temperature or 1))
    weights[weights < (params.min_p or 0)] = 0
    order = np.argsort(-weights)
    weights[order[params.top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= (params.top_p or 2) * weights.sum()]] = 0
    return weights / weights.sum()


SAMPLERS = [
    {"temperature": 1},
    {"temperature": 0.4},
    {"temperature": 3, "top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.1},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.02},
    {"logit_bias": {5: 6.0, 9: 4.5}, "repetition_penalty": 1.7},
    {"allowed_token_ids": [0, 63, 64, 200, 402, 402], "temperature": 2},
    {"presence_penalty": 1.5, "frequency_penalty": -0.7, "repetition_penalty": 0.8, "top_k": 5},
]


@pytest.mark.parametrize("fields", SAMPLERS)
def test_each_sampler_draws_from_the_reference_distribution(llm, tiny, fields):
    params = SamplingParams(n=4000, max_tokens=1, seed=1, **fields)
    drawn = [output.token_ids[0] for output in llm.generate(PROMPT, params)[0].outputs]
    expected = 4000 * reference_distribution(oracle.logits(tiny, PROMPT)[-1].numpy(), PROMPT, [], params)
    counts = np.bincount(drawn, minlength=len(expected))
    assert not counts[expected == 0].any()
    common = expected >= 5
    rare = (expected > 0) & (expected < 5)
    cells = [*zip(counts[common], expected[common], strict=True), (counts[rare].sum(), expected[rare].sum())]
    chi_square = sum((count - mean) ** 2 / mean for count, mean in cells if mean)
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(chi_square / 2)) > 1e-3


@pytest.mark.parametrize("fields", SAMPLERS)
def test_processed_logprobs_are_the_reference_distribution_at_every_step(llm, tiny, fields):
    params = SamplingParams(
        max_tokens=20, seed=2, ignore_eos=True, logprobs=-1, logprobs_mode="processed_logprobs", **fields
    )
    (output,) = llm.generate(PROMPT, params)[0].outputs
    ids = output.token_ids.tolist()
    logits = oracle.logits(tiny, [*PROMPT, *ids]).numpy()
    for step in range(20):
        expected = reference_distribution(logits[len(PROMPT) - 1 + step], PROMPT, ids[:step], params)
        assert sorted(output.logprobs.top_ids[step]) == list(range(len(expected)))
        with np.errstate(divide="ignore"):
            expected = np.log(expected)
        np.testing.assert_allclose(
            output.logprobs.top_logprobs[step], expected[output.logprobs.top_ids[step]], atol=1e-3
        )
        assert output.logprobs.sampled[step] == pytest.approx(expected[ids[step]], abs=1e-3)


def test_repetition_penalty_is_that_of_transformers(llm, tiny):
    (result,) = llm.generate(
        PROMPT, SamplingParams(max_tokens=40, temperature=0, repetition_penalty=1.5, ignore_eos=True)
    )
    assert result.outputs[0].token_ids.tolist() == oracle.greedy(tiny, PROMPT, 40, repetition_penalty=1.5)


def test_a_seeded_request_is_bit_identical_in_any_company(llm, tiny):
    (prompt,) = oracle.random_prompts([45], seed=5)
    crowd = oracle.random_prompts(range(1, 60), seed=6)
    params = SamplingParams(
        n=3, seed=7, max_tokens=50, top_p=0.95, logprobs=4, prompt_logprobs=2, ignore_eos=True
    )
    unseeded = [SamplingParams(max_tokens=40)] * len(crowd)
    alone = fingerprint(llm.generate(prompt, params)[0])
    assert len({tuple(output[1]) for output in alone[0]}) == 3
    assert fingerprint(llm.generate([*crowd, prompt], [*unseeded, params])[-1]) == alone
    with ringmill.LLM(
        tiny, max_num_batched_tokens=7, threads=1, kv_cache_memory_bytes=9 * 16 * 384
    ) as cramped:
        assert fingerprint(cramped.generate(prompt, params)[0]) == alone
        assert figures(cramped)["counters"]["preemptions"] > 0
    assert fingerprint(llm.generate(prompt, SamplingParams(**vars(params) | {"seed": 8}))[0]) != alone


def test_unseeded_prompts_of_one_call_differ(llm):
    results = llm.generate([PROMPT] * 4, SamplingParams(max_tokens=20, ignore_eos=True))
    assert len({result.outputs[0].token_ids.tobytes() for result in results}) == 4


def scripted(llm, ids, **fields):
    params = SamplingParams(**{"max_tokens": 50} | fields, extra_args={"script": ids})
    return llm.generate("the", params)[0].outputs[0]


def test_endings(llm, tokenizer):
    ids = tokenizer.encode(" the wheel turns in the round").ids

    def ending(**fields):
        output = scripted(llm, ids, **fields)
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    assert len(ids) == 6
    assert ending() == (" the wheel turns in the round", 7, "stop", None)
    assert ending(max_tokens=2) == (" the wheel", 2, "length", None)
    assert ending(max_tokens=0) == ("", 0, "length", None)
    assert ending(ignore_eos=True, max_tokens=9) == (" the wheel turns in the round", 9, "length", None)
    assert ending(ignore_eos=True, max_tokens=7, skip_special_tokens=False)[0].endswith("round<|im_end|>")
    assert ending(stop_token_ids=[ids[2]]) == (" the wheel", 3, "stop", ids[2])
    assert ending(stop_token_ids=[ids[2]], include_stop_str_in_output=True)[0] == " the wheel turns"
    assert ending(stop=["zzz", "eel tu"]) == (" the wh", 3, "stop", "eel tu")
    assert ending(stop="eel tu", include_stop_str_in_output=True)[0] == " the wheel tu"
    assert ending(stop="eel tu", max_tokens=2) == (" the wheel", 2, "length", None)
    assert ending(stop="round!") == (" the wheel turns in the round", 7, "stop", None)
    assert ending(stop="the", min_tokens=1) == (" the wheel turns in ", 5, "stop", "the")
    assert ending(stop=[f"word {number}" for number in range(20_000)] + [" in"])[0] == " the wheel turns"
    assert ending(detokenize=False) == ("", 7, "stop", None)


def test_stray_bytes_become_replacement_characters(llm, tokenizer):
    lead, *continuations = tokenizer.encode("🦩").ids
    ids = [continuations[0], lead, *tokenizer.encode("a").ids, lead, continuations[0]]
    assert scripted(llm, ids).text == tokenizer.decode(ids) == "\ufffd\ufffda\ufffd"


def test_min_tokens_holds_back_every_stop_id(llm):
    eager = {"temperature": 0, "logit_bias": {EOS: 100, 9: 50}, "stop_token_ids": [9]}
    ids = llm.generate(PROMPT, SamplingParams(min_tokens=5, **eager))[0].outputs[0].token_ids.tolist()
    assert len(ids) == 6
    assert ids[-1] == EOS
    assert not {EOS, 9} & set(ids[:-1])


def test_bad_words_are_banned_only_where_they_would_be_completed(llm, tokenizer):
    wheel, turns = tokenizer.encode(" wheel turns").ids
    params = {"allowed_token_ids": [wheel, turns], "temperature": 100, "max_tokens": 12, "n": 30, "seed": 0}
    free, guarded = (
        llm.generate(PROMPT, SamplingParams(**params, bad_words=bad))[0] for bad in ([], ["wheel turns"])
    )
    assert any("wheel turns" in output.text for output in free.outputs)
    assert any("turns wheel" in output.text for output in guarded.outputs)
    assert not any("wheel turns" in output.text for output in guarded.outputs)


def test_max_tokens_none_fills_the_context(llm):
    (result,) = llm.generate([5] * 500, SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 12


def test_leaving_no_token_possible_is_an_error(llm):
    with pytest.raises(RequestError, match="No token is possible"):
        llm.generate(PROMPT, SamplingParams(allowed_token_ids=[EOS], min_tokens=1))


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True},
        {"n": 0},
        {"detokenize": None},
        {"temperature": float("nan")},
        {"top_p": -0.1},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"stop": [""]},
        {"stop": ["\ud800"]},
        {"stop_token_ids": ["1"]},
        {"allowed_token_ids": []},
        {"logit_bias": {1: float("nan")}},
        {"logprobs_mode": "logits"},
    ],
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises(ValueError, match=rf"\b{next(iter(fields))}\b"):
        SamplingParams(**fields)
