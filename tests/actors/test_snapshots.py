"""What the prefix cache saves a model with windows or recurrent layers, and that it changes no bit."""

import math

import numpy as np
import pytest

from ringmill import RequestError, SamplingParams
from ringmill.actors.errors import StartupError
from ringmill.shm.snapshot import snapshot
from ringmill.tools.inspector import report
from support import oracle
from support.checkpoints import save_checkpoint
from support.live import fingerprint
from support.rig import open_rig

BLOCK = 16
# A convolution, the delta rule, windows beside shared keys, and windows alone.
KINDS = ["lfm2", "qwen3.5", "gemma4", "mistral"]
LONG = {"max_position_embeddings": 16384}


def params(count, **fields):
    return SamplingParams(max_tokens=count, seed=0, ignore_eos=True, logprobs=2, **fields)


@pytest.fixture(scope="module")
def long_checkpoint(tmp_path_factory):
    folders = {}

    def build(variant):
        if variant not in folders:
            folders[variant] = save_checkpoint(tmp_path_factory.mktemp(variant), variant, **LONG)
        return folders[variant]

    return build


def computed_by(rig, prompts, settings):
    """The results, and how many positions the model ran for them."""
    before = rig.totals["tokens_computed"]
    results = rig.generate(prompts, settings)
    return results, int(rig.totals["tokens_computed"] - before)


def assert_same_when_cold(folder, results, settings):
    with open_rig(folder, enable_prefix_caching=False) as cold:
        for result in results:
            (expected,) = cold.generate([result.prompt_token_ids.tolist()], settings)
            assert fingerprint(result) == fingerprint(expected)


@pytest.mark.parametrize("drops_thoughts", [True, False])
@pytest.mark.parametrize("variant", KINDS)
def test_each_of_ten_turns_computes_little_more_than_what_is_new(long_checkpoint, variant, drops_thoughts):
    folder = long_checkpoint(variant)
    header, opening = [3, 4, 5], [6, 7, 8, 9]  # As a template's "assistant\n", and its "<think>\n".
    history, *questions = oracle.random_prompts([150, *range(20, 50, 3)])
    results = []
    with open_rig(folder) as rig:
        reply = []
        for turn, question in enumerate(questions):
            history = history + reply + question + header
            (result,), computed = computed_by(rig, [history + opening], params(70))
            prefilled = computed - 69
            new = len(question + header + opening)
            if turn:
                assert prefilled <= new + (len(reply) + 2 * BLOCK if drops_thoughts else BLOCK), turn
            assert result.cached_tokens == len(history + opening) - prefilled
            generated = result.outputs[0].token_ids.tolist()
            reply = generated[45:] if drops_thoughts else opening + generated
            results.append(result)
    assert_same_when_cold(folder, results, params(70))


@pytest.mark.parametrize(("block_size", "prompt_logprobs"), [(1, None), (64, None), (BLOCK, 0)])
def test_the_next_turn_finds_a_snapshot_wherever_in_a_block_the_prompt_ended(
    checkpoint, block_size, prompt_logprobs
):
    settings = params(1, prompt_logprobs=prompt_logprobs)
    rewritten = 4
    most_repeated = 16 + block_size * (1 if prompt_logprobs is None else 2)
    results = []
    with open_rig(checkpoint("qwen3.5"), block_size=block_size) as rig:
        for prompt in oracle.random_prompts([128, 131, 139, 191]):
            rig.generate([prompt], settings)
            results += rig.generate([prompt[:-rewritten] + [3] * 30], settings)
            assert len(prompt) - results[-1].cached_tokens < most_repeated
    assert_same_when_cold(checkpoint("qwen3.5"), results, settings)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("variant", KINDS)
def test_a_long_system_prompt_is_shared_from_the_third_request_on(long_checkpoint, variant, together):
    folder = long_checkpoint(variant)
    system, *questions = oracle.random_prompts([600, *[90] * 5])
    prompts = [system + question for question in questions]
    with open_rig(folder, max_num_batched_tokens=256) as rig:
        batches = [prompts] if together else [[prompt] for prompt in prompts]
        results = [result for batch in batches for result in rig.generate(batch, params(40))]
    assert [result.cached_tokens for result in results[2:]] == [600 // BLOCK * BLOCK] * 3
    assert_same_when_cold(folder, results, params(40))


@pytest.mark.parametrize("variant", ["lfm2", "mistral"])
def test_an_edit_far_into_a_long_prompt_starts_from_the_snapshot_before_it(long_checkpoint, variant):
    folder = long_checkpoint(variant)
    (prompt,) = oracle.random_prompts([5000])
    with open_rig(folder) as rig:
        rig.generate([prompt], params(1))
        results = rig.generate([[*prompt[:4500], 3, 3, 3]], params(3))
    assert results[0].cached_tokens == 4096
    assert_same_when_cold(folder, results, params(3))


def test_a_prompt_within_the_window_is_found_at_any_block(tmp_path):
    folder = save_checkpoint(tmp_path, "mistral", sliding_window=200)
    (prompt,) = oracle.random_prompts([150])
    with open_rig(folder) as rig:
        assert rig.totals["window_blocks_total"] > 0
        rig.generate([prompt], params(1))
        assert rig.generate([[*prompt[:70], 3]], params(1))[0].cached_tokens == 64


@pytest.mark.slow
def test_16000_tokens_need_the_full_layers_and_the_windows(tmp_path):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    shape = {"num_hidden_layers": 6, "layer_types": kinds, "sliding_window": 64, "head_dim": 8}
    folder = save_checkpoint(tmp_path, "gemma3", **shape, **LONG)
    layer_bytes = 4 * 2 * 2 * 8  # for one position
    least = layer_bytes * (16000 + 5 * (64 + 3 * BLOCK))
    with pytest.raises(StartupError, match=r"16,000 tokens take 2\.0 MiB"):
        open_rig(folder, max_model_len=16000, kv_cache_memory_bytes=least - 1).__enter__()
    (prompt,) = oracle.random_prompts([15990])
    with open_rig(folder, max_model_len=16000, kv_cache_memory_bytes=least) as rig:
        (tight,) = rig.generate([prompt], params(10))
    with open_rig(folder, max_num_batched_tokens=256) as rig:
        (roomy,) = rig.generate([prompt], params(10))
        # Free blocks are used again before new ones, so this is all the memory that was ever written.
        touched = len(np.unique(rig.table.window_blocks[:, : 16000 // BLOCK].max(0)))
    assert fingerprint(tight) == fingerprint(roomy)
    # A chunk and its window, and three snapshots on the way.
    assert touched <= math.ceil((256 + 4 * 64) / BLOCK) + 3


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_the_same_memory_serves_a_long_sequence_and_then_a_wide_search(checkpoint, backend):
    folder = checkpoint("gemma3")
    long, short = oracle.random_prompts([180, 5])
    greedy = SamplingParams(max_tokens=150, temperature=0, ignore_eos=True, logprobs=2)
    search = SamplingParams(n=7, use_beam_search=True, max_tokens=20, ignore_eos=True)
    # It holds 14 blocks of both layers. The sequence outgrows those, and the search needs them all.
    with open_rig(folder, backend=backend, kv_cache_memory_bytes=14 * BLOCK * 1024) as rig:
        (sampled,) = rig.generate([long], greedy)
        assert rig.totals["blocks_total"] > 20
        (found,) = rig.generate([short], search)
        assert rig.totals["blocks_total"] == 14
    oracle.assert_greedy(folder, sampled)
    expected = oracle.generate(folder, short, max_new_tokens=20, num_beams=7, eos_token_id=None)
    assert found.outputs[0].token_ids.tolist() == expected[0, 5:].tolist()


def test_short_prompts_that_have_to_wait_get_back_the_window_blocks_that_a_long_one_took(checkpoint):
    with open_rig(checkpoint("gemma3"), kv_cache_memory_bytes=14 * BLOCK * 1024) as rig:
        rig.generate(oracle.random_prompts([300]), params(1))
        rig.generate(oracle.random_prompts([20]), params(1))
        assert rig.totals["window_blocks_total"] == 5
        # They overlap, so the engine would never be empty by itself.
        for seed in range(12):
            rig.submit(oracle.random_prompts([20], seed), params(8))
            rig.step(3)
        assert rig.totals["window_blocks_total"] == 14


@pytest.mark.parametrize("aborted", [True, False])
def test_a_wait_for_the_split_holds_up_only_those_behind_it_in_the_queue(checkpoint, aborted):
    with open_rig(checkpoint("gemma3"), kv_cache_memory_bytes=14 * BLOCK * 1024) as rig:
        rig.generate(oracle.random_prompts([300]), params(1))
        running = rig.submit(oracle.random_prompts([20]), params(150))
        rig.step(3)
        waiting = rig.submit(oracle.random_prompts([100]), params(1))
        rig.step(3)
        assert not waiting.done
        if aborted:
            rig.front.abort(waiting)
        short = rig.submit([[3, 4, 5]], params(1, priority=0 if aborted else -1))
        rig.step(6)
        assert short.done
        assert not running.done


def test_a_chat_that_moved_the_split_still_has_room_for_its_snapshots(long_checkpoint):
    (prompt,) = oracle.random_prompts([2100])
    with open_rig(long_checkpoint("gemma3"), kv_cache_memory_bytes=110 * BLOCK * 1024) as rig:
        turns = [rig.generate([[*prompt[:length], 3, 4]], params(70))[0] for length in (1900, 2000, 2100)]
        assert rig.totals["window_blocks_total"] < 110
    assert [turn.cached_tokens for turn in turns] == [0, 1872, 1984]


@pytest.mark.parametrize(
    ("variant", "options"),
    [("gemma3", {"max_num_seqs": 1}), ("lfm2", {"state_memory_bytes": 9 * 4 * 2 * 2 * 72})],
)
def test_one_slot_or_few_states_keep_the_prompts_of_several_chats(checkpoint, variant, options):
    prompts = oracle.random_prompts([100] * 4)
    with open_rig(checkpoint(variant), **options) as rig:
        rig.generate(prompts, params(70))
        results = [rig.generate([[*prompt[:-2], 3, 3, 3]], params(1))[0] for prompt in prompts]
    assert [result.cached_tokens >= 80 for result in results] == [True] * 4


def test_a_short_prompt_cannot_keep_taking_the_window_block_that_a_long_one_needs(tmp_path):
    folder = save_checkpoint(tmp_path, "mistral", sliding_window=17)
    options = {"block_size": 4, "max_num_batched_tokens": 7, "kv_cache_memory_bytes": 9 * 4 * 640}
    long, short = oracle.random_prompts([109, 12])
    with open_rig(folder, **options) as rig:
        first = rig.submit([long], params(1))
        rig.step(2)
        rig.generate([short], params(1))
        assert first.done
        assert rig.totals["preemptions"] == 0


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma4"])
def test_emptying_the_cache_takes_the_snapshots_too_and_the_inspector_shows_them(checkpoint, variant):
    def line():
        return report.memory_lines(snapshot(rig.segment))[1]

    kind, used, cached = ("States", 1, 2) if variant == "qwen3.5" else ("Window blocks", 3, 4)
    with open_rig(checkpoint(variant), speculation="off") as rig:
        request = rig.submit(oracle.random_prompts([100]), params(36))
        rig.step(22)
        assert line().startswith(f"{kind} {used} used")
        rig.run_dry()
        assert request.done
        assert line().startswith(f"{kind} 0 used, {cached} in snapshots of ")
        rig.scheduler._policy.empty_cache()
        assert line().startswith(f"{kind} 0 used, 0 in snapshots of ")


def test_one_state_is_enough_to_run_and_a_wider_search_is_refused(checkpoint):
    folder = checkpoint("lfm2")
    state_bytes = 4 * 2 * 2 * 72
    with pytest.raises(StartupError, match=r"does not hold one .* --state-memory-bytes"):
        open_rig(folder, state_memory_bytes=state_bytes - 1).__enter__()
    prompts = oracle.random_prompts([40, 70])
    with open_rig(folder, state_memory_bytes=state_bytes) as rig:
        results = rig.generate(prompts, params(20, n=3))
        with pytest.raises(RequestError, match="only 1 recurrent states"):
            rig.submit(prompts[:1], SamplingParams(n=2, use_beam_search=True, max_tokens=4))
    assert_same_when_cold(folder, results, params(20, n=3))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_model_with_no_attention_at_all_runs(tmp_path, backend):
    folder = save_checkpoint(tmp_path, "lfm2", full_attn_idxs=[])
    greedy = SamplingParams(max_tokens=5, temperature=0, logprobs=3)
    with open_rig(folder, backend=backend) as rig:
        rig.generate(oracle.random_prompts([60]), greedy)
        (warm,) = rig.generate(oracle.random_prompts([60]), greedy)
    assert warm.cached_tokens == 32
    oracle.assert_greedy(folder, warm)
