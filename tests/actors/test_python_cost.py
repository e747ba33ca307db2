"""Invariant 1 and the GC policy, by counts and never by time."""

import gc
import json
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import trio
from triton.runtime.interpreter import InterpretedFunction

from ringmill import LLM, SamplingParams
from ringmill.actors import gc_policy
from ringmill.actors.executor import actor as executor
from ringmill.actors.gc_policy import GcPolicy
from ringmill.shm.counters import Counters, Recorder
from ringmill.shm.segment import Segment
from ringmill.web.openai.service import Service
from support import oracle, plugins
from support.adapters import save_adapter
from support.checkpoints import save_checkpoint
from support.drafters import free_drafts
from support.live import figures
from support.rig import open_rig

# What the front may spend on telling one stream of new tokens.
LINES_FOR_AN_EVENT = 30
FEW = 32  # A smaller batch gets drafts, whose own lines could hide a growth.
BUSY = {
    "temperature": 1,
    "top_k": 50,
    "top_p": 0.9,
    "logprobs": 20,
    "repetition_penalty": 1.1,
    "ignore_eos": True,
}


@contextmanager
def traced(on_line):
    def trace(frame, event, argument):
        if event == "line":
            on_line()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def count_lines(turn):
    lines = []
    with traced(lambda: lines.append(None)):
        turn()
    return len(lines)


def peak_objects(turn):
    """The most container objects alive during the turn, beyond those before it."""
    gc.collect(0)
    ballast = [[] for _ in range(1000)]  # the count stops at zero, and lists come from a free list first
    counts = [gc.get_count()[0]]
    with traced(lambda: counts.append(gc.get_count()[0])):
        turn()
    del ballast
    return max(counts) - counts[0]


def cost_of_a_step(rig, measure, steps=8, between_steps=lambda: None):
    """For each actor, the median over a few steps, which leaves out the ones where a ring wraps."""
    costs = []
    for _ in range(steps):
        between_steps()
        costs.append({actor: measure(turn) for actor, turn in rig.turns.items()})
    return {actor: int(np.median([cost[actor] for cost in costs])) for actor in rig.turns}


def steady_decode_cost(folder, batch, measure, *, streaming=False, read=False):
    # Lengths differ by one, so some sequence fills a block at every step; and the pool is small and full
    # of cached blocks, so each new block means an eviction.
    blocks = 12 * batch
    options = {"block_size": 4, "kv_cache_memory_bytes": blocks * 4 * 384, "logits_processors": plugins.ALL}
    # Beside streams, prefill is paced. So every prompt has to be in the first step.
    with open_rig(folder, max_num_batched_tokens=12 * batch, **options) as rig:
        rig.generate(
            oracle.random_prompts([48] * batch, seed=1), SamplingParams(max_tokens=0, prompt_logprobs=0)
        )
        prompts = oracle.random_prompts([8 + number % 4 for number in range(batch)])
        params = SamplingParams(max_tokens=30, stop="never said", **BUSY)
        request = rig.submit(prompts, params, streaming=streaming)
        rig.step(8)

        def read_the_streams():
            if read:
                assert len(trio.run(request.take_chunks)) == batch

        before = rig.totals["tokens_generated"]
        cached = rig.totals["blocks_cached"]
        gc.disable()
        try:
            cost = cost_of_a_step(rig, measure, between_steps=read_the_streams)
        finally:
            gc.enable()
        assert rig.totals["tokens_generated"] - before == 8 * batch
        assert rig.totals["blocks_cached"] < cached
        return cost


def test_python_lines_in_a_decode_step_do_not_grow_with_the_batch(tiny):
    few, many = (steady_decode_cost(tiny, batch, count_lines) for batch in (FEW, 512))
    assert min(few.values()) > 10
    assert all(many[actor] <= few[actor] for actor in few), (few, many)


@pytest.mark.slow
def test_python_lines_in_a_step_of_the_triton_backend_do_not_grow_with_the_batch(
    checkpoint, tmp_path, monkeypatch
):
    """Kernels do nothing here, since the interpreter would run their every line as Python."""
    folder = checkpoint("qwen3.5-moe")
    adapters = {name: save_adapter(folder, tmp_path / name, r=2) for name in "abc"}
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    options = {"backend": "triton", "dtype": "float32", "enforce_eager": True, "max_model_len": 100}
    lines = []
    for count, names in ((FEW, "a"), (3 * FEW, "abc")):
        with open_rig(folder, **options, lora_modules=adapters) as rig:
            for name in names:
                params = SamplingParams(max_tokens=50, adapter=name, **BUSY)
                rig.submit(oracle.random_prompts([2] * (count // len(names))), params)
            rig.step(4)
            lines.append(cost_of_a_step(rig, count_lines)["executor"])
            assert rig.front.ports.counters.flight["tokens"][8] == count
    assert lines[0] >= lines[1] > 0


def test_python_lines_in_a_step_do_not_grow_with_the_number_of_adapters(tiny, tmp_path):
    adapters = {str(seed): save_adapter(tiny, tmp_path / str(seed), seed, r=1 + seed) for seed in range(8)}
    with open_rig(tiny, lora_modules=adapters) as rig:

        def cost(count):
            for number, prompt in enumerate(oracle.random_prompts([8] * FEW)):
                rig.submit([prompt], SamplingParams(max_tokens=30, adapter=str(number % count), **BUSY))
            rig.step(8)
            lines = cost_of_a_step(rig, count_lines)
            rig.run_dry()
            return lines

        few, many = cost(1), cost(8)
    assert few == many


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "gemma4"])
def test_states_snapshots_and_windows_add_no_python_for_each_sequence(checkpoint, variant):
    def cost(batch):
        """Lengths differ by one, so at every step some sequences take a snapshot or give back a block."""
        with open_rig(checkpoint(variant), block_size=4, max_num_batched_tokens=32 * batch) as rig:
            prompts = oracle.random_prompts([24 + number % 4 for number in range(batch)])
            rig.submit(prompts, SamplingParams(max_tokens=30, **BUSY))
            rig.step(8)
            before = rig.totals["tokens_generated"]
            lines = cost_of_a_step(rig, count_lines)
            assert rig.totals["tokens_generated"] - before == 8 * batch
            assert rig.totals["states_cached"] + rig.totals["window_blocks_cached"] >= batch
            return lines

    few, many = cost(FEW), cost(256)
    assert all(many[actor] <= few[actor] for actor in few), (few, many)


@pytest.mark.parametrize("variant", ["llama", "qwen3.5-moe"])
def test_python_lines_grow_with_neither_the_batch_nor_the_length_of_drafts(checkpoint, variant):
    def cost(batch, most_positions):
        """Each reply repeats one token, so that look-up drafts as many as there is room for."""
        params = SamplingParams(max_tokens=400, allowed_token_ids=[7], stop="never said", **BUSY)
        with open_rig(checkpoint(variant), max_num_batched_tokens=most_positions) as rig, free_drafts(rig):
            rig.submit([[7, 7]] * batch, params)
            rig.step(8)
            before = rig.totals["tokens_accepted"]
            lines = cost_of_a_step(rig, count_lines)
            assert rig.totals["tokens_accepted"] - before == 8 * (most_positions - batch)
            return lines

    least = cost(1, 2)
    for more in (cost(1, 16), cost(20, 64)):
        assert all(more[actor] <= least[actor] for actor in least), (least, more)


@pytest.mark.parametrize("measure", [count_lines, peak_objects])
def test_streams_cost_python_only_in_the_front_and_only_for_each_event(tiny, measure):
    few, many = (steady_decode_cost(tiny, batch, measure, streaming=True, read=True) for batch in (FEW, 512))
    assert all(many[actor] <= few[actor] for actor in ("scheduler", "executor", "detokenizer")), (few, many)
    for_each_event = (many["front"] - few["front"]) / (512 - FEW)
    if measure is count_lines:
        assert 0 < for_each_event <= LINES_FOR_AN_EVENT
    else:
        assert for_each_event < 0.5  # An object for each would make it 1. Free lists blur the count a little.


def test_streams_that_are_not_being_read_cost_no_python(tiny):
    few, many = (steady_decode_cost(tiny, batch, count_lines, streaming=True) for batch in (FEW, 512))
    assert all(many[actor] <= few[actor] for actor in few), (few, many)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("completions", {"prompt": [5], "logprobs": 5}),
        ("chat", {"messages": [{"role": "user", "content": "the"}], "logprobs": True, "top_logprobs": 5}),
    ],
)
def test_a_server_sent_event_costs_the_same_however_many_tokens_it_has(tiny, tokenizer, route, fields):
    # Each of these has text, so that no event is cheaper for being empty.
    letters = [tokenizer.token_to_id(letter) for letter in "abc"]
    body = fields | {"stream": True, "max_tokens": 99, "allowed_token_ids": letters, "return_token_ids": True}
    with open_rig(tiny, speculation="off") as rig:
        reply = trio.run(getattr(Service(rig.engine), route), json.dumps(body).encode())
        rig.front.submit(reply.request)

        def lines_for_an_event_of(steps):
            for _ in range(steps):
                for actor in ("scheduler", "executor", "detokenizer"):
                    rig.turns[actor]()
            events = []

            def deliver_and_encode():
                rig.turns["front"]()
                chunk = reply.request._take_chunk(reply.request.prompts[0].samples[0])
                events.append(reply._chunk_events(chunk))

            lines = count_lines(deliver_and_encode)
            (choice,) = json.loads(events[0].rpartition(b"data: ")[2])["choices"]
            return lines, len(choice["token_ids"])

        lines_for_an_event_of(3)  # The first event opens the stream.
        lines, tokens = lines_for_an_event_of(1)
        assert tokens == 1
        assert lines_for_an_event_of(40) == (lines, 40)


def test_python_lines_in_a_beam_step_do_not_grow_with_the_width(tiny):
    def cost(width):
        with open_rig(tiny) as rig:
            params = SamplingParams(n=width, use_beam_search=True, max_tokens=20, ignore_eos=True, logprobs=2)
            rig.submit(oracle.random_prompts([40]), params)
            rig.step(4)
            before = rig.totals["tokens_computed"]
            measured = cost_of_a_step(rig, count_lines)
            assert rig.totals["tokens_computed"] - before == 8 * width
            return measured

    few = cost(4)
    many = cost(512)
    assert all(many[actor] <= few[actor] for actor in few), (few, many)


def assert_no_more_objects_at_512_than_at_few(folder):
    few, many = (steady_decode_cost(folder, batch, peak_objects) for batch in (FEW, 512))
    assert all(many[actor] <= few[actor] for actor in few), f"objects grew: {few}, {many}"


def test_objects_alive_within_a_step_do_not_grow_with_the_batch(tiny):
    assert_no_more_objects_at_512_than_at_few(tiny)


def test_that_check_fails_when_a_list_is_made_for_each_sequence(tiny, monkeypatch):
    gather = executor.gather_results

    def wasteful(space, plan, outcomes):
        lists = [[slot] for slot in plan["slot"]]
        gather(space, plan[: len(lists)], outcomes)

    monkeypatch.setattr(executor, "gather_results", wasteful)
    with pytest.raises(AssertionError, match="objects grew"):
        assert_no_more_objects_at_512_than_at_few(tiny)


@pytest.fixture(scope="module")
def tiniest(tmp_path_factory):
    """For a million tokens, when only the Python around the model matters."""
    shape = {"hidden_size": 12, "intermediate_size": 12, "num_attention_heads": 1, "num_key_value_heads": 1}
    return save_checkpoint(tmp_path_factory.mktemp("tiniest"), num_hidden_layers=1, **shape)


@pytest.mark.slow
def test_thousands_of_steps_at_batch_512_run_no_collection(tiniest):
    prompts = oracle.random_prompts([4] * 512)
    params = SamplingParams(max_tokens=110, logprobs=5, ignore_eos=True)
    with LLM(tiniest, logits_processors=plugins.ALL) as llm:
        llm.generate(prompts, params, progress=False)
        before = figures(llm)
        for _ in range(19):
            llm.generate(prompts, params, progress=False)
        after = figures(llm)
    assert after["counters"]["steps"] - before["counters"]["steps"] > 2000
    for name in ("scheduler", "executor", "detokenizer"):
        assert after["actors"][name]["gc_collections"] == before["actors"][name]["gc_collections"]


@pytest.mark.slow
def test_thousands_of_steps_at_batch_512_leave_no_objects_behind(tiniest):
    params = SamplingParams(max_tokens=210, logprobs=5, ignore_eos=True)
    with open_rig(tiniest, kv_cache_memory_bytes="128MiB") as rig:
        rig.generate(oracle.random_prompts([4] * 512), params)
        gc.collect()
        gc.disable()
        try:
            before = len(gc.get_objects())
            for _ in range(10):
                rig.generate(oracle.random_prompts([4] * 512), params)
            assert len(gc.get_objects()) <= before + 10
        finally:
            gc.enable()
        assert rig.totals["steps"] > 2000


def test_a_host_program_keeps_its_own_gc_settings(llm):
    llm.generate("the", progress=False)
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0
    assert figures(llm)["actors"]["front"]["gc_collections"] == 0


def test_without_idleness_collection_is_by_count_and_is_counted():
    segment = Segment.create(Counters.specs(), {})
    segment.close()
    recorder = Recorder(Counters.view(segment), "front")
    policy = GcPolicy(recorder)
    record = recorder.figures
    policy.start()
    try:
        assert not gc.isenabled()
        assert gc.get_freeze_count() > 0
        policy.collect_if_overdue()
        assert record["gc_collections"] == 0
        for _ in range(30_000):
            cycle = []
            cycle.append(cycle)
        assert policy.has_idle_work()
        policy.collect_if_overdue()
        assert gc.get_count()[0] < 100
    finally:
        policy.stop()
    assert record["gc_collections"] == 1
    assert record["gc_pause_max_ms"] > 0


@pytest.fixture
def policy():
    segment = Segment.create(Counters.specs(), {})
    segment.close()
    policy = GcPolicy(Recorder(Counters.view(segment), "front"))
    policy.start()
    yield policy
    policy.stop()


def test_an_idle_pass_waits_until_few_objects_are_held(policy):
    with policy.holding(20_000):
        assert gc.get_count()[1] == 1, "so many new objects are worth a young pass"
        assert not policy.has_idle_work()
    assert policy.has_idle_work()


def test_under_load_a_full_pass_comes_only_if_the_heap_has_grown(policy, monkeypatch):
    monkeypatch.setattr(gc_policy, "_YOUNG_PASSES_PER_FULL", 2)

    def full_passes_in_a_while():
        before = gc.get_stats()[2]["collections"]
        for _ in range(10):
            policy.collect_if_overdue(10_000)
        return gc.get_stats()[2]["collections"] - before

    assert [full_passes_in_a_while() for _ in range(2)] == [1, 0]
    ballast = [float(number) for number in range(sys.getallocatedblocks() // 2)]
    assert full_passes_in_a_while() == 1
    del ballast


def test_the_executors_work_for_a_step_that_pools_does_not_grow_with_its_texts(pooler):
    def lines_for(texts):
        rig.submit_pooling("embed", texts)
        rig.turns["scheduler"]()
        lines = count_lines(rig.turns["executor"])
        steps = rig.totals["steps"]
        rig.run_dry()
        assert rig.totals["steps"] == steps + 1
        return lines

    with open_rig(pooler("bert-every-mode")) as rig:
        assert lines_for([[5, 6]] * 100) <= lines_for([[5, 6]])
