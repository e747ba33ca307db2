"""Real engines and servers, seen from outside."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest
import trio

from ringmill.shm.segment import Segment
from ringmill.shm.snapshot import snapshot
from ringmill.tools.inspector.finder import attach

RINGMILL = [sys.executable, "-m", "ringmill.tools"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}


def wait_for(condition, seconds=180):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)
    return value


async def until(condition):
    with trio.fail_after(180):
        while not condition():
            await trio.sleep(0.002)


def need(program):
    """Its path. Without it, a test is skipped, except in CI."""
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def figures(llm):
    return snapshot(Segment(llm._engine.front.ports.segment.descriptor, writable=False))


def fingerprint(result):
    """All of a result, comparable bit for bit."""

    def bits(logprobs):
        return logprobs is not None and (
            logprobs.column_ids.tobytes(),
            np.asarray(logprobs.column_values).tobytes(),
        )

    outputs = [
        (
            each.text,
            each.token_ids.tolist(),
            bits(each.logprobs),
            each.finish_reason,
            each.stop_reason,
            each.score,
        )
        for each in result.outputs
    ]
    return outputs, bits(result.prompt_logprobs)


def run_command(*arguments, **options):
    command = [*RINGMILL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=300, **options)


class Server:
    """A `ringmill serve` process, with clients for it and a view of its shared memory."""

    def __init__(self, process, log):
        self.process = process
        self._log = log

    def wait_until_ready(self):
        def address():
            assert self.process.poll() is None, self.log()
            return re.search(r"Serving .* at (\S+)/v1", self.log())

        self.url = wait_for(address, 300)[1]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)
        self.segment = attach(self.process.pid)

    def log(self):
        return Path(self._log.name).read_text()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 120)

    def figures(self):
        return snapshot(self.segment)

    def pids(self):
        return {name: actor["pid"] for name, actor in self.figures()["actors"].items()}

    def is_idle(self):
        figures = self.figures()
        return not figures["sequences"] and figures["kv"]["blocks_used"] == 0

    def complete(self, **body):
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()


@contextmanager
def open_server(model, *flags, wait=True, environment=None):
    """`model` may be a list of several."""
    models = model if isinstance(model, list) else [model]
    command = [*RINGMILL, "serve", *map(str, [*models, "--port", 0, "--served-model-name", "tiny", *flags])]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=ENVIRONMENT | (environment or {}))
        try:
            server = Server(process, log)
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.kill()
            process.wait()
