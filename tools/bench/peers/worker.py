"""Answers a JSON line with a JSON line, for one peer: python -m peers.worker MODULE MODEL FOLDER PRECISION

The module's `variants` gives the settings that are worth trying, each as a function that starts the peer.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TextIO

import numpy as np

# It ends the name of a variant that drafts from the sequence's own text, by the peer's own means.
LOOK_UP = ", look-up"
ON_A_GPU = "16-bit on a GPU"  # a precision that only transformers has
AS_ON_A_GPU = "as on a GPU"  # the same code on the CPU, for a rehearsal
DRAFT_LENGTHS = (4, 10)  # A peer needs to be told one, so each of these is a variant.


class Task(NamedTuple):
    """One run of a workload, with its prompts."""

    prompts: list[list[int]]
    tokens_out: int
    temperature: float
    logprobs: int | None
    beams: int
    same_prompt: bool  # as the last such task had, so its keys and values may be kept


class Running(Protocol):
    """A variant of a peer that has been started."""

    def generate(self, task: Task) -> list[list[int]] | None:
        """Each output's ids, with EOS ignored. None if the peer cannot do this."""


Variants = dict[str, Callable[[], Running]]


def threads() -> int:
    return int(os.environ["PEER_THREADS"])


def take_standard_output() -> TextIO:
    """What libraries print must not get among the answers, so it goes to standard error from here on."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return answers


def serve(variants: Variants) -> None:
    answers = take_standard_output()
    running: dict[str, Any] = {}
    for line in sys.stdin:
        command = json.loads(line)
        if "keep" in command:
            running = {variant: running[variant] for variant in command["keep"]}
            answer: object = list(variants)
        elif "logits" in command:
            start_first_variant = next(iter(variants.values()))
            peer: Any = start_first_variant()
            np.save(command["path"], np.stack([peer.logits(ids) for ids in command["logits"]]))
            answer = None
        else:
            variant = command.pop("variant")
            if variant not in running:
                running[variant] = variants[variant]()
            began = time.perf_counter()
            outputs = running[variant].generate(Task(**command))
            answer = {"outputs": outputs, "seconds": time.perf_counter() - began}
        print(json.dumps(answer), file=answers, flush=True)


def made_once(target: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` write a converted model, unless it is there. It appears whole or not at all."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"draft-{os.getpid()}-{target.name}")
        make(draft)
        draft.rename(target)
    return target


if __name__ == "__main__":
    module, model, folder, precision = sys.argv[1:]
    peer_module = importlib.import_module(f"peers.with_{module}")
    serve(peer_module.variants(Path(model), Path(folder), precision))
