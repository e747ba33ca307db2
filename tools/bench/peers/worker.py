"""Answers a JSON line with a JSON line, for one peer: python -m peers.worker MODULE MODEL FOLDER PRECISION

The module's `ways` gives the settings that are worth trying, each as a function that starts the peer.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np


class Task(NamedTuple):
    prompts: list[list[int]]
    tokens_out: int
    temperature: float
    logprobs: int | None
    beams: int


class Running(Protocol):
    def generate(self, task: Task) -> list[list[int]] | None:
        """Each output's ids, with EOS ignored. None if the peer cannot do this."""


Ways = dict[str, Callable[[], Running]]


def threads() -> int:
    return int(os.environ["PEER_THREADS"])


def serve(ways: Ways) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    running: dict[str, Any] = {}
    for line in sys.stdin:
        order = json.loads(line)
        if "keep" in order:
            running = {way: running[way] for way in order["keep"]}
            answer: object = list(ways)
        elif "logits" in order:
            np.save(order["path"], np.stack(list(map(next(iter(ways.values()))().logits, order["logits"]))))  # type: ignore[attr-defined]
            answer = None
        else:
            if (way := order.pop("way")) not in running:
                running[way] = ways[way]()
            began = time.perf_counter()
            outputs = running[way].generate(Task(**order))
            answer = {"outputs": outputs, "seconds": time.perf_counter() - began}
        print(json.dumps(answer), file=answers, flush=True)


def made_once(target: Path, make: Callable[[Path], object]) -> Path:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        make(draft := target.with_name(f"draft-{os.getpid()}-{target.name}"))
        draft.rename(target)
    return target


if __name__ == "__main__":
    module, model, folder, precision = sys.argv[1:]
    serve(
        importlib.import_module(f"peers.with_{module}").ways(Path(model), Path(folder), precision == "int8")
    )
