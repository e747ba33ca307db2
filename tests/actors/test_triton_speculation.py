"""Drafts on the triton backend, which otherwise launches a step before it has read the last."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest

from ringmill import SamplingParams
from ringmill.actors.executor.speculation import speculator
from ringmill.tools.check import generations
from support import oracle, plugins
from support.drafters import erratic_drafter, free_drafts, no_look_up
from support.marks import exhaustive_except
from support.rig import open_rig
from support.triton_backend import SMALL, config_of

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

GREEDY = SamplingParams(max_tokens=14, temperature=0, logprobs=3, ignore_eos=True)


def always_waiting():
    return mock.patch.object(speculator, "is_worth_waiting", lambda _: True)


def steps_of(rig):
    """A list that will have, for each step, whether another was in flight and whether it has drafts."""
    steps = []
    launch = rig.executor.runner.launch

    def watch(plan, *entries):
        steps.append((bool(rig.executor._launched), bool(plan["drafts"].any())))
        launch(plan, *entries)

    rig.executor.runner.launch = watch
    return steps


@pytest.mark.parametrize("variant", exhaustive_except(["qwen3.5"], ["qwen3.5", "lfm2", "gemma4", "gpt-oss"]))
def test_wrong_drafts_leave_the_tokens_and_what_the_next_turn_finds_cached_as_in_transformers(
    checkpoint, variant
):
    folder = checkpoint(variant)
    prompts = oracle.random_prompts([6, 3])
    with open_rig(folder, **SMALL, block_size=4) as rig, erratic_drafter(rig) as drafter, always_waiting():
        with open_rig(folder, speculation="off") as on_the_host:
            for result in on_the_host.generate(prompts, GREEDY):
                drafter.learn(result)
        results = rig.generate(prompts, GREEDY)
        assert 4 < rig.totals["tokens_accepted"] < rig.totals["tokens_drafted"]
        turn = [*prompts[0], *results[0].outputs[0].token_ids.tolist()]
        results += rig.generate([turn], replace(GREEDY, max_tokens=1))
        assert results[-1].cached_tokens == 16
    for result in results:
        oracle.assert_greedy(folder, result)


def test_drafts_beside_penalties_grammars_processors_and_beams_give_what_the_host_does_without(tiny):
    sampled = SamplingParams(
        max_tokens=10, seed=3, logprobs=9, logprobs_mode="processed_logprobs", ignore_eos=True
    )
    batch = [
        replace(sampled, top_p=0.9, frequency_penalty=0.5, logit_bias={7: 5.0}, bad_words=["the"]),
        replace(sampled, structured_outputs={"regex": "[a-z]{2} the wheel turns [0-9]{9}"}),
        replace(sampled, extra_args={"ban": list(range(200))}),
        SamplingParams(n=2, use_beam_search=True, max_tokens=4, logprobs=1),
    ]

    def run_together(rig):
        requests = [rig.submit([[5, 6 + number]], params) for number, params in enumerate(batch)]
        rig.step_until(lambda: all(request.done for request in requests))
        return [request.result(0) for request in requests]

    with ExitStack() as stack:
        plain = stack.enter_context(open_rig(tiny, speculation="off", logits_processors=plugins.ALL))
        rig = stack.enter_context(open_rig(tiny, **SMALL, logits_processors=plugins.ALL))
        expected = run_together(plain)
        drafter = stack.enter_context(erratic_drafter(rig))
        stack.enter_context(always_waiting())
        # The interpreter would otherwise run out of time after the first round.
        stack.enter_context(mock.patch("ringmill.actors.executor.backends.gpu.runner.MOST_ROUND_SECONDS", 60))
        rounds = stack.enter_context(
            mock.patch.object(
                rig.executor.runner.sampler,
                "launch_next_round",
                wraps=rig.executor.runner.sampler.launch_next_round,
            )
        )
        for result in expected:
            drafter.learn(result)
        assert max(map(generations.difference, run_together(rig), expected)) < 1e-3
        assert rounds.call_count > 2
        assert 4 < rig.totals["tokens_accepted"] < rig.totals["tokens_drafted"]


@pytest.mark.exhaustive
def test_a_sequence_that_is_preempted_among_drafts_goes_on_rightly(checkpoint):
    folder = checkpoint("lfm2")
    prompts = oracle.random_prompts([3, 4])
    params = replace(GREEDY, max_tokens=44)
    cramped = {
        "max_model_len": 64,
        "block_size": 4,
        "kv_cache_memory_bytes": 64 * config_of(folder, **SMALL).kv_bytes_per_token,
    }
    with open_rig(folder, **SMALL | cramped) as rig, erratic_drafter(rig) as drafter, always_waiting():
        with open_rig(folder, speculation="off") as on_the_host:
            for result in on_the_host.generate(prompts, params):
                drafter.learn(result)
        results = rig.generate(prompts, params)
        assert rig.totals["preemptions"] > 0
        assert rig.totals["tokens_accepted"] > 0
    for result in results:
        oracle.assert_greedy(folder, result)


def test_steps_overlap_until_the_text_repeats_and_the_drafts_do_not_depend_on_timing(tiny):
    script = [20, 21, 22, 23, 24, *[30, 31] * 6]
    with open_rig(tiny, **SMALL, logits_processors=plugins.ALL, enable_prefix_caching=False) as rig:
        steps = steps_of(rig)
        params = SamplingParams(max_tokens=len(script), extra_args={"script": script})
        assert rig.generate([[5]], params)[0].outputs[0].token_ids.tolist() == script
        overlapped, drafted = zip(*steps, strict=True)
        assert any(overlapped[:6])
        assert not any(drafted[:6])
        assert rig.totals["tokens_accepted"] > 0
        assert (True, True) not in steps

        steps.clear()
        rig.executor._can_launch = lambda: not rig.executor._launched and rig.executor._plans.pending() > 0
        rig.generate([[5]], params)
        assert steps == [(False, each) for each in drafted]


@pytest.mark.parametrize("variant", exhaustive_except(["llama"], ["llama", "lfm2"]))
def test_a_draft_model_on_the_device_that_drafts_for_itself_is_never_wrong(checkpoint, variant):
    folder = checkpoint(variant)
    with open_rig(folder, **SMALL, draft_model=folder) as rig, free_drafts(rig), no_look_up():
        assert rig.engine.model.config.draft.backend == "triton"
        (result,) = rig.generate(oracle.random_prompts([9]), replace(GREEDY, max_tokens=9))
        assert rig.totals["tokens_accepted"] == rig.totals["tokens_drafted"] > 3
    oracle.assert_greedy(folder, result)


@pytest.mark.exhaustive
def test_the_request_that_ringmill_check_makes_for_drafts_gets_some(checkpoint):
    with open_rig(checkpoint("qwen3.5-moe"), **SMALL) as rig:
        rig.generate([[5, 6]], generations.HYBRID_REQUESTS["experts, states: drafts"])
        assert rig.totals["tokens_accepted"] > 0
