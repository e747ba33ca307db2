"""OpenVINO GenAI. At 16 bits its activations and KV cache are kept from being quantized, as ours are."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from .worker import DRAFT_LENGTHS, LOOK_UP, Task, Variants, made_once, threads


def _settings(task: Task) -> Any:
    beams = max(task.beams, 1)
    return genai.GenerationConfig(
        max_new_tokens=task.tokens_out,
        ignore_eos=True,
        num_beams=beams,
        num_return_sequences=beams,
        do_sample=task.temperature > 0,
        temperature=task.temperature or 1.0,
    )


class Batching:
    """OpenVINO's pipeline with continuous batching and paged attention."""

    def __init__(self, folder: Path, properties: dict[str, Any]) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 1
        scheduler.max_num_batched_tokens = 2048
        scheduler.max_num_seqs = 1024
        self._pipeline = genai.ContinuousBatchingPipeline(str(folder), scheduler, "CPU", properties)

    def generate(self, task: Task) -> list[list[int]] | None:
        if task.logprobs is not None:
            return None
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in task.prompts]
        results = self._pipeline.generate(prompts, [_settings(task)] * len(prompts))
        return [ids for result in results for ids in result.m_generation_ids]


class Stateful:
    """OpenVINO's plain pipeline, with all the prompts in one batch."""

    def __init__(self, folder: Path, properties: dict[str, Any]) -> None:
        self._pipeline = genai.LLMPipeline(str(folder), "CPU", ATTENTION_BACKEND="SDPA", **properties)

    def generate(self, task: Task) -> list[list[int]] | None:
        if task.logprobs is not None:
            return None
        ids = np.array(task.prompts, np.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        return list(self._pipeline.generate(inputs, _settings(task)).tokens)


class LookingUp:
    """OpenVINO's pipeline with prompt look-up, for one prompt."""

    def __init__(self, folder: Path, properties: dict[str, Any], draft_length: int) -> None:
        self._pipeline = genai.LLMPipeline(str(folder), "CPU", prompt_lookup=True, **properties)
        self._draft_length = draft_length

    def generate(self, task: Task) -> list[list[int]] | None:
        settings = _settings(task)
        settings.num_assistant_tokens = self._draft_length
        settings.max_ngram_size = 3
        return list(
            self._pipeline.generate(openvino.Tensor(np.array(task.prompts, np.int64)), settings).tokens
        )


def variants(model: Path, folder: Path, precision: str) -> Variants:
    weights = {"16-bit": "fp16", "int8": "int8"}[precision]
    export = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino", "--model", str(model)]
    export += ["--task", "text-generation-with-past", "--weight-format", weights]
    exported = made_once(
        folder / f"openvino-{weights}", lambda draft: subprocess.run([*export, draft], check=True, stdout=2)
    )
    properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads()}
    if precision == "16-bit":
        properties |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}
    found: Variants = {
        f"{weights}, {kind.__name__.lower()}": functools.partial(kind, exported, properties)
        for kind in (Batching, Stateful)
    }
    for length in DRAFT_LENGTHS:
        found[f"{weights}, drafts of {length}{LOOK_UP}"] = functools.partial(
            LookingUp, exported, properties, length
        )
    return found
