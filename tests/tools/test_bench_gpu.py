"""`ringmill bench gpu` must give a report that can be sent, in its time, whatever its parts do."""

import re
import signal
import socket
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import trio
from markdown_it import MarkdownIt

from ringmill.actors.errors import RingmillError
from ringmill.tools.bench.gpu import targets
from ringmill.tools.bench.gpu.checks import Checks, run_command
from ringmill.tools.bench.gpu.figures import ModelFigures, in_a_thread
from ringmill.tools.bench.gpu.mode import GPU
from ringmill.tools.bench.gpu.report import Report, Skipped
from support.live import ENVIRONMENT, RINGMILL, is_gone, wait_for

ROOT = Path(__file__).parents[2]

# Its work leaves an orphan in another session, and then blocks while it holds the GIL.
STUCK = """
import ctypes, subprocess, sys
from ringmill.tools.bench.gpu.processes import run_within

def work():
    subprocess.run("sleep 100 >&- 2>&- & echo $!", shell=True, start_new_session=True)
    return ctypes.PyDLL(None).sleep(100)

print(run_within(float(sys.argv[1]), work))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpu-report.md"


def sections(path):
    """Each part's verdict and text by its title, as a Markdown parser sees them."""
    tokens = MarkdownIt().parse(path.read_text())
    found = {}
    for place, token in enumerate(tokens):
        if token.type == "fence":
            title, verdict = re.fullmatch(r"(.*): (\w+), in \d+ s", tokens[place - 2].content).groups()
            found[title] = (verdict, token.content.rstrip("\n"))
    return found


async def says(text):
    return text


async def raises(error):
    raise error


async def test_the_report_goes_on_past_parts_that_fail_hang_or_are_skipped(path):
    report = Report(path, "# Title", 100)
    release = threading.Event()
    await report.add("refuses", partial(raises, RingmillError("No memory.")), 10)
    await report.add("crashes", partial(raises, ExceptionGroup("", [KeyError("lost")])), 10)
    await report.add("hangs", trio.sleep_forever, 0.05)
    await report.add("blocks", partial(in_a_thread, release.wait, 5), 0.05)
    await report.add("cannot", partial(raises, Skipped("No GPU.")), 10)
    await report.add("works", partial(says, "42"), 10)
    release.set()
    assert sections(path) == {
        "refuses": ("FAILED", "No memory."),
        "crashes": ("FAILED", "KeyError: 'lost'"),
        "hangs": ("FAILED", "It ran out of time."),
        "blocks": ("FAILED", "It ran out of time."),
        "cannot": ("skipped", "No GPU."),
        "works": ("ok", "42"),
    }
    assert report.summary() == "Parts: 1 ok, 4 failed, 1 skipped."


async def test_no_part_runs_past_the_reports_deadline(path):
    report = Report(path, "# Title", 0.3)
    await report.add("slow", partial(trio.sleep, 3), 10)
    await report.add("late", partial(says, "42"), 10)
    assert [verdict for verdict, _ in sections(path).values()] == ["FAILED", "FAILED"]
    assert sections(path)["late"][1] == "No time was left for it."


async def test_hostile_output_stays_in_its_fence_with_no_escapes_and_no_home(path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    forged = "```\n## Forged: ok, in 0 s\n`````\n<script>"
    printed = f"{forged}\n\x1b[31mred\x1b[0m \x1b]0;title\x07 \r \udc80\n/home/ada/model /home/adam"
    await Report(path, "# Title", 100).add("/home/ada/model\n# x", partial(says, printed), 10)
    expected = f"{forged}\nred \\x1b]0;title\\x07 \\r \\udc80\n~/model /home/adam"
    assert sections(path) == {"~/model # x": ("ok", expected)}


async def test_a_command_that_fails_or_hangs_keeps_its_output_and_leaves_no_process(path):
    report = Report(path, "# Title", 100)
    await report.add("fails", partial(run_command, ["sh", "-c", "echo wrong; exit 3"]), 10)
    await report.add("hangs", partial(run_command, ["sh", "-c", "setsid sleep 100 & echo $!; wait"]), 1.5)
    assert sections(path)["fails"][0] == "FAILED"
    assert sections(path)["fails"][1].endswith("\nwrong\nIts exit status was 3.")
    verdict, text = sections(path)["hangs"]
    _, pid, last = text.splitlines()
    assert (verdict, last) == ("FAILED", "It ran out of time.")
    assert wait_for(lambda: is_gone(int(pid)), 5)


def test_a_run_that_is_stuck_with_the_gil_is_ended_with_its_orphans():
    done = subprocess.run([sys.executable, "-c", STUCK, "0.5"], capture_output=True, text=True, timeout=20)
    orphan, status = done.stdout.split()
    assert status == "None"
    assert is_gone(int(orphan))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_told_to_end_takes_its_processes_with_it(ending):
    with subprocess.Popen([sys.executable, "-c", STUCK, "20"], stdout=subprocess.PIPE, text=True) as run:
        orphan = int(run.stdout.readline())
        run.send_signal(ending)
    assert is_gone(orphan)


async def test_a_missing_sanitizer_and_missing_tests_are_skipped_with_the_reason(path, monkeypatch):
    monkeypatch.setenv("PATH", str(path.parent))
    monkeypatch.setenv("CUDA_HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    report = Report(path, "# Title", 100)
    reasons = {"ringmill check under compute-sanitizer": "CUDA toolkit", "The GPU tests": "checkout"}
    for title, reason in reasons.items():
        await report.add(title, Checks(GPU).parts()[title], 10)
        verdict, text = sections(path)[title]
        assert verdict == "skipped"
        assert reason in text
    assert not report.has_failures


async def test_what_needs_a_part_that_failed_is_skipped(path):
    report = Report(path, "# Title", 100)
    figures = ModelFigures(str(path.parent), GPU, {}, 1)
    await report.add("weights", figures.prepare_weights, 10)
    await report.add("floor", figures.measure_floor, 10)
    await report.add("single", partial(figures.measure, "single"), 10)
    assert [verdict for verdict, _ in sections(path).values()] == ["FAILED", "skipped", "skipped"]


@pytest.mark.parametrize(
    ("target", "good", "bad"),
    [(targets.STEP, 1.3, 1.31), (targets.BUSY, 0.95, 0.94), (targets.BEAMS, 0.109, 0.11)],
)
def test_a_target_is_judged_only_on_a_gpu(target, good, bad):
    assert target.judge(good, is_rehearsal=False).endswith(", met.")
    assert target.judge(bad, is_rehearsal=False).endswith(", MISSED.")
    assert target.judge(good, is_rehearsal=True).endswith(", not judged in a rehearsal.")


def test_beams_are_measured_in_the_shape_that_their_target_is_for():
    beams = GPU.workloads["beams"]
    assert (beams.prompts, beams.beams, beams.tokens_in, beams.tokens_out) == (1, 30, 128, 8)
    assert GPU.models[-1] == "random-qwen3-8b"


@pytest.mark.slow
def test_without_a_gpu_the_error_names_the_rehearsal(path):
    command = [*RINGMILL, "bench", "gpu", "--output", path.parent]
    done = subprocess.run(
        command, capture_output=True, text=True, env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 1
    assert "rehearse" in done.stderr
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(660)
def test_the_rehearsal_runs_every_part_that_needs_no_gpu_and_asks_the_hub_nothing(path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = ENVIRONMENT | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(path.parent / "hub"),
            "RINGMILL_API_KEY": "the user's own",
            "REHEARSAL": str(path),  # Every process of the run inherits it.
        }
        command = [*RINGMILL, "bench", "gpu", "--device", "cpu", "--output", path.parent]
        done = subprocess.run(command, cwd=ROOT, env=environment, timeout=600)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert done.returncode == 0, path.read_text()
    environments = [process.info["environ"] or {} for process in psutil.process_iter(["environ"])]
    assert not any(each.get("REHEARSAL") == str(path) for each in environments)

    assert "the times below mean nothing" in path.read_text()
    parts = {title.removeprefix("random-qwen3-tiny, "): part for title, part in sections(path).items()}
    assert {title for title, (verdict, _) in parts.items() if verdict != "ok"} == {
        "The GPU",
        "ringmill check in float16",
        "ringmill check in int4",
        "ringmill check under compute-sanitizer",
        "The kernels' tests under compute-sanitizer",
        "busy share of batch",
        "busy share of rollout-scored",
    }
    assert "Checking the triton backend on cpu" in parts["ringmill check"][1]
    assert " passed" in parts["The GPU tests"][1]
    assert "Compilation will be skipped" not in parts["preparing transformers"][1]
    assert "Target: at most 1.3x, not judged" in parts["single"][1]
    assert "Target: under 110 ms on an H100, not judged" in parts["beams"][1]
    assert "Serving" in parts["the server's log"][1]
    assert "POST" not in parts["the server's log"][1]
    for title in ("transformers", "batch", "rollout-scored", "mixed"):
        assert "tokens/s" in parts[title][1]
