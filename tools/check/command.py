"""`ringmill check`"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringmill.actors.config import EngineConfig
from ringmill.blocking import LLM
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.tools.bench.race import folder_of
from ringmill.tools.check import generations
from ringmill.tools.check.operations import operation_errors
from ringmill.tools.check.pace import describe_pace
from ringmill.tools.random_models import shape, write_random_model

# Between them they take every operation, head sizes from 64 to 256, groups and windows.
MODELS = {
    "qwen3": shape("qwen3", 300, 72, 100, 2, 6, 2, 128),
    "gemma3": shape("gemma3_text", 300, 72, 100, 2, 2, 1, 256, sliding_window=9, sliding_window_pattern=2),
    "qwen3-moe": shape(
        "qwen3_moe", 300, 72, 100, 1, 2, 2, 80, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=40
    ),
    "gpt2": shape("gpt2", 300, 128, 200, 1, 2, 2, 64, n_positions=1024),
}
SPREAD = 0.1
_TIMED = shape("qwen3", 32768, 1024, 3072, 16, 16, 8, 128, tie_word_embeddings=True)
_SMALL = {
    "max_model_len": 512,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": "256MiB",
}
_REFERENCE = {
    "backend": "torch",
    "device": "cpu",
    "dtype": "float32",
    "kv_cache_dtype": "auto",
    "quantization": None,
}
# The errors allowed in an operation and in a logprob.
_EXACT, _NARROW = (2e-5, 1e-3), (3e-2, 0.25)

Finding = tuple[str, float, float]  # what was compared, its error, and the error allowed


def run_check(model: str | None, given: dict[str, Any]) -> int:
    """Returns the exit status."""
    options, failures = _SMALL | given, 0
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch) / name for name in MODELS]
        for folder in folders:
            write_random_model(folder, MODELS[folder.name], SPREAD)
        config = Model.load(str(folders[0]), EngineOptions.checked(options), lambda _: None).config
        print(
            f"Checking the {config.backend} backend on {config.device} against torch in float32.", flush=True
        )
        for name, error, allowed in _findings(folders, config, options):
            verdict = "ok" if error <= allowed else "FAILED"
            failures += verdict != "ok"
            print(f"{verdict:8}{name:32}error {error:.1e}, allowed {allowed:.0e}", flush=True)
        if config.backend == "triton" and config.device == "cpu":
            print("In Triton's interpreter:", describe_pace(folders[0], config, options, 2))
        else:
            if not model:
                write_random_model(Path(scratch) / "timed", _TIMED)
            print(describe_pace(folder_of(model) if model else Path(scratch) / "timed", config, options, 32))
    print(f"{failures} checks failed." if failures else "Every check passed.")
    return int(failures > 0)


def _findings(folders: list[Path], config: EngineConfig, options: dict[str, Any]) -> Iterator[Finding]:
    exact_weights = config.dtype == "float32" or (config.backend == "cpu" and not config.quantization)
    narrow = config.quantization or not exact_weights or config.kv_cache_dtype != "float32"
    in_an_operation, in_a_logprob = _NARROW if narrow else _EXACT
    errors = [operation_errors(folder, config) for folder in folders]
    for name in dict.fromkeys(name for some in errors for name in some):
        yield name, max(some.get(name, 0) for some in errors), in_an_operation

    def generated(**changes: Any) -> Any:
        with LLM(folders[0], **options | changes) as llm:
            return generations.generate(llm)

    with LLM(folders[0], **options | _REFERENCE) as reference:
        expected = generations.generate(reference)
        wide = {"dtype": "float32", "kv_cache_dtype": "auto", "quantization": None}
        found = generated(**wide if narrow else {})
        for name, result in found.items():
            yield name, generations.difference(result, expected[name]), _EXACT[1]
        if config.backend == "triton":
            eager = generated(**wide, enforce_eager=True)
            yield (
                "eager against graphs",
                max(generations.difference(eager[name], found[name]) for name in found),
                _EXACT[1],
            )
        if narrow:
            yield "generations in narrow numbers", generations.drift(generated(), reference), in_a_logprob
