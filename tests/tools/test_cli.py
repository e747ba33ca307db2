"""The `ringmill` command, run as a user runs it."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ringmill
from ringmill import EngineOptions, SamplingParams
from ringmill.startup import load_model
from ringmill.tools.bench.contenders import OverHttp
from ringmill.tools.bench.race import Benchmark
from ringmill.tools.bench.workloads import Workload, by_options, chosen_workloads
from ringmill.tools.flags import split_engine_flags
from ringmill.tools.printable import printable
from support.live import ENVIRONMENT, RINGMILL, run_command


@pytest.mark.slow
def test_generate_prints_the_continuation_and_its_progress(tiny, llm):
    done = subprocess.run(
        [*RINGMILL, "generate", "--block_size=8", tiny, "the", "--temperature", "0", "--max_tokens", "9"],
        capture_output=True,
    )
    assert (
        done.stdout.decode()
        == llm.generate("the", SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].text + "\n"
    )
    assert b"Loading weights" in done.stderr


@pytest.mark.slow
def test_chat_remembers_the_conversation(tiny, llm):
    command = [*RINGMILL, "chat", tiny, "--temperature", "0", "--max-tokens", "6"]
    done = subprocess.run(command, input=b"the\n\nwheel\n", capture_output=True, check=True)
    messages = []
    for line in ("the", "wheel"):
        messages.append({"role": "user", "content": line})
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=6))
        messages.append({"role": "assistant", "content": result.outputs[0].text})
    assert done.stdout.decode() == "".join(message["content"] + "\n" for message in messages[1::2])


def test_inspect_gives_the_promised_keys(server):
    server.complete(prompt="the")
    figures = json.loads(run_command("inspect", server.process.pid, "--json").stdout)
    assert (figures["backend"], figures["restarts"], figures["actors"]["front"]["pid"]) == (
        "cpu",
        0,
        server.process.pid,
    )
    assert len({actor["pid"] for actor in figures["actors"].values()}) == 4
    assert all(actor.keys() >= {"gc_collections", "gc_pause_max_ms"} for actor in figures["actors"].values())
    assert figures["counters"]["tokens_computed"] >= figures["counters"]["steps"] > 0
    assert figures["kv"].keys() >= {"blocks_total", "blocks_used", "blocks_cached"}
    assert "KV blocks" in run_command("inspect", server.process.pid).stdout


def test_each_mistake_gets_one_line(tiny, server, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "HF_HUB_OFFLINE", "1")
    for arguments, message in [
        (["serve", "nobody/no-such-model", "--port", 0], "nobody/no-such-model is not a file or a folder"),
        (["serve", "./nowhere", "--port", 0], "no folder ./nowhere"),
        (["serve", tiny, "--port", server.port], f"port {server.port}: Address already in use"),
        (["serve", tiny, "--port", 0, "--enable-prompt-embeds"], "prompt embeddings"),
        (["serve", tiny, "--threads", "many"], "--threads"),
        (["serve", tiny, "--max-model-len", "infk"], "--max-model-len"),
        (["serve", tiny, "--port", server.port, "--api-key", " "], "--api-key cannot be empty"),
        (["batch", tiny, "-i", "in", "-o", "out", "--tool-call-parser", "x"], "It can be hermes, "),
        (["generate", tiny, ""], "empty"),
        (["inspect", 2**22 + 1], "no process"),
        (["bench", "sprint"], "no sprint"),
    ]:
        done = run_command(*arguments)
        assert done.returncode == 1
        assert message in done.stderr.splitlines()[-1]
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "command", [[], ["serve"], ["generate"], ["chat"], ["batch"], ["bench"], ["inspect"], ["top"], ["trace"]]
)
@pytest.mark.slow
def test_help_fits_a_screen_and_imports_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *RINGMILL[1:], *command, "--help"],
        capture_output=True,
        text=True,
    )
    lines = done.stdout.splitlines()
    assert 5 < len(lines) <= 26
    assert max(map(len, lines)) <= 80
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not {"numpy", "numba", "torch", "trio"} & imported


def test_version():
    assert run_command("--version").stdout == f"ringmill {ringmill.__version__}\n"


def test_a_terminal_is_given_no_control_characters():
    assert printable("a\x1b[2J\r\x9b\té\n") == "a\\x1b[2J\\r\\x9b\té\n"


def test_bench_runs_in_process_and_over_http(tiny, server):
    arguments = ["scored", "--against", "python", "--url", server.url]
    rows = json.loads(run_command("bench", *arguments, "--model", tiny, "--rounds", 1, "--json").stdout)
    assert [row["contender"] for row in rows] == ["python", server.url]
    assert all(row["median"] > 0 and row["greedy_agreement"] == 1 for row in rows)


def test_only_workloads_of_real_text_speculate_unless_it_is_asked_for():
    workloads = chosen_workloads(["single", "edit", "chat"], 1)
    groups = [(list(names), options) for names, options in by_options(workloads, {"draft_model": "a/b"})]
    assert groups == [(["single"], {"speculation": "off"}), (["edit", "chat"], {"draft_model": "a/b"})]
    assert all(
        options == {"speculation": "auto"} for _, options in by_options(workloads, {"speculation": "auto"})
    )


async def test_a_workload_of_real_text_sends_each_round_its_own_through_the_template(tiny, server):
    workload = Workload(
        "", 1, 0, 8, streamed=True, decode_only=True, texts=("a", "the miller's long question")
    )
    model = load_model(str(tiny), EngineOptions(), print)
    (row,) = await Benchmark(model, {server.url: OverHttp(server.url)}).run({"chat": workload}, rounds=2)
    assert len(row["runs"]) == 2
    for text in workload.texts:
        ids = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": text}]}).json()
        assert f"prompt={ids['count']} " in server.log()


@pytest.mark.parametrize(("model", "requests"), [(None, 1000), ("toy", 1000), ("a/real-model", 48)])
def test_the_mixed_workload_has_skewed_lengths_with_the_stated_means(model, requests):
    mixed = chosen_workloads(["mixed"], 1, model)["mixed"]
    prompts = [len(prompt) for prompt in mixed.draw_prompts(np.random.default_rng(0), 400)]
    for lengths, mean in ((prompts, 217), (mixed.reply_lengths(), 202)):
        assert (len(lengths), np.mean(lengths)) == (requests, mean)
        assert 1 <= min(lengths) < np.median(lengths) < mean < max(lengths) / 2
    assert max(prompts) + max(mixed.reply_lengths()) <= 2048, "they fit the context of the toy"


async def test_a_workload_of_mixed_lengths_gets_each_its_own_and_times_its_events(server):
    workload = Workload("", 12, 20, 30, streamed=True, spread=0.8)
    timing = await OverHttp(server.url).run(workload, workload.draw_prompts(np.random.default_rng(0), 400))
    assert (timing.tokens, len(timing.arrivals)) == (12 * 30, 12)
    assert f"completion={max(workload.reply_lengths())} " in server.log()


@pytest.mark.slow
def test_compare_writes_a_table_and_a_chart_and_checks_the_peers_tokens(tiny, tmp_path):
    arguments = ["single", "beams", "--against", "transformers", "--output", tmp_path]
    done = run_command("bench", "compare", *arguments, "--model", tiny, "--rounds", 1)
    assert done.returncode == 0, done.stderr
    single = json.loads((tmp_path / "compare.json").read_text())["results"]["single"]
    lead = single["http"]["median"] / single["transformers"]["median"]
    assert f"**{lead:.2f}x**" in (tmp_path / "compare.md").read_text()
    assert "transformers gave the same greedy tokens" in done.stdout
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_a_vllm_command_line_is_understood():
    words = "serve m --served_model_name a b --max-model-len 8K -pp 1 --port 1 --max-num-batched-tokens -1"
    options, rest = split_engine_flags(words.split())
    assert options == {"max_model_len": 8192, "pipeline_parallel_size": "1"}
    assert " ".join(rest) == "serve m --served-model-name a --served-model-name b --port 1"
