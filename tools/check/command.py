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
from ringmill.tools.check import generations, models
from ringmill.tools.check.generations import REQUESTS, Requests
from ringmill.tools.check.operations import operation_errors
from ringmill.tools.check.reference import Reference
from ringmill.tools.check.step_time import describe_step_time
from ringmill.tools.random_models import shape, write_random_model

_PLAIN = "qwen3"
_HYBRID = "qwen3.5-moe"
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
# The reference has the unrounded weights, and rounding these small matrices to int4 moves a result by 10%.
_INT4 = _Tolerance(operation=0.15, logprob=0.5)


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
        folder = Path(scratch)
        for name, settings in models.MODELS.items():
            write_random_model(folder / name, settings, models.SPREAD)
        config = Model.load(str(folder / _PLAIN), EngineOptions.checked(options), lambda _: None).config
        # Without `quantization`, as in the runs in float32, an engine might choose another backend.
        options |= {"backend": config.backend, "device": config.device}
        print(
            f"Checking the {config.backend} backend on {config.device} against torch in float32.", flush=True
        )
        for name, error, allowed in _findings(folder, config, options):
            if error <= allowed:
                verdict = "ok"
            else:
                verdict = "FAILED"
                failures += 1
            print(f"{verdict:8}{name:32}error {error:.1e}, allowed {allowed:.1e}", flush=True)
        if times_a_step:
            print(_step_time(model, folder / _PLAIN, config, options))
    print(f"{failures} checks failed." if failures else "Every check passed.")
    return 1 if failures else 0


def _step_time(model: str | None, checked: Path, config: EngineConfig, options: dict[str, Any]) -> str:
    """`checked` is one of the small models, in the check's scratch folder."""
    if _is_interpreted(config):
        return f"In Triton's interpreter: {describe_step_time(checked, config, options, 2)}"
    if model:
        return describe_step_time(path_of(model), config, options, 32)
    write_random_model(timed := checked.with_name("timed"), _TIMED)
    return describe_step_time(timed, config, options, 32)


def _findings(folder: Path, config: EngineConfig, options: dict[str, Any]) -> Iterator[Finding]:
    # The cpu backend widens its weights to float32 in registers, whatever their dtype.
    computes_in_float32 = config.dtype == "float32" or config.backend == "cpu"
    rounds = bool(config.quantization) or not computes_in_float32 or config.kv_cache_dtype != "float32"
    tolerance = _ROUNDED if rounds else _EXACT
    if config.quantization == "int4":
        tolerance = _INT4
    by_model = [operation_errors(folder / name, config) for name in models.MODELS]
    for name in dict.fromkeys(name for errors in by_model for name in errors):
        yield Finding(name, max(errors.get(name, 0) for errors in by_model), tolerance.operation)

    def generate(name: str, requests: Requests, **changes: Any) -> dict[str, Result]:
        with LLM(folder / name, **options | changes) as llm:
            return generations.generate(llm, requests)

    # Rounding may tip a draw, so tokens are compared in float32.
    exact = _FLOAT32 if rounds else {}
    with closing(Reference(config, folder / _PLAIN)) as reference:
        found = generate(_PLAIN, REQUESTS, **exact)
        yield from _compare(found, generations.expect(reference, REQUESTS))
        if config.backend == "triton":
            eager = generate(_PLAIN, REQUESTS, **exact, enforce_eager=True)
            error = max(generations.difference(eager[name], found[name]) for name in found)
            yield Finding("eager against graphs", error, _EXACT.logprob)
        if rounds:
            drift = generations.drift(generate(_PLAIN, REQUESTS), reference)
            yield Finding("generations in low precision", drift, tolerance.logprob)

    vocab_size = models.INTERPRETED_WIDE_VOCABULARY if _is_interpreted(config) else models.WIDE_VOCABULARY
    write_random_model(folder / "wide", models.wide_model(vocab_size), models.WIDE_SPREAD)
    for name, requests in (
        (_HYBRID, generations.HYBRID_REQUESTS),
        ("wide", generations.wide_requests(vocab_size)),
    ):
        with closing(Reference(config, folder / name)) as reference:
            yield from _compare(generate(name, requests, **exact), generations.expect(reference, requests))


def _compare(found: dict[str, Result], expected: dict[str, Result]) -> Iterator[Finding]:
    for name, result in found.items():
        yield Finding(name, generations.difference(result, expected[name]), _EXACT.logprob)


def _is_interpreted(config: EngineConfig) -> bool:
    return config.backend == "triton" and config.device == "cpu"
