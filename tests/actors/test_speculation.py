"""Drafts change nothing but the number of steps, whatever they are and whoever made them."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import trio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ringmill import SamplingParams
from ringmill.actors.executor import host_runner
from ringmill.web.openai.service import Service
from support import oracle, plugins
from support.drafters import erratic_drafter, free_drafts, no_look_up
from support.live import fingerprint
from support.marks import exhaustive_except
from support.rig import open_rig

PREFIXES = oracle.random_prompts([40, 40])
FEATURES = [
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"logprobs": 9},
    {"logprobs": 2, "logprobs_mode": "processed_logprobs"},
    {"prompt_logprobs": 1},
    {"n": 3},
    {"stop": ["e", "ou"]},
    {"stop_token_ids": list(range(100, 130)), "min_tokens": 4},
    {"logit_bias": {7: 4.0, 8: 4.0}, "bad_words": ["the", "%&"]},
    {"extra_args": {"ban": list(range(200))}},
    {"structured_outputs": {"regex": "[a-z]{4} the wheel turns [0-9]{3} in the river [a-z ]+"}},
    {"structured_outputs": {"choice": ["the miller grinds the grain", "the wheel turns in the river"]}},
]
BEAMS = SamplingParams(n=3, use_beam_search=True, max_tokens=6, logprobs=1)


@st.composite
def requests(draw):
    prompt = draw(st.sampled_from(PREFIXES))[: draw(st.integers(1, 40))]
    if draw(st.integers(0, 9)) == 9:
        return prompt, BEAMS
    fields = {
        "max_tokens": draw(st.sampled_from([40, 25, 5, 3])),
        "seed": draw(st.integers(0, 99)),
        "logprobs": 0,
    }
    for feature in draw(st.lists(st.sampled_from(FEATURES), max_size=4)):
        fields |= feature
    if "structured_outputs" in fields:  # Nothing else may rule out the one token that a grammar allows.
        fields = {
            name: fields[name] for name in fields.keys() - {"extra_args", "bad_words", "stop_token_ids"}
        }
    return prompt, SamplingParams(**fields)


def run_together(rig, batch):
    submitted = [rig.submit([prompt], params) for prompt, params in batch]
    rig.step_until(lambda: all(request.done for request in submitted))
    rig.run_dry()
    return [request.result(0) for request in submitted]


def acceptance(rig):
    return rig.totals["tokens_accepted"] / rig.totals["tokens_drafted"]


@pytest.mark.parametrize(
    "variant",
    exhaustive_except(
        ["llama", "qwen3.5-moe", "gemma4"], ["llama", "qwen3.5-moe", "gemma4", "lfm2", "mistral"]
    ),
)
def test_no_bit_depends_on_a_drafter_that_is_wrong_at_random(checkpoint, variant):
    @settings(max_examples=60, phases=[Phase.generate])
    @given(batch=st.lists(requests(), min_size=1, max_size=4), error_rate=st.sampled_from([0.1, 0, 0.5]))
    def check(batch, error_rate):
        expected = run_together(plain, batch)
        drafter.error_rate = error_rate
        for result in expected:
            drafter.learn(result)
        results = run_together(rig, batch)
        assert list(map(fingerprint, results)) == list(map(fingerprint, expected))

        # The next turn of a chat finds as much in the prefix cache, and what it finds is right.
        if not batch[0][1].stop:  # How far a sequence has run past a stop string depends on timing.
            turn = [*batch[0][0], *expected[0].outputs[0].token_ids.tolist(), 5, 6]
            params = SamplingParams(max_tokens=2, logprobs=3, seed=0)
            ours, theirs = (each.generate([turn], params)[0] for each in (rig, plain))
            assert (fingerprint(ours), ours.cached_tokens) == (fingerprint(theirs), theirs.cached_tokens)
        assert rig.totals["blocks_used"] == rig.totals["window_blocks_used"] == rig.totals["states_used"] == 0
        for each in (rig, plain):
            each.front.ports.control.cache_resets += 1

    options = {"block_size": 4, "logits_processors": plugins.ALL}
    with ExitStack() as stack:
        plain = stack.enter_context(open_rig(checkpoint(variant), speculation="off", **options))
        rig = stack.enter_context(open_rig(checkpoint(variant), **options))
        drafter = stack.enter_context(erratic_drafter(rig))
        check()
    assert plain.totals["tokens_drafted"] == 0
    assert rig.totals["tokens_accepted"] > 500
    assert acceptance(rig) < 0.8
    assert rig.totals["steps"] < 0.8 * plain.totals["steps"]


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma4"])
def test_the_torch_backend_takes_drafts_and_still_matches_transformers(checkpoint, variant):
    prompts = oracle.random_prompts([21, 9])
    params = SamplingParams(max_tokens=30, temperature=0, logprobs=3, ignore_eos=True)
    with open_rig(checkpoint(variant), backend="torch", block_size=4) as rig, erratic_drafter(rig) as drafter:
        for result in rig.generate(prompts, params):
            drafter.learn(result)
        results = rig.generate(prompts, params)
        turn = [*prompts[0], *results[0].outputs[0].token_ids.tolist()]
        results += rig.generate([turn], params)
        assert results[-1].cached_tokens == 48
        assert rig.totals["tokens_accepted"] > 20
    for result in results:
        oracle.assert_greedy(checkpoint(variant), result)


def test_on_the_torch_backend_a_lone_request_still_repeats(tiny):
    params = SamplingParams(max_tokens=60, seed=0, logprobs=1, allowed_token_ids=[7, 8, 9])
    with open_rig(tiny, backend="torch", enable_prefix_caching=False) as rig:
        first, *others = (fingerprint(rig.generate([[5]], params)[0]) for _ in range(4))
        assert rig.totals["tokens_accepted"] > 0
    assert others == [first] * 3


def test_look_up_copies_from_the_prompt_and_finds_its_place_again_after_a_change(tiny):
    text = np.random.default_rng(0).permutation(np.arange(10, 110)).tolist()
    edited = [*text[:50], 200, 201, *text[52:]]
    params = SamplingParams(max_tokens=200, extra_args={"script": edited})
    with open_rig(tiny, logits_processors=plugins.ALL) as rig, free_drafts(rig):
        (result,) = rig.generate([[*text, 5]], params)
        assert result.outputs[0].token_ids[:-1].tolist() == edited
        assert rig.totals["steps"] < 16


def test_tokens_that_a_grammar_forces_are_drafted_and_all_accepted(tiny):
    dictated = " she wrote that the miller grinds the grain, and the wheel turns in the river "
    params = SamplingParams(max_tokens=100, structured_outputs={"regex": f"[0-9]{dictated}[0-9]{dictated}"})
    with open_rig(tiny) as rig, free_drafts(rig), no_look_up():
        (output,) = rig.generate([[5]], params)[0].outputs
        assert output.text.count(dictated) == 2
        assert acceptance(rig) == 1
        assert rig.totals["steps"] < len(output.token_ids) / 2


def test_the_text_that_a_tool_call_must_have_is_drafted(tiny):
    name = "supercalifragilisticexpialidocious_weather_in_the_river"
    tool = {
        "type": "function",
        "function": {"name": name, "parameters": {"type": "object", "properties": {}}},
    }
    body = {"messages": [{"role": "user", "content": "the"}], "tools": [tool], "tool_choice": "required"}
    replies = []
    for speculation in ("off", "auto"):
        with open_rig(tiny, speculation=speculation) as rig, no_look_up():
            reply = trio.run(
                Service(rig.engine).chat, json.dumps(body | {"seed": 0, "max_tokens": 90}).encode()
            )
            rig.front.submit(reply.request)
            rig.step_until(lambda reply=reply: reply.request.done)
            replies.append(reply.request.result(0))
            accepted = rig.totals["tokens_accepted"].item()
    assert name in replies[0].outputs[0].text
    assert fingerprint(replies[0]) == fingerprint(replies[1])
    assert accepted > 0


@pytest.mark.parametrize("seconds_for_rounds", [10, 0])
def test_a_processor_sees_each_real_text_once_and_no_other(tiny, tmp_path, monkeypatch, seconds_for_rounds):
    monkeypatch.setattr(host_runner, "MOST_ROUND_SECONDS", seconds_for_rounds)
    fields = {"max_tokens": 40, "ignore_eos": True, "seed": 0, "logprobs": 1}
    with open_rig(tiny, logits_processors=plugins.ALL) as rig, erratic_drafter(rig) as drafter:
        (expected,) = rig.generate([[5, 6]], SamplingParams(**fields, extra_args={"ban": []}))
        drafter.learn(expected)
        before = rig.totals["tokens_accepted"]
        (result,) = rig.generate(
            [[5, 6]], SamplingParams(**fields, extra_args={"record": f"{tmp_path}/seen"})
        )
        assert (rig.totals["tokens_accepted"] > before) == (seconds_for_rounds > 0)
    assert fingerprint(result) == fingerprint(expected)
    text = [5, 6, *result.outputs[0].token_ids.tolist()]
    seen = map(json.loads, (tmp_path / "seen").read_text().splitlines())
    assert list(seen) == [text[:end] for end in range(2, 42)]


def test_a_full_batch_gets_no_drafts_and_no_step_outgrows_the_token_budget(tiny):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    with open_rig(tiny, max_num_batched_tokens=40) as rig, erratic_drafter(rig):
        rig.generate([[5]] * 32, params)
        assert rig.totals["tokens_drafted"] == 0
        rig.generate([[5]] * 8, params)
        assert rig.totals["tokens_drafted"] > 0
        assert rig.front.ports.counters.flight["tokens"].max() == 40


def test_drafts_reach_the_very_end_of_the_context(tiny):
    (prompt,) = oracle.random_prompts([30])
    params = SamplingParams(max_tokens=34, ignore_eos=True, seed=0, logprobs=1)
    with open_rig(tiny, max_model_len=64) as rig, erratic_drafter(rig) as drafter:
        (expected,) = rig.generate([prompt], params)
        drafter.learn(expected)
        drafter.error_rate = 0
        for result in rig.generate([prompt] * 4, params):
            assert fingerprint(result) == fingerprint(expected)
        assert rig.totals["tokens_accepted"] > 80
