"""The trio, asyncio and blocking APIs, with real processes."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import trio

import ringmill
from ringmill import EngineError, RequestError, SamplingParams
from ringmill.shm import layout
from support import oracle, plugins
from support.live import ENVIRONMENT, figures, fingerprint, wait_for

SEEDED = SamplingParams(seed=1, max_tokens=30, logprobs=2, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, extra_args={"dawdle": 0.02})
HELLO = [{"role": "user", "content": "the wheel"}]


def children():
    return {child.pid for child in psutil.Process().children()}


async def test_generate_stream_chat_and_cancellation_under_trio(tiny, llm):
    before = children()
    descriptors = psutil.Process().num_fds()
    async with ringmill.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine:
        assert len(children() - before) == 3
        async with engine.stream("the", ENDLESS) as chunks:
            await anext(chunks)
        assert chunks.result().outputs[0].finish_reason == "abort"
        with trio.move_on_after(0.1):
            await engine.generate("the", ENDLESS)
        with pytest.raises(RequestError, match="empty"):
            await engine.generate("")

        whole = await engine.generate("the", SEEDED)
        async with engine.stream("the", SEEDED) as chunks:
            pieces = [chunk async for chunk in chunks]
        assert "".join(piece.text for piece in pieces) == whole.outputs[0].text
        assert [value for piece in pieces for value in piece.logprobs.sampled] == list(
            whole.outputs[0].logprobs.sampled
        )
        assert fingerprint(await engine.chat(HELLO, SEEDED)) == fingerprint(llm.chat(HELLO, SEEDED)[0])
        totals = engine.front.ports.counters.totals[0]
        assert (totals["finished_abort"], totals["tokens_generated"] < 500) == (2, True)
    assert children() == before
    assert psutil.Process().num_fds() <= descriptors + 1, "the mapping lasts as long as the engine object"
    with pytest.raises(EngineError, match="closed"):
        await engine.generate("the")


async def test_the_callers_own_error_comes_out_as_it_is(tiny):
    with pytest.raises(KeyError):
        async with ringmill.open_engine(tiny):
            raise KeyError


def test_generate_stream_and_cancellation_under_asyncio(tiny, llm):
    async def main():
        async with ringmill.aio.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.generate("the", ENDLESS), 0.1)
            async with engine.stream("the", ENDLESS) as chunks:
                await anext(chunks)
            with pytest.raises(RequestError, match="empty"):
                async with engine.stream(""):
                    pass
            async with engine.stream("the", SEEDED) as chunks:
                text = "".join([chunk.text async for chunk in chunks])
            results = await asyncio.gather(*(engine.generate("the", SEEDED) for _ in range(20)))
            assert engine._inner.front.ports.counters.totals["finished_abort"] == 2
            return text, results

    before = children()
    text, results = asyncio.run(main())
    (expected,) = llm.generate("the", SEEDED)
    assert text == expected.outputs[0].text
    assert all(fingerprint(result) == fingerprint(expected) for result in results)
    assert children() == before


def test_ctrl_c_aborts_a_blocking_call_and_leaves_the_engine_usable(llm):
    def interrupt():
        wait_for(lambda: figures(llm)["sequences"])
        os.kill(os.getpid(), signal.SIGINT)

    wait_for(lambda: not figures(llm)["sequences"])  # One that an earlier test aborted may still be there.
    aborted = figures(llm)["counters"]["finished_abort"]
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["the"] * 2, ENDLESS)
    assert len(llm.generate("the", SEEDED)[0].outputs[0].token_ids) == 30
    assert figures(llm)["counters"]["finished_abort"] == aborted + 2


@pytest.mark.slow
def test_more_prompts_than_a_request_or_the_queue_may_hold(llm):
    prompts = [[number % 400] for number in range(5000)]
    for params in (SamplingParams(max_tokens=1), [SamplingParams(max_tokens=1) for _ in prompts]):
        assert [result.prompt_token_ids.tolist() for result in llm.generate(prompts, params)] == prompts


def test_a_script_needs_no_main_guard_no_close_and_no_torch(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import asyncio, sys, ringmill\n"
        f"llm = ringmill.LLM({str(tiny)!r})\n"
        "async def as_in_a_notebook(): return llm.generate(['a', 'b'])\n"
        "print(len(asyncio.run(as_in_a_notebook())), 'torch' in sys.modules)\n"
    )
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=ENVIRONMENT, check=True
    )
    assert done.stdout == "2 False\n"


def test_the_cpu_backend_runs_where_torch_is_not_installed(tiny, llm, tmp_path):
    # Python takes a None in sys.modules for a package that is not installed, in the actors too.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    fields = {"seed": 0, "n": 2, "logprobs": 2, "structured_outputs": {"regex": "[a-z]{9}"}}
    needing_torch = [{"backend": "torch"}, {"device": "cuda"}, {"logits_processors": ["support.plugins:Ban"]}]
    script = f"""
import ringmill
with ringmill.LLM({str(tiny)!r}) as llm:
    print(llm.generate("the", ringmill.SamplingParams(**{fields!r}))[0].outputs[1].text)
for options in {needing_torch!r}:
    try:
        ringmill.LLM({str(tiny)!r}, **options)
    except ringmill.StartupError as error:
        print(error)
"""
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(tmp_path), ENVIRONMENT["PYTHONPATH"]])}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    text, *refusals = done.stdout.splitlines() or [done.stderr]
    assert text == llm.generate("the", SamplingParams(**fields))[0].outputs[1].text
    assert ["torch, which is not installed" in refusal for refusal in refusals] == [True] * 3


def test_the_smallest_rings_do_not_deadlock(tiny, llm, monkeypatch):
    for name, ring in layout.RINGS.items():
        monkeypatch.setitem(layout.RINGS, name, ring._replace(capacity=1))
    prompts = oracle.random_prompts([5, 30, 17])
    common = {"n": 3, "seed": 0, "logprobs": 9, "prompt_logprobs": 2, "stop": "zz", "logit_bias": {399: 3}}
    params = [
        SamplingParams(**common, **more)
        for more in ({}, {"use_beam_search": True}, {"structured_outputs": {"regex": "[a-z ]+"}})
    ]
    with ringmill.LLM(tiny, max_num_seqs=4) as narrow:
        assert list(map(fingerprint, narrow.generate(prompts, params))) == list(
            map(fingerprint, llm.generate(prompts, params))
        )
        assert all(
            ring["stalls"]
            for ring in figures(narrow)["rings"]
            if ring["name"] in ("tokens", "output", "logprobs")
        )
