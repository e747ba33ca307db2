"""transformers in float32, with all the prompts in one batch."""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers

from .worker import DRAFT_LENGTHS, LOOK_UP, Task, Variants, threads


class Transformers:
    """A model that runs through `generate`, with no EOS."""

    def __init__(self, model: Path, draft_length: int | None = None) -> None:
        self._draft_length = draft_length
        torch.set_num_threads(threads())
        load = transformers.AutoModelForCausalLM.from_pretrained
        if model.is_file():
            self._model = load(model.parent, gguf_file=model.name, dtype=torch.float32)
        else:
            self._model = load(model, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(self, task: Task) -> list[list[int]]:
        def list_top(tokens: Any, logits: Any) -> Any:
            logits.log_softmax(-1).topk(task.logprobs)
            return logits

        ids = torch.tensor(task.prompts)
        beams = max(task.beams, 1)
        sampling = {"do_sample": True, "temperature": task.temperature, "top_k": 0}
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=task.tokens_out,
            logits_processor=[list_top] if task.logprobs else [],
            prompt_lookup_num_tokens=self._draft_length,
            num_beams=beams,
            num_return_sequences=beams,
            **(sampling if task.temperature else {"do_sample": False}),
        )
        return list(output[:, ids.shape[1] :][:, : task.tokens_out].tolist())

    @torch.inference_mode()
    def logits(self, ids: list[int]) -> Any:
        return self._model(torch.tensor([ids])).logits[0].numpy()


def variants(model: Path, folder: Path, precision: str) -> Variants:
    if precision not in ("16-bit", "gguf"):
        return {}
    found: Variants = {"float32": functools.partial(Transformers, model)}
    for length in DRAFT_LENGTHS:
        found[f"float32, drafts of {length}{LOOK_UP}"] = functools.partial(Transformers, model, length)
    return found
