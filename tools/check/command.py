"""`ringmill check`: compares a backend's operations and generations with the reference, and times a step."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from ringmill.actors.config import EngineConfig
from ringmill.blocking import LLM
from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from ringmill.outputs import Result
from ringmill.tools.bench.race import path_of
from ringmill.tools.bench.workloads import without_draft_model
from ringmill.tools.check import generations
from ringmill.tools.check.operations import operation_errors
from ringmill.tools.check.reference import Reference
from ringmill.tools.check.step_time import describe_step_time
from ringmill.tools.random_models import shape, write_random_model

# Between them they take every operation of the triton backend, head sizes from 64 to 256, groups and windows.
MODELS = {
    "qwen3": shape("qwen3", 300, 72, 100, 2, 6, 2, 128),
    "gemma3": shape("gemma3_text", 300, 72, 100, 2, 2, 1, 256, sliding_window=9, sliding_window_pattern=2),
    "qwen3-moe": shape(
        "qwen3_moe", 300, 72, 100, 1, 2, 2, 80, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=40
    ),
    "gpt2": shape("gpt2", 300, 128, 200, 1, 2, 2, 64, n_positions=1024),
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "top_k_experts": 2, "moe_intermediate_size": 40}
# These take the operations that only the cpu and torch backends have.
HOST_MODELS = {
    "lfm2-moe": shape(
        "lfm2_moe",
        *(300, 72, 100, 2, 2, 1, 64),
        layer_types=["conv", "full_attention"],
        num_dense_layers=1,
        **_EXPERTS,
    ),
    "qwen3.5-moe": shape(
        "qwen3_5_moe_text",
        *(300, 72, 100, 2, 2, 1, 64),
        full_attention_interval=2,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        shared_expert_intermediate_size=40,
        **_EXPERTS,
    ),
    "gemma4": shape(
        "gemma4_text",
        # It does not scale its queries. With large random heads, rounding would swing its softmax.
        *(300, 72, 100, 3, 2, 1, 8),
        global_head_dim=16,
        sliding_window=9,
        final_logit_softcapping=30.0,
        enable_moe_block=True,
        **_EXPERTS,
    ),
    "gpt-oss": shape("gpt_oss", 300, 72, 100, 2, 2, 1, 64, sliding_window=9, **_EXPERTS),
}
SPREAD = 0.1  # the standard deviation of their weights
_TIMED = shape("qwen3", 32768, 1024, 3072, 16, 16, 8, 128, tie_word_embeddings=True)
_SMALL = {
    "max_model_len": 512,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": "256MiB",
}
_FLOAT32 = {"dtype": "float32", "kv_cache_dtype": "auto", "quantization": None}


class _Tolerance(NamedTuple):
    """The errors that are allowed."""

    operation: float  # as a share of its largest result
    logprob: float


_EXACT = _Tolerance(operation=2e-5, logprob=1e-3)
_ROUNDED = _Tolerance(operation=3e-2, logprob=0.25)  # with 16-bit or 8-bit numbers
# The reference has the unrounded weights, and rounding these small matrices to int4 moves a result by 6%.
_INT4 = _Tolerance(operation=0.12, logprob=0.5)


class Finding(NamedTuple):
    """One comparison."""

    name: str
    error: float
    allowed: float


def run_check(model: str | None, given: dict[str, Any], *, times_a_step: bool = True) -> int:
    """Returns the exit status."""
    options = _SMALL | without_draft_model(given)  # The models that it checks have tokenizers of their own.
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        models = MODELS | HOST_MODELS
        folders = [Path(scratch) / name for name in models]
        for folder in folders:
            write_random_model(folder, models[folder.name], SPREAD)
        config = Model.load(str(folders[0]), EngineOptions.checked(options), lambda _: None).config
        if config.backend == "triton":
            folders = [folder for folder in folders if folder.name not in HOST_MODELS]
        print(
            f"Checking the {config.backend} backend on {config.device} against torch in float32.", flush=True
        )
        for name, error, allowed in _findings(folders, config, options):
            if error <= allowed:
                verdict = "ok"
            else:
                verdict = "FAILED"
                failures += 1
            print(f"{verdict:8}{name:32}error {error:.1e}, allowed {allowed:.1e}", flush=True)
        if times_a_step:
            print(_step_time(model, folders[0], config, options))
    print(f"{failures} checks failed." if failures else "Every check passed.")
    return 1 if failures else 0


def _step_time(model: str | None, checked: Path, config: EngineConfig, options: dict[str, Any]) -> str:
    """`checked` is one of the small models, in the check's scratch folder."""
    if config.backend == "triton" and config.device == "cpu":
        return f"In Triton's interpreter: {describe_step_time(checked, config, options, 2)}"
    if model:
        return describe_step_time(path_of(model), config, options, 32)
    write_random_model(timed := checked.with_name("timed"), _TIMED)
    return describe_step_time(timed, config, options, 32)


def _findings(folders: list[Path], config: EngineConfig, options: dict[str, Any]) -> Iterator[Finding]:
    # The cpu backend widens its weights to float32 in registers, whatever their dtype.
    computes_in_float32 = config.dtype == "float32" or config.backend == "cpu"
    rounds = bool(config.quantization) or not computes_in_float32 or config.kv_cache_dtype != "float32"
    tolerance = _ROUNDED if rounds else _EXACT
    if config.quantization == "int4":
        tolerance = _INT4
    by_model = [operation_errors(folder, config) for folder in folders]
    for name in dict.fromkeys(name for errors in by_model for name in errors):
        yield Finding(name, max(errors.get(name, 0) for errors in by_model), tolerance.operation)

    def generate(**changes: Any) -> dict[str, Result]:
        with LLM(folders[0], **options | changes) as llm:
            return generations.generate(llm)

    with closing(Reference(config)) as reference:
        # Rounding may tip a draw, so tokens are compared in float32.
        expected = generations.expect(reference)
        found = generate(**_FLOAT32) if rounds else generate()
        for name, result in found.items():
            yield Finding(name, generations.difference(result, expected[name]), _EXACT.logprob)
        if config.backend == "triton":
            eager = generate(**_FLOAT32, enforce_eager=True)
            error = max(generations.difference(eager[name], found[name]) for name in found)
            yield Finding("eager against graphs", error, _EXACT.logprob)
        if rounds:
            drift = generations.drift(generate(), reference)
            yield Finding("generations in low precision", drift, tolerance.logprob)
