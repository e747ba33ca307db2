"""What is left of a call that is cancelled, and of an engine that is closed."""

import asyncio
import inspect
import os
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
import trio

import ringmill
from ringmill import EngineError, SamplingParams
from ringmill.front.open_requests import OpenRequests
from support import plugins
from support.live import until, wait_for

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, extra_args={"dawdle": 0.02})
HELLO = [{"role": "user", "content": "the wheel"}]
# Arguments for each call that needs any. They ask for as little as can be, which tempts an early return.
ARGUMENTS = {
    "generate": ["the"],
    "generate_batch": [["the"]],
    "stream": ["the"],
    "chat": [HELLO],
    "stream_chat": [HELLO],
    "score": ["the", []],
    "embed": [[]],
    "rerank": ["the", []],
    "classify": [[]],
    "prepare_pooling": ["embed", [], "texts", {}],
    "pool": ["embed", [], "texts", {}, False],
    "update_weights": [{}],
    "load_adapter": ["name", {}],
    "unload_adapter": ["name"],
    "prepare": [["the"], SamplingParams()],
    "drain": [0, "It is time."],
}


def calls_of(engine, arguments=ARGUMENTS):
    """Every public method, so that a new one is tested without being listed."""
    names = [name for name, _ in inspect.getmembers(type(engine), inspect.isfunction) if name[0] != "_"]
    assert {"generate", "abort_all", "reset_prefix_cache"} <= set(names)
    return [(getattr(engine, name), arguments.get(name, [])) for name in names if name != "close"]


async def make_call(method, arguments):
    made = method(*arguments)
    if inspect.isawaitable(made):
        await made
    elif hasattr(made, "__aenter__"):
        await made.__aenter__()
    elif hasattr(made, "__enter__"):
        made.__enter__()


@contextmanager
def users_files_stay_empty(folder):
    """Open enough files to take over every descriptor that the engine has given back."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(folder / str(number), "w")) for number in range(64)]
        yield
        assert [file.name for file in files if os.path.getsize(file.name)] == []


async def test_every_call_on_a_closed_trio_engine_raises_and_writes_nothing(tiny, tmp_path):
    async with ringmill.open_engine(tiny) as engine:
        request = await engine.prepare(["the"], SamplingParams())
    taking_it = {name: [request] for name in ("running", "complete", "pool")}
    with users_files_stay_empty(tmp_path):
        for method, arguments in calls_of(engine, ARGUMENTS | taking_it):
            with pytest.raises(EngineError, match="closed"):
                await make_call(method, arguments)


def test_every_call_on_a_closed_asyncio_or_blocking_engine_raises(tiny):
    async def main():
        async with ringmill.aio.open_engine(tiny) as engine:
            pass
        with ringmill.LLM(tiny) as llm:
            pass
        for method, arguments in (*calls_of(engine), *calls_of(llm)):
            with pytest.raises(EngineError, match="closed"):
                await make_call(method, arguments)
        llm.close()  # Closing again is harmless, as it is for a file.

    asyncio.run(main())


async def test_a_call_that_outlives_its_engine_writes_nothing(tiny, tmp_path):
    may_go_on = threading.Event()
    copying = []

    def slow_tensors():
        copying.append(True)
        may_go_on.wait(180)
        yield "model.norm.weight", engine.model.tensors["model.norm.weight"].read().view("float16")

    async def update():
        with pytest.raises(EngineError, match="closed"):
            await engine.update_weights(slow_tensors())

    with ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            async with ringmill.open_engine(tiny) as engine:
                nursery.start_soon(update)
                await until(lambda: copying)
            stack.enter_context(users_files_stay_empty(tmp_path))
            may_go_on.set()


@pytest.fixture
def slow_aborts(monkeypatch):
    """A caller that does not wait for the abort then surely gets ahead of it."""
    abort = OpenRequests.abort

    def slowly(*arguments):
        time.sleep(0.2)
        abort(*arguments)

    monkeypatch.setattr(OpenRequests, "abort", slowly)


def test_under_asyncio_the_work_is_aborted_by_the_time_that_control_returns(tiny, slow_aborts):
    async def main():
        async with ringmill.aio.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine:
            async with engine.stream("the", ENDLESS) as chunks:
                await anext(chunks)
            assert chunks.result().outputs[0].finish_reason == "abort"

            with pytest.raises(KeyError):
                async with engine.stream_chat(HELLO, ENDLESS) as chunks:
                    raise KeyError
            assert chunks.result().outputs[0].finish_reason == "abort"

            task = asyncio.create_task(engine.generate("the", ENDLESS))
            await asyncio.to_thread(wait_for, lambda: engine._inner.open_request_count)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert engine._inner.open_request_count == 0

    asyncio.run(main())


def test_a_task_that_is_cancelled_again_and_again_still_waits_for_the_abort(tiny, slow_aborts):
    """That is how anyio cancels, and so Starlette and FastAPI when a client leaves."""

    async def read(engine):
        async with engine.stream("the", ENDLESS) as chunks:
            async for _ in chunks:
                pass

    async def main():
        async with ringmill.aio.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine:
            for work in (read, lambda engine: engine.generate("the", ENDLESS)):
                task = asyncio.create_task(work(engine))
                await asyncio.to_thread(wait_for, lambda: engine._inner.open_request_count)
                while task.cancel():
                    await asyncio.sleep(0)
                assert task.cancelled()
                assert engine._inner.open_request_count == 0

    asyncio.run(main())


def test_a_coroutine_that_is_closed_while_it_enters_a_stream_aborts_the_request(tiny):
    async def main():
        async with ringmill.aio.open_engine(tiny) as engine:
            await engine.pause()  # A request that is left behind then stays open.
            entering = engine.stream("the").__aenter__()
            entering.send(None)
            wait_for(lambda: engine._inner.open_request_count)
            entering.close()
            wait_for(lambda: engine._inner.open_request_count == 0)

    asyncio.run(main())


def test_an_interrupted_blocking_call_has_aborted_its_work(llm, slow_aborts):
    def interrupt_once_it_runs():
        if llm._engine.open_request_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm._call(lambda: llm._engine.generate("the", ENDLESS), tick=interrupt_once_it_runs)
    assert llm._engine.open_request_count == 0


def test_a_timeout_does_not_wait_for_weights_that_are_still_being_read(tiny):
    may_go_on = threading.Event()
    went_on = []

    def stalled_tensors():
        went_on.append(may_go_on.wait(20))
        yield from ()

    async def main():
        async with ringmill.aio.open_engine(tiny) as engine:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.update_weights(stalled_tensors()), 0.2)
            assert went_on == []
            may_go_on.set()
            assert (await engine.generate("the")).outputs[0].weight_version == 0

    asyncio.run(main())


def test_a_stream_that_is_abandoned_inside_a_generator_closes_quietly(tiny, caplog):
    abandoned = []

    async def main():
        async with ringmill.aio.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine:

            async def chunks():
                async with engine.stream("the", ENDLESS) as stream:
                    async for chunk in stream:
                        yield chunk

            abandoned.extend(chunks() for _ in range(3))
            for generator in abandoned:
                await anext(generator)

    asyncio.run(main())
    assert [generator.ag_frame for generator in abandoned] == [None] * 3, "asyncio closed them"
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


async def test_draining_finishes_short_requests_cuts_long_ones_and_refuses_new_ones(tiny):
    async with ringmill.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine:
        async with engine.stream("the", SamplingParams(max_tokens=3, ignore_eos=True)) as short:
            assert (engine.status, engine.open_request_count) == ("ok", 1)
            await engine.drain(180, "It is time.")
        assert short.result().outputs[0].finish_reason == "length"
        assert (engine.status, engine.statistics().counters["finished_length"]) == ("stopping", 1)
        await engine.wait_until_stopped()
        with pytest.raises(EngineError, match="It is time"):
            await engine.generate("the")
    async with (
        ringmill.open_engine(tiny, logits_processors=[plugins.Dawdle]) as engine,
        engine.stream("the", ENDLESS) as long,
    ):
        await engine.drain(0, "It is time.")
        with pytest.raises(EngineError, match="It is time"):
            [chunk async for chunk in long]
