"""How a server stops, and what it leaves behind."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ringmill.tools.bench.client import Client, Exchange
from ringmill.tools.bench.soak import joined_choices
from support.live import is_gone, open_server, run_command, wait_for

pytestmark = pytest.mark.slow

DAWDLE = ("--logits-processors", "support.plugins:Dawdle")


def stream(server, started, max_tokens, seconds):
    body = {
        "prompt": "the",
        "stream": True,
        "ignore_eos": True,
        "max_tokens": max_tokens,
        "vllm_xargs": {"dawdle": seconds},
    }
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        started.append(None)
        return [line.removeprefix("data: ") for line in response.iter_lines() if line]


@pytest.mark.parametrize(
    ("number", "loading"),
    [(signal.SIGINT, False), (signal.SIGINT, True), (signal.SIGKILL, False), (signal.SIGKILL, True)],
)
def test_ctrl_c_or_kill_leaves_no_process_and_no_shared_memory(tiny, number, loading):
    before = set(os.listdir("/dev/shm"))
    with open_server(tiny, wait=not loading) as server:
        actors = wait_for(lambda: len(found := psutil.Process(server.process.pid).children()) == 3 and found)
        assert set(os.listdir("/dev/shm")) == before
        server.process.send_signal(number)
        server.process.wait(120)
        wait_for(lambda: all(is_gone(actor.pid) for actor in actors))
        assert "Traceback" not in server.log()


def test_sigterm_drains_to_a_deadline_even_with_a_client_that_stopped_reading(tiny):
    with (
        open_server(tiny, *DAWDLE, "--shutdown-timeout", 4) as server,
        ThreadPoolExecutor() as threads,
        socket.socket() as stalled_client,
    ):
        flood = json.dumps(
            {"prompt": "the", "stream": True, "n": 60, "max_tokens": 400, "logprobs": 100, "ignore_eos": True}
        )
        stalled_client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled_client.connect(("127.0.0.1", server.port))
        stalled_client.sendall(Client(server.url).message("/v1/completions", flood.encode()))
        wait_for(lambda: server.figures()["counters"]["finished_length"] == 60)

        started = []
        pids = server.pids()
        short, long = (threads.submit(stream, server, started, count, 0.05) for count in (8, 500))
        wait_for(lambda: len(started) == 2)
        server.process.terminate()
        wait_for(lambda: server.http.get("/health").json() == {"status": "stopping"})
        assert server.http.post("/v1/completions", json={"prompt": "the"}).status_code == 503
        assert json.loads(short.result()[-2])["choices"][0]["finish_reason"] == "length"
        assert "shutting down" in json.loads(long.result()[-2])["error"]["message"]
        assert short.result()[-1] == long.result()[-1] == "[DONE]"
        assert server.process.wait(120) == 0
        wait_for(lambda: all(map(is_gone, pids.values())))


def test_a_second_ctrl_c_does_not_wait(tiny):
    with open_server(tiny, *DAWDLE, "--shutdown-timeout", 1000) as server, ThreadPoolExecutor() as threads:
        started = []
        threads.submit(stream, server, started, 500, 1)
        wait_for(lambda: started)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Waiting up to" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(120) == 130


def test_health_tells_of_a_restart_while_new_requests_wait_and_another_engine_runs(tiny, server):
    with open_server(tiny) as second:
        expected = second.complete(prompt="the", seed=0)["choices"]
        steps = second.figures()["counters"]["steps"]
        os.kill(second.pids()["executor"], signal.SIGKILL)
        wait_for(lambda: second.figures()["restarts"])
        health = second.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "restarting"})
        assert (
            second.complete(prompt="the", seed=0)["choices"]
            == server.complete(prompt="the", seed=0)["choices"]
            == expected
        )
        assert second.http.get("/health").status_code == 200
        assert second.figures()["counters"]["steps"] > steps
        assert "Several engines" in run_command("inspect").stderr


def test_an_idle_actor_is_never_woken(server):
    server.complete(prompt="the")
    wait_for(lambda: all(actor["heartbeat_age"] > 3 for name, actor in server.figures()["actors"].items()))
    for name, pid in server.pids().items():
        assert server.figures()["actors"][name]["asleep"]
        wait_for(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)


def test_the_soak_compares_all_of_a_reply_however_it_was_cut():
    def choice(text, logprobs):
        return json.dumps({"choices": [{"index": 0, "text": text, "logprobs": {"token_logprobs": logprobs}}]})

    def joined(body, streamed):
        return joined_choices(Exchange(0, [b"HTTP/1.1 200 OK\r\n\r\n", body.encode()]), streamed)

    events = f"data: {choice('a', [-1])}\n\ndata: {choice('b', [-2])}\n\ndata: [DONE]\n\n"
    expected = {"0.index": 0, "0.text": "ab", "0.token_logprobs": [-1, -2]}
    assert joined(events, streamed=True) == joined(choice("ab", [-1, -2]), streamed=False) == expected


def test_a_short_soak(tiny):
    limits = ["--kv-cache-memory-bytes", "600KiB", "--grammar-timeout", 1]
    done = run_command("bench", "soak", "--model", tiny, "--seconds", 16, *limits)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert (report["different"], report["lost"]) == (0, 0), done.stderr
    assert min(report["compared"], report["kills"], report["at_the_end"]["preemptions"]) > 0
    assert report["at_the_end"]["blocks_used"] == report["at_the_end"]["sequences"] == 0
