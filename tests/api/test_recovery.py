"""Actors die, and requests go on as if they had not."""

import os
import shutil
import signal
import time

import pytest
import trio

import ringmill
from ringmill import EngineError, SamplingParams
from support import oracle, plugins
from support.live import fingerprint, until
from support.marks import exhaustive_except

pytestmark = pytest.mark.slow

ACTORS = ("scheduler", "executor", "detokenizer")


def pid_of(engine, actor):
    return int(engine.front.ports.counters.actors["pid"][1 + ACTORS.index(actor)])


def restarts(engine):
    return engine.front.ports.counters.totals["restarts"][0]


@pytest.mark.parametrize("actor", exhaustive_except(["executor"], ACTORS))
async def test_a_death_at_any_moment_changes_no_output(tiny, llm, tokenizer, tmp_path, actor):
    gate = tmp_path / "gate"
    split, stopped = (tokenizer.encode(text).ids for text in ("ab 🦩 c", "abcd q-r-s t"))
    assert tokenizer.decode(split[:5]).endswith("\ufffd")
    assert tokenizer.decode(stopped[:7]).endswith("q-")
    long, short = oracle.random_prompts([300, 6])
    busy = {"seed": 1, "logprobs": 3, "frequency_penalty": 0.5, "ignore_eos": True, "max_tokens": 30}
    cases = {
        "in decode": (short, 5, busy | {"n": 2, "prompt_logprobs": 1}, {}),
        "in a character": (short, 5, {}, {"script": split}),
        "in a stop string": (short, 7, {"stop": "q-r-s", "max_tokens": 30}, {"script": stopped}),
        "under a grammar": (short, 5, busy | {"structured_outputs": {"regex": "([a-f][0-9]){9}"}}, {}),
        "in a search": (short, 5, busy | {"n": 3, "use_beam_search": True}, {}),
        "in prefill": (long, None, busy | {"prompt_logprobs": 2}, {}),
    }
    async with ringmill.open_engine(tiny, logits_processors=plugins.ALL, max_num_batched_tokens=32) as engine:
        table = engine.front.ports.table
        streams = {}
        texts = dict.fromkeys(cases, "")

        async def read(name):
            prompt, at, fields, args = cases[name]
            args = args | {"gate": {"at": at, "path": str(gate)}}
            async with engine.stream(prompt, SamplingParams(**fields, extra_args=args)) as streams[name]:
                async for chunk in streams[name]:
                    if chunk.index == 0:
                        texts[name] += chunk.text

        # A gate holds the whole step, so each moment is reached by a request of its own.
        for names in (
            ["in decode"],
            ["in a character"],
            ["in a stop string"],
            ["under a grammar"],
            ["in a search", "in prefill"],
        ):
            await until(engine.front.slots.is_empty)
            gate.touch()
            before = restarts(engine)
            at = cases[names[0]][1]
            async with trio.open_nursery() as nursery:
                for name in names:
                    nursery.start_soon(read, name)
                    await until(lambda: engine.front.slots.assigned)
                await until(lambda at=at: (table.known[table.state > 0] == len(short) + at).any())
                await trio.sleep(0.05)
                if "in prefill" in names:
                    assert table.computed[table.state > 0].max() < len(long) - 1
                os.kill(pid_of(engine, actor), signal.SIGKILL)
                await until(lambda before=before: restarts(engine) > before)
                assert engine.front.status == "restarting"
                gate.unlink()
        await until(engine.front.slots.is_empty)
        assert engine.front.ports.counters.totals["blocks_used"] == 0
    for name, (prompt, _, fields, args) in cases.items():
        (expected,) = llm.generate(prompt, SamplingParams(**fields, extra_args=args))
        assert fingerprint(streams[name].result()) == fingerprint(expected), name
        assert texts[name] == expected.outputs[0].text, name


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma4"])
async def test_states_and_windows_are_computed_again_after_a_death(checkpoint, tmp_path, variant):
    gate = tmp_path / "gate"
    (prompt,) = oracle.random_prompts([50])
    args = {"gate": {"at": 35, "path": str(gate)}}
    params = SamplingParams(seed=1, n=2, max_tokens=60, logprobs=3, ignore_eos=True, extra_args=args)
    async with ringmill.open_engine(checkpoint(variant), logits_processors=plugins.ALL, threads=1) as engine:
        expected = await engine.generate(prompt, params)
        gate.touch()
        table = engine.front.ports.table
        async with engine.stream(prompt, params) as chunks:
            await until(lambda: (table.known[table.state > 0] == 50 + 35).any())
            os.kill(pid_of(engine, "executor"), signal.SIGKILL)
            await until(lambda: restarts(engine) == 1)
            gate.unlink()
            async for _ in chunks:
                pass
    assert fingerprint(chunks.result()) == fingerprint(expected)


async def test_a_draft_model_outlives_its_files_an_update_and_a_death(tiny, llm, tmp_path):
    draft = shutil.copytree(tiny, tmp_path / "draft")
    params = SamplingParams(seed=1, max_tokens=400, logprobs=3, ignore_eos=True)
    async with ringmill.open_engine(tiny, draft_model=draft, threads=1) as engine:
        shutil.rmtree(draft)
        await engine.update_weights(tiny)
        async with engine.stream("the", params) as chunks:
            await anext(chunks)
            os.kill(pid_of(engine, "executor"), signal.SIGKILL)
            await until(lambda: restarts(engine) == 1)
            async for _ in chunks:
                pass
        again = await engine.generate("the", params)
        assert restarts(engine) == 1, "the new executor could load both models"
    assert fingerprint(chunks.result()) == fingerprint(again) == fingerprint(llm.generate("the", params)[0])


async def test_a_stalled_actor_is_replaced_but_a_blocked_host_or_a_long_job_is_no_stall(tiny, llm):
    params = SamplingParams(seed=1, n=200, max_tokens=200, logprobs=20, ignore_eos=True)
    async with ringmill.open_engine(tiny, stall_timeout=3) as engine:
        async with engine.stream("the", params) as chunks:
            time.sleep(5)  # the rings fill, and the actors wait
            async for _ in chunks:
                pass
        assert restarts(engine) == 0
        os.kill(pid_of(engine, "detokenizer"), signal.SIGSTOP)
        assert fingerprint(await engine.generate("the", params)) == fingerprint(chunks.result())
        assert restarts(engine) == 1


async def test_a_request_that_keeps_killing_the_engine_fails_and_its_neighbours_do_not(tiny, llm):
    prompts = oracle.random_prompts([4] * 6)
    params = SamplingParams(seed=0, max_tokens=60, ignore_eos=True)
    results = {}
    async with (
        ringmill.open_engine(tiny, logits_processors=[plugins.Crash], max_num_batched_tokens=64) as engine,
        trio.open_nursery() as nursery,
    ):

        async def neighbour(number):
            results[number] = await engine.generate(prompts[number], params)

        for number in range(6):
            nursery.start_soon(neighbour, number)
        with pytest.raises(
            EngineError, match=r"(?s)each time that it ran this request.*a last word from the plugin"
        ):
            # Its short prompt gets somewhere in every life, which must not excuse the long one.
            await engine.generate_batch(
                [[5], [6] * 400], SamplingParams(max_tokens=100, ignore_eos=True, extra_args={"crash": 400})
            )
        assert restarts(engine) == 4
    assert [fingerprint(results[number]) for number in range(6)] == list(
        map(fingerprint, llm.generate(prompts, params))
    )


async def test_past_the_budget_every_caller_gets_the_traceback(tiny):
    async with ringmill.open_engine(tiny, logits_processors=[plugins.Crash], max_restarts=1) as engine:
        for params in (SamplingParams(extra_args={"crash": 0}), SamplingParams()):
            with pytest.raises(EngineError, match=r"(?s)gave up after 1 restarts.*Traceback.*a last word"):
                await engine.generate("the", params)
