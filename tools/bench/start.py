"""`ringmill bench start`: from a new process to its first token, with every cache warm."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ringmill.actors.errors import RingmillError
from ringmill.tools.bench.peers import environment
from ringmill.tools.bench.race import path_of, say
from ringmill.tools.flags import as_flags

_PROMPT = "The capital of France is"
_WITH_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)[0, -1], flush=True)
"""


def measure_start(model: str, options: dict[str, Any], rounds: int) -> None:
    path = str(path_of(model))
    generate = [sys.executable, "-m", "ringmill.tools", "generate", path, _PROMPT, "--max-tokens", "1"]
    commands = {"ringmill": generate + as_flags(options)}
    if Path(path).is_dir() and (python := environment.python_with("transformers")):
        commands["transformers"] = [python, "-c", _WITH_TRANSFORMERS, path, _PROMPT]
    times: dict[str, list[float]] = {name: [] for name in commands}
    for number in range(rounds + 1):
        say(f"Round {number} of {rounds}" if number else "Warming up")
        for name, command in commands.items():
            began = time.perf_counter()
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment.variables()
            ) as process:
                assert process.stdout
                process.stdout.read(1)
                times[name].append(time.perf_counter() - began)
                _, errors = process.communicate()
            if process.returncode:
                raise RingmillError(f"{name} failed:\n{errors[-2000:].decode(errors='replace')}")
    for name, seconds in times.items():
        print(f"{name:14}{statistics.median(seconds[1:]):.2f} s")
