"""Block accounting under any order of admissions, forks, drafts, aborts, preemptions and evictions."""

import time
from collections import Counter
from contextlib import ExitStack
from itertools import chain

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from ringmill import SamplingParams
from ringmill.actors.blocks import FREE, IDLE, NONE
from ringmill.actors.scheduler import budget
from ringmill.shm.table import State
from support import oracle
from support.checkpoints import save_checkpoint
from support.drafters import erratic_drafter
from support.live import fingerprint
from support.rig import open_rig

BLOCK = 4

TOKEN_BYTES = 4 * 2 * 2 * 2 * 12
PREFIXES = oracle.random_prompts([24, 24])


def cramped(blocks, **options):
    return {
        "block_size": BLOCK,
        "kv_cache_memory_bytes": blocks * BLOCK * TOKEN_BYTES,
        "threads": 1,
    } | options


def audit_pool(pool, users, handed_out):
    """`users` counts those of each block. Returns the idle ones, in the order of their eviction."""
    blocks = pool.blocks[:-1]
    total = len(blocks)
    assert blocks["users"].tolist() == [users[number] for number in range(total)]
    free = pool.free[: pool.counts[FREE]].tolist()
    idle = []
    number = pool.blocks[-1]["newer"]
    while number != total:
        idle.append(int(number))
        number = blocks["newer"][number]
    assert len(idle) == pool.counts[IDLE]
    assert sorted([*free, *idle, *users]) == list(handed_out)
    assert (blocks["bucket"][free] == NONE).all()
    assert (blocks["bucket"][idle] != NONE).all()
    return idle


def audit_attachments(rig):
    state = rig.scheduler._policy.state
    table = rig.table
    most = len(state.windows.free)
    in_windows = (
        table.window_blocks[slot, table.window_start[slot] : table.window_end[slot]].tolist()
        for slot in np.flatnonzero(table.window_end)
    )
    audit_pool(
        state.windows, Counter(chain(*in_windows)), range(most - rig.totals["window_blocks_total"], most)
    )
    being_taken = (plan["snapshot"].tolist() for plan in rig.scheduler._in_flight)
    states = Counter(chain(state.private["state"].tolist(), *being_taken))
    del states[NONE]
    audit_pool(state.states, states, range(rig.totals["states_total"]))
    for pool in (state.windows, state.states):
        kv_blocks = np.flatnonzero(pool.buckets != NONE)
        assert (state.pool.blocks["bucket"][kv_blocks] != NONE).all(), "it is attached to an uncached block"
        assert pool.blocks["bucket"][pool.buckets[kv_blocks]].tolist() == kv_blocks.tolist()
        assert np.count_nonzero(pool.blocks["bucket"] != NONE) == len(kv_blocks)


def audit(rig):
    pool = rig.scheduler._policy.state.pool
    table = rig.table
    blocks = pool.blocks[:-1]
    held = Counter(
        int(block) for slot in np.flatnonzero(table.held) for block in table.blocks[slot, : table.held[slot]]
    )
    assert not table.held[np.isin(table.state, (State.FREE, State.WAITING))].any()
    idle = audit_pool(pool, held, range(rig.totals["blocks_total"]))
    for place, number in enumerate(idle):
        parent = blocks["parent"][number]
        assert parent == NONE or parent in held or parent in idle[place:], "a parent would be evicted first"

    for slot in np.flatnonzero(table.state == State.RUNNING):
        for index, number in enumerate(table.blocks[slot, : table.held[slot]]):
            if blocks["bucket"][number] != NONE:
                assert pool.contents[number].tolist() == table.tokens[slot, index * BLOCK :][:BLOCK].tolist()
                assert blocks["parent"][number] == (table.blocks[slot, index - 1] if index else NONE)
    audit_attachments(rig)


# For each kind of memory: a model, changes to it, and options that leave it short of that memory.
MEMORIES = {
    "blocks": ("llama", {}, cramped(24)),
    "window blocks": ("qwen2", {"sliding_window": 6}, cramped(22)),
    "only window blocks": ("mistral", {"head_dim": 12}, cramped(20, max_model_len=44)),
    "states": ("lfm2", {}, cramped(12, state_memory_bytes=9 * 4 * 2 * 2 * 72)),
}


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.slow
def test_counts_balance_and_results_never_change_whatever_happens(tmp_path, memory):
    variant, changes, options = MEMORIES[memory]
    folder = save_checkpoint(tmp_path, variant, **changes)

    class Machine(RuleBasedStateMachine):
        """Submits, runs and aborts requests in any order, on an engine with too few blocks."""

        def __init__(self):
            super().__init__()
            self.requests = []

        @rule(
            prefix=st.sampled_from(PREFIXES),
            shared=st.integers(0, 24),
            tail=st.lists(st.integers(3, 6), min_size=1, max_size=5),
            n=st.sampled_from([1, 1, 2, 4, 9]),
            beams=st.booleans(),
            max_tokens=st.sampled_from([0, 1, 3, 12, 14]),
            top=st.sampled_from([None, None, 2, 7]),
            priority=st.integers(0, 1),
            streaming=st.booleans(),
        )
        def submit(self, prefix, shared, tail, n, beams, max_tokens, top, priority, streaming):
            fields = {"n": min(n, 4) if beams else n, "use_beam_search": beams, "max_tokens": max_tokens}
            params = SamplingParams(
                **fields, seed=0, logprobs=1, prompt_logprobs=top, priority=priority, stop="e"
            )
            prompt = prefix[:shared] + tail
            (expected,) = cold.generate([prompt], params)
            drafter.learn(expected)
            self.requests.append((rig.submit([prompt], params, streaming=streaming), expected))

        @rule(count=st.integers(1, 4))
        def step(self, count):
            rig.step(count)

        @rule(actor=st.sampled_from(["scheduler", "executor", "detokenizer", "front"]))
        def run_one_actor(self, actor):
            rig.turns[actor]()

        @precondition(lambda self: len(self.requests) > 2)
        @rule(data=st.data())
        def abort(self, data):
            rig.front.abort(self.requests.pop(data.draw(st.integers(0, len(self.requests) - 1)))[0])

        @invariant()
        def block_counts_balance(self):
            audit(rig)

        @invariant()
        def the_queue_holds_only_what_is_waiting(self):
            assert all(
                rig.table.state[entry.slot] == State.WAITING for entry in rig.scheduler._policy._waiting
            )

        def teardown(self):
            rig.run_dry()
            audit(rig)
            assert (
                rig.totals["blocks_used"]
                == rig.totals["window_blocks_used"]
                == rig.totals["states_used"]
                == 0
            )
            assert not rig.table.state.any()
            assert rig.front.slots.is_empty()
            for request, expected in self.requests:
                assert request.done
                assert fingerprint(request.result(0)) == fingerprint(expected)

    with ExitStack() as rigs:
        rig = rigs.enter_context(open_rig(folder, max_num_seqs=12, max_num_batched_tokens=11, **options))
        assert (rig.totals["window_blocks_total"] > 0) == ("window" in memory)
        assert rig.totals["states_total"] == (9 if memory == "states" else 0)
        cold = rigs.enter_context(open_rig(folder, enable_prefix_caching=False, speculation="off"))
        drafter = rigs.enter_context(erratic_drafter(rig))
        drafter.error_rate = 0.5  # With better drafts, sequences would end before they ran short of memory.
        # The largest search is seldom drawn. An engine that is too cramped for it must fail here every time.
        rig.generate([PREFIXES[0] + [3] * 5], SamplingParams(n=4, use_beam_search=True, max_tokens=14))
        examples = 120 if "window" in memory else 200
        run_state_machine_as_test(
            Machine, settings=settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate])
        )
        # These show that the examples were cramped.
        assert rig.totals["preemptions"] > (20 if memory == "blocks" else 6)
        assert rig.totals["tokens_drafted"] > rig.totals["tokens_accepted"] > 50
        assert rig.totals["prefix_cache_hits"] > (1000 if memory == "blocks" else 300)


def test_a_long_prompt_is_chunked_beside_decodes_under_the_budget(tiny):
    short, long = oracle.random_prompts([3, 100])
    with open_rig(tiny, max_num_batched_tokens=16, speculation="off") as rig:
        rig.submit([short], SamplingParams(max_tokens=40, ignore_eos=True))
        rig.step(3)
        rig.submit([long], SamplingParams(max_tokens=1))
        rig.run_dry()
        steps = rig.front.ports.counters.flight[1 : rig.totals["steps"] + 1]
    assert steps["tokens"].max() == 16
    assert len(steps) == 40, "the decoding sequence was in every step"
    assert steps["tokens"].sum() == 3 + 39 + 100


def steps_until(rig, condition):
    for count in range(1000):
        if condition():
            return count
        rig.step()
    raise AssertionError("it never came about")


@pytest.mark.parametrize(
    "fields", [{}, {"n": 3}, {"n": 2, "use_beam_search": True}, {"prompt_logprobs": 1}], ids=str
)
def test_a_short_prompt_waits_for_neither_a_long_prefill_nor_one_queued_before_it(tiny, fields):
    *long, short = oracle.random_prompts([500, 500, 6])
    one_token = SamplingParams(max_tokens=1, logprobs=1, seed=0)
    params = SamplingParams(max_tokens=1, logprobs=1, seed=0, **fields)
    with open_rig(tiny, max_num_batched_tokens=64) as rig:
        requests = [rig.submit([prompt], one_token) for prompt in long]
        rig.step(2)
        requests.append(rig.submit([short], params))
        assert steps_until(rig, lambda: requests[2].done) <= 3
        assert not requests[0].done
        rig.run_dry()
        rig.front.ports.control.cache_resets += 1
        for request, prompt in zip(requests, [*long, short], strict=True):
            assert fingerprint(request.result(0)) == fingerprint(rig.generate([prompt], request.params)[0])


def test_a_prompt_is_short_if_most_of_it_is_cached_and_waits_for_a_prefix_that_is_being_computed(tiny):
    chat, long = oracle.random_prompts([400, 500])
    params = SamplingParams(max_tokens=1)
    with open_rig(tiny, max_num_batched_tokens=64) as rig:
        rig.generate([chat], params)
        rig.submit([long], params)
        rig.step()
        next_turn, sibling = (rig.submit([[*start, 5, 6, 7]], params) for start in (chat, long[:160]))
        assert steps_until(rig, lambda: next_turn.done) <= 2
        rig.run_dry()
    assert sibling.result(0).cached_tokens == 160


@pytest.mark.parametrize(
    "fields",
    [{"max_tokens": 1}, {"max_tokens": 200}, {"max_tokens": 60, "n": 8, "use_beam_search": True}],
    ids=str,
)
def test_short_prompts_that_keep_coming_leave_a_long_prefill_its_share(tiny, fields):
    with open_rig(tiny, max_num_batched_tokens=64) as rig:
        long = rig.submit(oracle.random_prompts([480]), SamplingParams(max_tokens=1))
        for number in range(480 // 16):  # That is a quarter of each step.
            rig.submit(
                oracle.random_prompts([2] * 20, seed=number), SamplingParams(ignore_eos=True, **fields)
            )
            rig.step()
        rig.step(2)
        assert long.done


def test_a_search_that_is_too_wide_to_overtake_does_not_hold_up_the_prompts_behind_it(tiny):
    long, for_beams, short = oracle.random_prompts([500, 3, 6])
    with open_rig(tiny, max_num_batched_tokens=64) as rig:
        rig.submit([long], SamplingParams(max_tokens=1))
        rig.step()
        rig.submit([for_beams], SamplingParams(n=50, use_beam_search=True))
        request = rig.submit([short], SamplingParams(max_tokens=1))
        assert steps_until(rig, lambda: request.done) <= 2


def test_the_front_asks_for_a_core_only_in_a_burst_and_not_for_long(tiny):
    with open_rig(tiny) as rig:
        control = rig.front.ports.control
        rig.submit([[5]], SamplingParams())
        rig.front.run_once()
        assert control.front_behind_until == 0
        rig.submit([[5]], SamplingParams())
        time.sleep(0.1)
        for _ in range(5):
            rig.submit([[5]], SamplingParams())
        began = time.monotonic_ns()
        rig.front.run_once()
        assert began < control.front_behind_until <= time.monotonic_ns() + 50_000_000


def test_a_step_goes_on_without_the_thread_whose_core_is_lent(tiny):
    prompts = oracle.random_prompts([40] * 8)
    params = SamplingParams(max_tokens=20, logprobs=1, seed=0)
    with open_rig(tiny, threads=2, enable_prefix_caching=False) as rig:
        expected = rig.generate(prompts, params)
        rig.front.ports.control.front_behind_until = time.monotonic_ns() + 500_000_000
        assert list(map(fingerprint, rig.generate(prompts, params))) == list(map(fingerprint, expected))


def test_a_less_urgent_prompt_does_not_overtake_and_a_more_urgent_one_does_however_long(tiny):
    prompts = oracle.random_prompts([500, 4, 300])
    with open_rig(tiny, max_num_batched_tokens=64) as rig:
        leader = rig.submit(prompts[:1], SamplingParams(max_tokens=1))
        rig.step()
        patient = rig.submit(prompts[1:2], SamplingParams(max_tokens=1, priority=1))
        urgent = rig.submit(prompts[2:], SamplingParams(max_tokens=1, priority=-1))
        steps_until(rig, lambda: urgent.done)
        assert not leader.done and not patient.done


@pytest.mark.parametrize(("streaming", "largest_step"), [(True, range(20, 40)), (False, range(150, 257))])
def test_prefill_is_kept_small_beside_a_stream_and_only_then(tiny, streaming, largest_step):
    with open_rig(tiny, max_num_batched_tokens=256, speculation="off") as rig:
        rig.submit([[5, 6]], SamplingParams(max_tokens=100, ignore_eos=True), streaming=streaming)
        rig.step(3)
        rig.submit(oracle.random_prompts([500]), SamplingParams(max_tokens=1))
        rig.run_dry()
        steps = rig.front.ports.counters.flight[1 : rig.totals["steps"] + 1]
    assert len(steps) == 100, "the decoding sequence was in every step"
    assert steps["tokens"].max() in largest_step


@given(start=st.integers(0, 10**6), count=st.integers(1, 10**4), attention=st.floats(0, 0.01))
def test_a_chunk_is_as_long_as_its_work_affords(start, count, attention):
    work = sum(1 + attention * (position + 0.5) for position in range(start, start + count))
    assert budget.work_of.py_func(start, count, attention) == pytest.approx(work)
    assert budget.positions_for.py_func(work * (1 - 1e-9), start, attention) == count


def test_the_next_step_is_planned_before_the_last_has_run(tiny):
    with open_rig(tiny) as rig:
        rig.submit([[5, 6, 7]], SamplingParams(max_tokens=9))
        rig.turns["scheduler"]()
        assert (rig.table.computed[0], rig.table.known[0], rig.table.planned[0]) == (0, 3, 4)


def test_a_lower_priority_number_goes_first(tiny):
    with open_rig(tiny, max_num_seqs=1) as rig:
        requests = [rig.submit([[5]], SamplingParams(max_tokens=3, priority=each)) for each in (5, 3, -1, 3)]
        order = []
        while len(order) < 4:
            rig.step()
            order += [
                number for number, request in enumerate(requests) if request.done and number not in order
            ]
    assert order == [0, 2, 1, 3]


@pytest.mark.parametrize("big", [{}, {"n": 8, "use_beam_search": True}])
def test_a_stream_of_small_requests_starves_no_long_prompt_or_wide_search(tiny, big):
    small = SamplingParams(max_tokens=6, ignore_eos=True)
    with open_rig(tiny, **cramped(24, max_num_seqs=8)) as rig:
        for number in range(60):
            rig.submit(oracle.random_prompts([9], seed=number), small)
            if number == 10:
                request = rig.submit(
                    oracle.random_prompts([60 if big else 88]), SamplingParams(max_tokens=4, **big)
                )
            rig.step()
        assert request.done


def test_an_urgent_request_gets_past_a_shared_prefill_whose_samples_it_has_overtaken(tiny):
    with open_rig(tiny, max_num_seqs=1) as rig:
        requests = [rig.submit([[5, 6, 7]], SamplingParams(n=3, seed=0, priority=each)) for each in (1, 0)]
        rig.run_dry()
    assert all(request.done for request in requests)
    assert fingerprint(requests[0].result(0)) == fingerprint(requests[1].result(0))


def test_requests_aborted_behind_one_that_waits_for_blocks_leave_the_queue(tiny):
    running, blocked = oracle.random_prompts([60, 80])
    with open_rig(tiny, **cramped(24, max_num_seqs=8)) as rig:
        rig.submit([running], SamplingParams(max_tokens=30, ignore_eos=True))
        head = rig.submit([blocked], SamplingParams(max_tokens=1, ignore_eos=True))
        for number in range(20):
            request = rig.submit([[5, 6]], SamplingParams(n=2, use_beam_search=number % 2 == 0))
            rig.turns["scheduler"]()
            assert len(rig.scheduler._policy._waiting) > 1
            rig.front.abort(request)
            rig.step()
            assert len(rig.scheduler._policy._waiting) == 1
        rig.run_dry()
    assert head.result(0).outputs[0].finish_reason == "length"
