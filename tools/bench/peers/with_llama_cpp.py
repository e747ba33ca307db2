"""llama.cpp, through the C interface of llama-cpp-python, with a sequence for each prompt."""

import ctypes
import functools
import json
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from safetensors.torch import load_file

from .worker import DRAFT_LENGTHS, LOOK_UP, Task, Variants, made_once, threads

_POSITIONS = 4096  # in one call
_CONTEXT_STEP = 256
_SEQUENCES = 32


class LlamaCpp:
    """A loaded GGUF file, with a context for each size of task. It decodes greedily and no other way."""

    def __init__(self, path: Path, flash: bool, draft_length: int = 0) -> None:
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        self._flash = flash
        self._draft_length = draft_length
        self._size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch = llama.llama_batch_init(_POSITIONS, 0, 1)
        self._kept_prompts: list[list[int]] = []
        self._contexts = functools.cache(self._context)

    def generate(self, task: Task) -> list[list[int]] | None:
        if task.beams or task.temperature or task.logprobs is not None or len(task.prompts) > _SEQUENCES:
            return None
        length = len(task.prompts[0])
        context = self._contexts(len(task.prompts), (length + task.tokens_out) // _CONTEXT_STEP + 1)
        memory = llama.llama_get_memory(context)
        start = 0
        if task.same_prompt and task.prompts == self._kept_prompts:
            start = length - 1
            llama.llama_memory_seq_rm(memory, -1, start, -1)
        else:
            llama.llama_memory_clear(memory, False)
        if task.same_prompt:
            self._kept_prompts = task.prompts
        if self._draft_length:
            return [self._generate_with_drafts(context, task.prompts[0], task.tokens_out)]
        pending = [prompt[start:] for prompt in task.prompts]
        steps = []
        for _ in range(task.tokens_out):
            steps.append(self._decode(context, pending, start, 1).argmax(1))
            start += len(pending[0])
            pending = steps[-1][:, None].tolist()
        return list(np.transpose(steps).tolist())

    def logits(self, ids: list[int]) -> Any:
        context = self._contexts(1, len(ids) // _CONTEXT_STEP + 1)
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        return self._decode(context, [ids], 0, len(ids)).copy()

    def _generate_with_drafts(self, context: Any, prompt: list[int], count: int) -> list[int]:
        """The drafts are those of llama-cpp-python's own prompt look-up."""
        look_up = LlamaPromptLookupDecoding(num_pred_tokens=self._draft_length)
        ids = [*prompt, int(self._decode(context, [prompt], 0, 1).argmax())]
        while (left := len(prompt) + count - len(ids)) > 0:
            draft = look_up(np.array(ids, np.intc))[: left - 1].tolist()
            drawn = self._decode(context, [[ids[-1], *draft]], len(ids) - 1, 1 + len(draft)).argmax(1)
            accepted = np.logical_and.accumulate(drawn[:-1] == draft).sum()
            ids += drawn[: accepted + 1].tolist()
            llama.llama_memory_seq_rm(llama.llama_get_memory(context), -1, len(ids) - 1, -1)
        return ids[len(prompt) :]

    def _context(self, sequences: int, steps: int) -> Any:
        """Each sequence has room for `steps` times _CONTEXT_STEP positions."""
        settings = llama.llama_context_default_params()
        settings.n_ctx = sequences * steps * _CONTEXT_STEP
        settings.n_batch = _POSITIONS
        settings.n_seq_max = sequences
        settings.n_threads = settings.n_threads_batch = threads()
        settings.flash_attn_type = int(self._flash)
        return llama.llama_init_from_model(self._model, settings)

    def _decode(self, context: Any, sequences: list[list[int]], start: int, wanted: int) -> Any:
        """The logits of each sequence's last `wanted` positions."""
        batch = self._batch
        at = 0
        for number, ids in enumerate(sequences):
            for offset, token in enumerate(ids):
                batch.token[at] = token
                batch.pos[at] = start + offset
                batch.logits[at] = offset >= len(ids) - wanted
                batch.n_seq_id[at] = 1
                batch.seq_id[at][0] = number
                at += 1
        batch.n_tokens = at
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(sequences) * wanted, self._size))


def _convert(model: Path, kind: Any, target: Path) -> None:
    """llama.cpp's converter is in no package. Prompts are ids, so the file needs no tokenizer."""
    config = json.loads((model / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("only plain Llama checkpoints are converted to GGUF")
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 10000.0))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(model.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            values = tensor.float().numpy()
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                # Its rotary embedding turns neighbours, where transformers' turns halves.
                values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            stored = kind if values.ndim > 1 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(
                names.get_name(name, (".weight",)), gguf.quantize(values, stored), raw_dtype=stored
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(model: Path, folder: Path, target: Path) -> None:
    """To Q4_K_M, by llama.cpp's own quantizer."""
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = llama.LLAMA_FTYPE_MOSTLY_Q4_K_M
    source = _converted(model, folder, "BF16")
    if status := llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama_model_quantize gave {status}")


def _converted(model: Path, folder: Path, name: str) -> Path:
    return made_once(
        folder / f"{name}.gguf", functools.partial(_convert, model, gguf.GGMLQuantizationType[name])
    )


def variants(model: Path, folder: Path, precision: str) -> Variants:
    llama.llama_backend_init()
    if precision == "gguf":
        files = {"the same file": model}
    elif precision == "int4":
        files = {"Q4_K_M": made_once(folder / "Q4_K_M.gguf", functools.partial(_quantize, model, folder))}
    else:
        names = ("Q8_0",) if precision == "int8" else ("F16", "BF16")
        files = {name: _converted(model, folder, name) for name in names}
    found: Variants = {}
    for name, path in files.items():
        found[name] = functools.partial(LlamaCpp, path, False)
        found[f"{name}, flash attention"] = functools.partial(LlamaCpp, path, True)
        for length in DRAFT_LENGTHS:
            found[f"{name}, drafts of {length}{LOOK_UP}"] = functools.partial(LlamaCpp, path, False, length)
    return found
