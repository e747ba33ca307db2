"""The process that has an engine forks, as it does for a data loader's workers."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader

from ringmill import EngineError, SamplingParams
from support.live import ENVIRONMENT, fingerprint, is_gone, wait_for

pytestmark = pytest.mark.slow


@contextmanager
def run_program(name, model):
    command = [sys.executable, "-m", "support.forking", name, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT) as program:
        try:
            yield program
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(program.pid).children():
                    child.kill()
            program.kill()


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_child_is_refused_and_its_exit_leaves_the_parents_stream_alone(tiny, loop):
    with run_program(loop, tiny) as program:
        assert program.wait(180) == 0


def test_a_child_may_open_its_own_engine_and_keeps_nothing_of_the_parents_alive(tiny):
    with run_program("blocking", tiny) as program:
        child = int(program.stdout.readline())
        actors = [process.pid for process in psutil.Process(program.pid).children() if process.pid != child]
        assert len(actors) == 3
        program.kill()
        wait_for(lambda: all(map(is_gone, actors)))
        assert not is_gone(child)
        files = [str(link.readlink()) for link in Path(f"/proc/{child}/fd").iterdir()]
        assert "memfd:ringmill" not in "".join(files) + Path(f"/proc/{child}/maps").read_text()


def test_a_data_loaders_workers_get_an_error_from_every_call_and_harm_nothing(llm):
    calls = [
        lambda: llm.generate("the"),
        lambda: llm.chat([{"role": "user", "content": "the"}]),
        lambda: llm.score("the", ["wheel"]),
        lambda: llm.update_weights({}),
        lambda: llm.is_sleeping,
        llm.pause,
        llm.sleep,
    ]

    def try_call(number):
        with pytest.raises(EngineError, match=r"is a fork.*open another one here"):
            calls[number]()
        llm.close()
        return number

    params = SamplingParams(seed=0, logprobs=1)
    expected = fingerprint(llm.generate("the", params)[0])
    numbers = range(len(calls))
    loader = DataLoader(
        numbers, None, collate_fn=try_call, num_workers=2, multiprocessing_context="fork", timeout=180
    )
    for number, answered in zip(numbers, loader, strict=True):
        assert (answered, fingerprint(llm.generate("the", params)[0])) == (number, expected)
