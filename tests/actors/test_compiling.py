"""Kernels for other CPUs, and the cache of kernels and packed weights."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from ringmill import LLM, SamplingParams
from ringmill.actors.executor.parallel.strips import FEATURES
from ringmill.shm.cache import cache_root, read_entry, write_entry
from ringmill.shm.compiled import COMPILING, announce_compiling, compiled
from support import oracle
from support.checkpoints import save_checkpoint
from support.live import ENVIRONMENT, fingerprint
from support.rig import open_rig

pytestmark = pytest.mark.slow

PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=3)
AVX512 = "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni,+avx2,+fma,+f16c"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features are x86's")
@pytest.mark.parametrize(
    ("triple", "cpu", "features", "multiply", "dot"),
    [
        pytest.param(
            "x86_64-linux-gnu",
            "icelake-server",
            AVX512,
            "vfmadd231ps\t%zmm",
            "vpdpwssd",
            marks=pytest.mark.exhaustive,
        ),
        ("aarch64-linux-gnu", "neoverse-n1", "+fma,+f16c", "fmla\tv", "smull"),
    ],
    ids=["avx512", "aarch64"],
)
def test_the_kernels_compile_to_other_cpus_vectors(
    checkpoint, tmp_path, triple, cpu, features, multiply, dot
):
    if "+avx512vnni" in features and "+avx512vnni" in FEATURES:
        pytest.skip("On this CPU, the other tests compile these kernels and also run them.")
    settings = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "RINGMILL_CACHE_DIR": str(tmp_path),
    }
    command = [sys.executable, "-m", "support.compile_for_cpu", triple, cpu, checkpoint("qwen3-moe")]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | settings)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {name for name, _ in kernels} >= {
        "linear",
        "attend",
        "rotate",
        "norm",
        "quantize",
        "round_activations",
        "draw",
        "mix",
    }
    assert any(multiply in code for name, code in kernels if name == "attend")
    if "avx512vnni" in features:
        assert any(re.search("vpdpbusd.*zmm", code) for name, code in kernels if name == "emit_multiply")
    assert any(dot in code for name, code in kernels if name == "linear")


def generate(folder):
    with open_rig(folder) as rig:
        return rig.generate([[5, 6, 7]], PARAMS)[0]


def test_packed_weights_are_reused_rebuilt_when_damaged_and_follow_the_contents(tiny, tmp_path, monkeypatch):
    expected = fingerprint(generate(tiny))
    folder = shutil.copytree(tiny, tmp_path / "model")
    monkeypatch.setenv("RINGMILL_CACHE_DIR", str(tmp_path / "cache"))
    assert fingerprint(generate(folder)) == expected
    (entry,) = (tmp_path / "cache" / "weights").iterdir()
    whole = entry.read_bytes()
    written = entry.stat().st_ino
    assert (fingerprint(generate(folder)), entry.stat().st_ino) == (expected, written)

    for damaged in (b"", whole[:-1000], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        entry.write_bytes(damaged)
        assert fingerprint(generate(folder)) == expected
        assert entry.read_bytes() == whole

    # Other weights, under the same names, sizes and times.
    other = save_checkpoint(tmp_path / "other", seed=1)
    for path in folder.glob("*.safetensors"):
        before = path.stat()
        path.write_bytes((other / path.name).read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    oracle.assert_greedy(other, generate(folder))


def test_a_damaged_kernel_is_compiled_again(tmp_path):
    script = "from ringmill.shm.stops import build_automaton as build; print(build(['ab', 'b']).tolist())"

    def run():
        settings = ENVIRONMENT | {"RINGMILL_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, env=settings)

    expected = run().stdout
    entries = list((tmp_path / "kernels").iterdir())
    written = [entry.stat().st_ino for entry in entries]
    assert entries
    assert (run().stdout, [entry.stat().st_ino for entry in entries]) == (expected, written)
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100] + b"damage" + entry.read_bytes()[106:])
    assert not any(map(read_entry, entries))
    assert run().stdout == expected
    assert all(map(read_entry, entries))


def test_an_entry_appears_whole_or_not_at_all(tmp_path):
    def until_the_disk_is_full():
        yield b"half"
        raise OSError("no space")

    write_entry(tmp_path / "entry", [b"old"])
    write_entry(tmp_path / "entry", until_the_disk_is_full())
    assert [read_entry(path) for path in tmp_path.iterdir()] == [b"old"]


def test_a_start_says_that_it_compiles_only_when_it_does(llm, tiny, tmp_path, monkeypatch):
    """`llm` has filled the usual cache, so that a copy which lacks one kernel makes a quick cold start."""
    kernels = shutil.copytree(
        cache_root() / "kernels",
        tmp_path / "kernels",
        ignore=shutil.ignore_patterns("draft-*", "copy_blocks-*"),
    )
    monkeypatch.setenv("RINGMILL_CACHE_DIR", str(tmp_path))

    def start():
        messages = []
        with LLM(tiny, progress=messages.append):
            return messages

    assert COMPILING in start()
    assert list(kernels.glob("copy_blocks-*"))
    warm = start()
    assert "Preparing kernels" in warm
    assert not [message for message in warm if "minute" in message or "compil" in message.lower()]


def test_a_run_of_compiles_is_announced_once_before_it_begins(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGMILL_CACHE_DIR", str(tmp_path))
    told = []

    def run_kernel(number):
        assert compiled(lambda: number)() == number

    def note_with_entry_count(message):
        told.append((message, len(list(tmp_path.glob("kernels/*")))))

    with announce_compiling(note_with_entry_count) as progress:
        run_kernel(1)
        run_kernel(2)
        progress("Loading")
        run_kernel(3)
        progress("Warming up")
        run_kernel(1)
    run_kernel(4)
    assert told == [(COMPILING, 0), ("Loading", 2), (COMPILING, 2), ("Warming up", 3)]
