"""CTranslate2, which takes token strings."""

import functools
import json
import os
from pathlib import Path

import ctranslate2

from .worker import Task, Variants, made_once, threads


class CTranslate2:
    """A converted model, loaded at one precision."""

    def __init__(self, folder: Path, precision: str) -> None:
        self._spellings = json.loads((folder / "vocabulary.json").read_bytes())
        self._generator = ctranslate2.Generator(str(folder), compute_type=precision, intra_threads=threads())

    def generate(self, task: Task) -> list[list[int]] | None:
        if task.logprobs is not None:
            return None
        beams = max(task.beams, 1)
        results = self._generator.generate_batch(
            [[self._spellings[token] for token in prompt] for prompt in task.prompts],
            min_length=task.tokens_out,
            max_length=task.tokens_out,
            include_prompt_in_result=False,
            beam_size=beams,
            num_hypotheses=beams,
            sampling_topk=0 if task.temperature else 1,
            sampling_temperature=task.temperature or 1,
        )
        return [ids for result in results for ids in result.sequences_ids]


def variants(model: Path, folder: Path, precision: str) -> Variants:
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"
    converter = ctranslate2.converters.TransformersConverter(str(model))
    converted = made_once(
        folder / "ctranslate2", lambda draft: converter.convert(str(draft), quantization="float32")
    )
    compute_type = {"16-bit": "float32", "int8": "int8"}[precision]
    return {compute_type: functools.partial(CTranslate2, converted, compute_type)}
