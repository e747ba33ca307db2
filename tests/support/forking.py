"""Programs that fork while they have an engine: python -m support.forking NAME MODEL."""

import asyncio
import gc
import os
import sys
import time
from contextlib import contextmanager

import trio

import ringmill
from ringmill import EngineError, SamplingParams

PARAMS = SamplingParams(max_tokens=200, seed=0, ignore_eos=True)
CHILDS_STATUS = 7


@contextmanager
def refused():
    try:
        yield
    except EngineError as error:
        assert "fork" in str(error), error
    else:
        raise AssertionError("the child was served")


def wait_for_child(pid):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == CHILDS_STATUS


async def fork_in_a_stream(open_engine, model):
    """The child leaves through every block and the event loop itself, while the parent's request runs."""
    async with open_engine(model, max_restarts=0) as engine:
        expected = (await engine.generate("the", PARAMS)).outputs[0].text
        async with engine.stream("the", PARAMS) as chunks:
            await anext(chunks)
            if (pid := os.fork()) == 0:
                with refused():
                    await anext(chunks)
                for call in (lambda: engine.generate("the"), engine.sleep, engine.abort_all):
                    with refused():
                        await call()
                sys.exit(CHILDS_STATUS)
            wait_for_child(pid)
            async for _ in chunks:
                pass
        assert chunks.result().outputs[0].text == expected
        # This needs the parent's pid in the segment, a thread's waking of the loop, and the actors.
        await engine.update_weights(model)
        assert (await engine.generate("the", PARAMS)).outputs[0].text == expected


def blocking(model):
    """One child opens an engine of its own. Another stays, until standard input ends."""
    llm = ringmill.LLM(model, max_restarts=0)
    expected = llm.generate("the", PARAMS)[0].outputs[0].text
    if (pid := os.fork()) == 0:
        llm.close()
        del llm
        gc.collect()
        with ringmill.LLM(model) as own:
            assert own.generate("the", PARAMS)[0].outputs[0].text == expected
        sys.exit(CHILDS_STATUS)
    wait_for_child(pid)
    llm.update_weights(model)
    assert llm.generate("the", PARAMS)[0].outputs[0].text == expected
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        sys.stdin.read()
        os._exit(0)
    time.sleep(300)  # It is killed.


if __name__ == "__main__":
    name, model = sys.argv[1:]
    if name == "trio":
        trio.run(fork_in_a_stream, ringmill.open_engine, model)
    elif name == "asyncio":
        asyncio.run(fork_in_a_stream(ringmill.aio.open_engine, model))
    else:
        blocking(model)
