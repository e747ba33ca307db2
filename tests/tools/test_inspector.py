"""`ringmill inspect`, `top` and `trace`, on real engines and on saved snapshots."""

import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from ringmill import RingmillError
from ringmill.shm import snapshot_file
from ringmill.shm.cache import cache_root
from ringmill.shm.counters import ACTORS
from ringmill.tools.inspector import finder
from ringmill.tools.inspector.verdict import observe
from support.live import RINGMILL, need, open_server, run_command, wait_for

pytestmark = pytest.mark.slow

SECRET = "a secret\x1b[2J"


@pytest.fixture(scope="module")
def busy(tiny):
    """A server that always has a stream and a search running, held up by the executor alone."""
    common = {"prompt": SECRET, "ignore_eos": True, "max_tokens": 480, "vllm_xargs": {"dawdle": 0.005}}
    bodies = [common | {"stream": True, "logprobs": 1}, common | {"n": 3, "use_beam_search": True}]
    done = threading.Event()

    def keep_asking(body):
        while not done.is_set():
            try:
                server.http.post("/v1/completions", json=body)
            except Exception:
                assert done.is_set()

    with open_server(
        tiny, "--logits-processors", "support.plugins:Dawdle", "--stall-timeout", 1000
    ) as server:
        for body in bodies:
            threading.Thread(target=keep_asking, args=(body,), daemon=True).start()
        wait_for(lambda: server.figures()["counters"]["steps"] > 5)
        yield server
        done.set()


@contextmanager
def stopped(*pids):
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
            wait_for(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@contextmanager
def frozen(server):
    wait_for(lambda: [0 < each["computed"] < 400 for each in server.figures()["sequences"]] == [True] * 4)
    with stopped(*server.pids().values()):
        yield


def test_it_reads_an_engine_that_is_wholly_stopped_without_torch_or_numba(busy):
    with frozen(busy):
        command = [sys.executable, "-X", "importtime", *RINGMILL[1:], "inspect", str(busy.process.pid)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not {"torch", "numba"} & imported
    assert "front, scheduler, executor, detokenizer are stopped" in done.stdout.splitlines()[-1]
    assert len(re.findall(r"running +beam +\d", done.stdout)) == 3
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.mark.parametrize("actor", ACTORS)
def test_the_verdict_names_an_actor_that_is_stopped_or_slowed(busy, actor):
    pid = busy.pids()[actor]
    enough = threading.Event()
    with stopped(pid):
        assert observe(busy.segment, 0.1, 10)["verdict"].startswith(f"The {actor} is stopped")

    def throttle():
        while not enough.is_set():
            with stopped(pid):
                time.sleep(0.1)
            time.sleep(0.025)

    throttler = threading.Thread(target=throttle)
    throttler.start()
    verdict = observe(busy.segment, 1.5, 150)["verdict"]
    enough.set()
    throttler.join()
    assert verdict.startswith(f"The {actor} is the bottleneck")


def test_the_verdict_on_an_idle_or_a_stuck_engine(server, tmp_path):
    wait_for(lambda: observe(server.segment, 0.05, 5)["verdict"] == "The engine is idle.")
    (gate := tmp_path / "gate").touch()
    body = {"prompt": "the", "stream": True, "vllm_xargs": {"gate": {"at": 0, "path": str(gate)}}}
    with server.http.stream("POST", "/v1/completions", json=body):
        try:
            wait_for(
                lambda: observe(server.segment, 0.05, 5)["verdict"].startswith("The executor is stuck"), 15
            )
        finally:
            gate.unlink()


def test_users_tokens_appear_only_when_asked_for(busy, tmp_path):
    pid = busy.process.pid
    private = tmp_path / "private"
    full = tmp_path / "full"
    private.touch(0o644)
    with frozen(busy):
        plain = run_command("inspect", pid, "--save", private).stdout
        shown = json.loads(run_command("inspect", pid, "--save", full, "--show-tokens", "--json").stdout)
        records = run_command("inspect", pid, "--ring", "output").stdout
    assert [sequence["text"][: len(SECRET)] for sequence in shown["sequences"]] == [SECRET] * 4
    assert "visible=" in records
    for text in (plain, records, private.read_text(), run_command("inspect", full, "--json").stdout):
        assert text
        assert not re.search(r'secret|\b(token|token_ids|text|ids)["=]', text)
    assert private.stat().st_mode & 0o777 == 0o600
    assert run_command("inspect", private).stdout == plain
    assert "token=" in run_command("inspect", full, "--ring", "tokens", "--show-tokens").stdout
    report = run_command("inspect", full, "--show-tokens").stdout
    assert "      text …" in report
    assert not re.search(r"[\x00-\x09\x0b-\x1f]", report)


def test_a_snapshot_of_format_1_opens_however_it_travelled(tmp_path):
    stored = Path(__file__).with_name("format-1.snapshot")
    assert "The executor was killed" in run_command("inspect", stored).stdout
    assert run_command("trace", stored, "-o", tmp_path / "trace.json").returncode == 0
    (tmp_path / "mailed").write_text(stored.read_text(), "utf-16", newline="\r\n")
    assert snapshot_file.load(tmp_path / "mailed") == snapshot_file.load(stored)


def test_a_bad_file_or_name_gets_a_clear_message(tmp_path):
    good = Path(__file__).with_name("format-1.snapshot").read_bytes()
    for content, message in [
        (good[:-50], "is damaged"),
        (good.replace(b'"restarts": 0', b'"restarts": 7'), "is damaged"),
        (good.replace(b'"version": 1', b'"version": 9'), "format version 9"),
        (b"\x89PNG\xff", "not a ringmill snapshot"),
        (b"", "not a ringmill snapshot"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        (line,) = run_command("inspect", tmp_path / "bad").stderr.splitlines()
        assert message in line
    assert "No such file" in run_command("inspect", tmp_path / "missing").stderr
    assert "The rings are submit" in run_command("inspect", "--ring", "gold").stderr
    assert "not a ringmill engine" in run_command("inspect", os.getppid()).stderr


def test_no_engine_another_users_or_another_layout(server, monkeypatch):
    monkeypatch.setattr(finder.os, "listdir", lambda path: [], raising=True)
    with pytest.raises(RingmillError, match="No ringmill engine"):
        finder.attach(None)
    monkeypatch.undo()
    monkeypatch.setattr("ringmill.shm.segment.LAYOUT_VERSION", 2)
    for pid in (None, server.process.pid):
        with pytest.raises(RingmillError, match="layout version 1"):
            finder.attach(pid)
    if os.geteuid() == 0:
        as_nobody = (
            "from ringmill.tools.inspector import finder; import os; os.setuid(65534); finder.attach({})"
        )
        for pid in (None, server.process.pid):
            done = subprocess.run(
                [sys.executable, "-c", as_nobody.format(pid)], capture_output=True, text=True
            )
            assert "another user's" in done.stderr.splitlines()[-1]


def test_a_trace_has_a_track_for_each_actor_whose_slices_nest(server, tmp_path):
    for _ in range(30):  # These make enough garbage for the front to collect.
        server.complete(prompt="the")
    assert run_command("trace", server.process.pid, "-o", tmp_path / "trace.json").returncode == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert tuple(tracks) == ACTORS
    kinds = {
        actor: {each["name"] for each in events if each["tid"] == track} for actor, track in tracks.items()
    }
    assert all({"work", "wait"} <= names for names in kinds.values())
    assert "GC pause" in kinds["front"]
    steps = [event["args"]["step"] for event in events if event["name"] == "step"]
    assert steps == list(range(steps[0], steps[0] + len(steps)))
    for track in tracks.values():
        spans = [each for each in events if each["tid"] == track and each["name"] in ("work", "wait")]
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(spans))


@pytest.fixture
def snapshots():
    """The cache's folder of them, with six more that sort before every real one and so are removed first."""
    folder = cache_root() / "snapshots"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    placeholders = [folder / f"0-{number}.snapshot" for number in range(6)]
    for path in placeholders:
        path.touch()
    yield folder
    for path in placeholders:
        path.unlink(missing_ok=True)


def test_top_in_a_terminal_follows_a_restart_whose_snapshot_is_saved(tiny, tmp_path, snapshots):
    tmux = [need("tmux"), "-S", str(tmp_path / "tmux"), "-f", "/dev/null"]

    def screen():
        time.sleep(0.1)
        return subprocess.run([*tmux, "capture-pane", "-p"], capture_output=True, text=True).stdout

    with open_server(tiny, "--logits-processors", "support.plugins:Dawdle") as server:
        body = {"prompt": "the", "n": 30, "max_tokens": 500, "ignore_eos": True, "stream": True}
        command = shlex.join([*RINGMILL, "top", str(server.process.pid)]) + "; echo status $?; sleep 600"
        subprocess.run([*tmux, "new-session", "-d", "-x", "80", "-y", "24", command], check=True)
        try:
            with server.http.stream("POST", "/v1/completions", json=body | {"vllm_xargs": {"dawdle": 0.003}}):
                lines = wait_for(lambda: "30 decode + 0 prefill" in (text := screen()) and text).splitlines()
                assert len(lines) == 24
                assert "on cpu, 0 restarts" in lines[0]
                assert re.match(r"and \d+ more", lines[-2])
                assert "executor" in lines[-1]
                old = server.pids()["executor"]
                os.kill(old, signal.SIGKILL)
                wait_for(
                    lambda: "1 restart" in (text := screen()) and re.search(r"executor +\d+ +running", text)
                )
                assert str(server.pids()["executor"]) in screen()
            subprocess.run([*tmux, "send-keys", "q"], check=True)
            wait_for(lambda: "status 0" in screen())
        finally:
            subprocess.run([*tmux, "kill-server"])
        saved = Path(re.search(r"ringmill inspect (\S+)", server.log())[1])
    report = run_command("inspect", saved).stdout
    assert str(old) in report
    assert "The executor was killed" in report.splitlines()[-1]
    assert len(list(saved.parent.iterdir())) <= 5
