"""transformers, with all the prompts in one batch: in float32 on the CPU, and compiled in bf16 on a GPU."""

import functools
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from .worker import AS_ON_A_GPU, DRAFT_LENGTHS, LOOK_UP, ON_A_GPU, Task, Variants, threads

_CACHE_LENGTH_STEP = 256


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

        ids = torch.tensor(task.prompts, device=self._model.device)
        beams = max(task.beams, 1)
        sampling = {"do_sample": True, "temperature": task.temperature, "top_k": 0}
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=task.tokens_out,
            logits_processor=[list_top] if task.logprobs else [],
            **self._settings(task),
            num_beams=beams,
            num_return_sequences=beams,
            **(sampling if task.temperature else {"do_sample": False}),
        )
        return list(output[:, ids.shape[1] :][:, : task.tokens_out].tolist())

    @torch.inference_mode()
    def logits(self, ids: list[int]) -> Any:
        return self._model(torch.tensor([ids], device=self._model.device)).logits[0].float().cpu().numpy()

    def _settings(self, task: Task) -> dict[str, Any]:
        return {"prompt_lookup_num_tokens": self._draft_length}


class CompiledTransformers(Transformers):
    """Given a static cache on a GPU, `generate` compiles the model and replays its steps as CUDA graphs."""

    def __init__(self, model: Path, device: str, compiling: Any) -> None:
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._model = load(model, dtype=torch.bfloat16, device_map=device)
        self._compiling = compiling
        self._model.generation_config.eos_token_id = None
        self._caches: dict[tuple[int, int], Any] = {}

    def _settings(self, task: Task) -> dict[str, Any]:
        """A cache is kept for each size, since a new one would be compiled and captured again."""
        if task.beams:
            return {}  # `generate` compiles no beam search, so a static cache would only slow it.
        rows = len(task.prompts)
        length = _CACHE_LENGTH_STEP * math.ceil((len(task.prompts[0]) + task.tokens_out) / _CACHE_LENGTH_STEP)
        if (rows, length) not in self._caches:
            self._caches[rows, length] = transformers.StaticCache(self._model.config, max_cache_len=length)
        self._caches[rows, length].reset()
        return {"past_key_values": self._caches[rows, length], "compile_config": self._compiling}


def _with_cuda_graphs(model: Path) -> CompiledTransformers:
    compiling = transformers.CompileConfig(mode="reduce-overhead", dynamic=False)
    return CompiledTransformers(model, "cuda", compiling)


def _traced_on_the_cpu(model: Path) -> CompiledTransformers:
    """torch.compile traces the model as it would on a GPU, but makes no kernels, which would take minutes."""
    compiling = transformers.CompileConfig(backend="eager", mode="default", dynamic=False)
    compiling._compile_all_devices = True
    return CompiledTransformers(model, "cpu", compiling)


def variants(model: Path, folder: Path, precision: str) -> Variants:
    if precision == ON_A_GPU:
        return {"bfloat16, static cache, CUDA graphs": functools.partial(_with_cuda_graphs, model)}
    if precision == AS_ON_A_GPU:
        return {"bfloat16, static cache, traced on the CPU": functools.partial(_traced_on_the_cpu, model)}
    if precision not in ("16-bit", "gguf"):
        return {}
    found: Variants = {"float32": functools.partial(Transformers, model)}
    for length in DRAFT_LENGTHS:
        found[f"float32, drafts of {length}{LOOK_UP}"] = functools.partial(Transformers, model, length)
    return found
