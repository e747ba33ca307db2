"""Forks and the prefix cache, by the number of positions computed."""

import pytest

from ringmill import SamplingParams
from support import oracle
from support.live import fingerprint
from support.rig import open_rig

ONE = SamplingParams(max_tokens=1, temperature=0, logprobs=2)


@pytest.fixture
def rig(tiny):
    with open_rig(tiny, max_num_batched_tokens=64) as rig:
        yield rig


def computed_by(rig, prompts, params):
    before = rig.totals["tokens_computed"]
    results = rig.generate(prompts, params)
    return rig.totals["tokens_computed"] - before, results


@pytest.mark.parametrize("slots", [1, 3, 64])
@pytest.mark.parametrize("length", [32, 33, 45])
def test_samples_prefill_their_prompt_once_even_with_too_few_slots(llm, tiny, slots, length):
    prompts = oracle.random_prompts([length])
    params = SamplingParams(n=10, seed=0, max_tokens=5, ignore_eos=True)
    with open_rig(tiny, max_num_seqs=slots, enable_prefix_caching=False) as rig:
        computed, (result,) = computed_by(rig, prompts, params)
    assert computed == length - 1 + 10 * 5
    assert fingerprint(result) == fingerprint(llm.generate(prompts, params)[0])
    (first,) = llm.generate(prompts, SamplingParams(**vars(params) | {"n": 1}))
    assert result.outputs[0].text == first.outputs[0].text


def test_eight_identical_prompts_at_once_compute_less_than_two(rig):
    computed, results = computed_by(rig, oracle.random_prompts([200]) * 8, ONE)
    assert computed < 2 * 200
    assert [result.cached_tokens for result in results] == [0] + [192] * 7
    assert all(fingerprint(result) == fingerprint(results[0]) for result in results)


def test_a_second_option_over_a_long_context_computes_little(rig, llm):
    context, *options = oracle.random_prompts([300, 6, 7, 8, 9])
    params = SamplingParams(max_tokens=0, prompt_logprobs=5)
    rig.generate([context + options[0]], params)
    computed, (second,) = computed_by(rig, [context + options[1]], params)
    assert computed < 25
    assert fingerprint(second) == fingerprint(llm.generate(context + options[1], params)[0])
    together = SamplingParams(max_tokens=0, prompt_logprobs=5, cache_salt="cold")
    computed, results = computed_by(rig, [context + option for option in options], together)
    assert computed < 400
    assert fingerprint(results[1]) == fingerprint(second)


def test_blocks_without_logprobs_are_computed_again_and_then_have_them(rig):
    prompts = oracle.random_prompts([100])
    params = SamplingParams(max_tokens=0, prompt_logprobs=1)
    rig.generate(prompts, ONE)
    (first, (cold,)), (second, (warm,)) = (computed_by(rig, prompts, params) for _ in range(2))
    assert (first, second) == (99, 4)
    assert fingerprint(cold) == fingerprint(warm)


def test_generated_tokens_are_cached_for_the_next_turn(rig):
    (prompt,) = oracle.random_prompts([10])
    (turn,) = rig.generate([prompt], SamplingParams(max_tokens=60, ignore_eos=True))
    assert rig.generate([[*prompt, *turn.outputs[0].token_ids, 5, 6]], ONE)[0].cached_tokens == 64


def test_salts_share_nothing(rig):
    def cached(salt):
        return rig.generate([[7] * 40], SamplingParams(max_tokens=1, cache_salt=salt))[0].cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "", "a", None)] == [0, 0, 0, 0, 32, 32]


def test_blocks_with_one_hash_are_told_apart_by_their_tokens(rig, llm):
    policy = rig.scheduler._policy
    policy.state = policy.state._replace(
        pool=policy.state.pool._replace(buckets=policy.state.pool.buckets[:1])
    )
    first, second = oracle.random_prompts([16, 16])
    prompts = [[*first, *second, 5], [*second, *first, 5], [*first, *first, 5], [*first, *second, 6]]
    results = [rig.generate([prompt], ONE)[0] for prompt in prompts]
    assert [result.cached_tokens for result in results] == [0, 0, 16, 32]
    assert list(map(fingerprint, results)) == list(map(fingerprint, llm.generate(prompts, ONE)))


def test_eviction_is_least_recently_used_and_leaf_first(tiny):
    older, newer, newcomer = oracle.random_prompts([49, 49, 33])
    with open_rig(tiny, kv_cache_memory_bytes=7 * 16 * 384) as rig:
        for prompt in (newer, older, newer, newcomer):
            rig.generate([prompt], ONE)
        assert [rig.generate([prompt], ONE)[0].cached_tokens for prompt in (newer, older)] == [48, 16]
