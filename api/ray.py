"""Runs the engine as a stage of Ray Data, with one engine in each worker."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringmill.actors.errors import RequestError, StartupError
from ringmill.blocking import LLM
from ringmill.inputs.pooling.forms import paired
from ringmill.inputs.pooling.options import PoolingOptions
from ringmill.options import EngineOptions
from ringmill.outputs import Logprobs, Output
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Array, Floats

try:
    import ray
except ImportError:
    raise StartupError("Ray is not installed. Install ringmill's ray extra.") from None

_DEFAULT_BATCH_SIZE = 256
_NO_IDS = np.zeros(0, np.int32)
_POOLING_OPTIONS = [option.name for option in dataclasses.fields(PoolingOptions)]
_POOLED_COLUMNS = {"embed": "embedding", "rerank": "score", "classify": "scores"}


@dataclasses.dataclass(frozen=True)
class Placement:
    """How many Ray workers to start, and what each one gets."""

    workers: int
    resources: dict[str, int]  # This is what Ray sets aside for each worker.
    options: dict[str, Any]  # These are the options of each worker's engine.

    @classmethod
    def plan(cls, workers: int | None, options: dict[str, Any]) -> "Placement":
        """By default a worker for each GPU, or else for each machine, with that machine's cores."""
        if not ray.is_initialized():
            ray.init()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        given = {name: options[name] for name in ("device", "backend", "quantization") if options.get(name)}
        on_cpu = EngineOptions(**given).wants_the_cpu
        gpus = 0 if on_cpu else int(sum(node.get("GPU", 0) for node in nodes))
        if gpus or options.get("device") == "cuda":
            return cls(workers or max(gpus, 1), {"num_cpus": 0, "num_gpus": 1}, options)
        workers = workers or max(len(nodes), 1)
        workers_per_node = math.ceil(workers / max(len(nodes), 1))
        fewest_cores = min((int(node["CPU"]) for node in nodes), default=1)
        threads = options.get("threads") or max(1, fewest_cores // workers_per_node)
        # One core is left to Ray, whose reads and writes would otherwise wait for ever.
        return cls(workers, {"num_cpus": threads - 1}, options | {"threads": threads, "device": "cpu"})


class Generate:
    """For `Dataset.map_batches`. It gives a row for each sample or beam, with the input's columns too."""

    def __init__(self, model: str, params: SamplingParams, column: str = "prompt", **options: Any) -> None:
        self._llm = LLM(model, **options)
        self._params = params
        self._column = column

    def __call__(self, batch: dict[str, Array]) -> dict[str, Array]:
        answers = self._answer(_values_of(batch, self._column))
        rows = [row for answer in answers for row in answer]
        sources = np.repeat(np.arange(len(answers)), [len(answer) for answer in answers])
        input_columns = {name: values[sources] for name, values in batch.items()}
        output_columns = {name: _column([row[name] for row in rows]) for name in rows[0]}
        return input_columns | output_columns

    def _answer(self, prompts: list[Any]) -> list[list[dict[str, Any]]]:
        """Each prompt's rows. A batch that is refused is split in halves, until the bad prompt is alone."""
        try:
            if _is_conversation(prompts[0]):
                conversations = [list(messages) for messages in prompts]
                results = self._llm.chat(conversations, self._params, progress=False)
            else:
                results = self._llm.generate(prompts, self._params, progress=False)
        except RequestError as error:
            if (half := len(prompts) // 2) > 0:
                return self._answer(prompts[:half]) + self._answer(prompts[half:])
            return [[self._row(_NO_IDS, Output(0, "", _NO_IDS, None, None, None, None), str(error))]]
        return [
            [self._row(result.prompt_token_ids, output) for output in result.outputs] for result in results
        ]

    def _row(self, prompt_ids: Array, output: Output, error: str = "") -> dict[str, Any]:
        row: dict[str, Any] = {
            "sample": output.index,
            "generated_text": output.text,
            "prompt_token_ids": prompt_ids,
            "token_ids": output.token_ids,
            "finish_reason": output.finish_reason or "error",
            "error": error,
        }
        if self._params.use_beam_search:
            row["score"] = np.nan if output.score is None else output.score
        if (top := self._params.logprobs) is not None:
            shape = (0, 1 + max(top, 0))  # A refused prompt has no tokens.
            logprobs = output.logprobs or Logprobs(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
            row |= {"logprobs": logprobs.sampled, "ranks": logprobs.ranks}
            if top:
                row |= {"top_ids": logprobs.top_ids, "top_logprobs": logprobs.top_logprobs}
        return row


def generate(
    dataset: Any,
    model: str,
    params: SamplingParams | None = None,
    *,
    column: str = "prompt",
    workers: int | None = None,
    batch_size: int = _DEFAULT_BATCH_SIZE,
    **options: Any,
) -> Any:
    """Add the stage to a dataset whose `column` holds text, token ids or chat messages."""
    arguments = str(model), params or SamplingParams(), column
    return _add_stage(dataset, Generate, arguments, workers, batch_size, options)


class Pool:
    """For `Dataset.map_batches`. It adds a column with each row's vector or score, and one with any error."""

    def __init__(self, model: str, task: str, columns: Sequence[str], **options: Any) -> None:
        """To rerank, there are two `columns`. `options` are the engine's, and those of PoolingOptions."""
        self._options = {name: options.pop(name) for name in _POOLING_OPTIONS if name in options}
        self._llm = LLM(model, **options)
        self._task = task
        self._columns = columns
        self._pool([])  # A wrong task or option is refused now, and not for each row.

    def __call__(self, batch: dict[str, Array]) -> dict[str, Array]:
        columns = [_values_of(batch, column) for column in self._columns]
        if self._task == "rerank":
            texts: list[Any] = paired(*columns)
        else:
            texts = [each.tolist() if isinstance(each, np.ndarray) else each for each in columns[0]]
        vectors, errors = self._answer(texts)
        results = vectors[:, 0] if self._task == "rerank" else vectors
        return batch | {_POOLED_COLUMNS[self._task]: results, "error": np.array(errors)}

    def _answer(self, texts: list[Any]) -> tuple[Floats, list[str]]:
        """A batch that is refused is split in halves, until the bad text is alone. Its vector is NaN."""
        try:
            return self._pool(texts), [""] * len(texts)
        except RequestError as error:
            if (half := len(texts) // 2) == 0:
                return np.full((1, self._pool([]).shape[1]), np.nan, np.float32), [str(error)]
        first, first_errors = self._answer(texts[:half])
        second, second_errors = self._answer(texts[half:])
        return np.concatenate([first, second]), first_errors + second_errors

    def _pool(self, texts: list[Any]) -> Floats:
        return self._llm.pool(self._task, texts, self._columns[-1], self._options, progress=False).vectors()


def embed(
    dataset: Any,
    model: str,
    *,
    column: str = "text",
    workers: int | None = None,
    batch_size: int = _DEFAULT_BATCH_SIZE,
    **options: Any,
) -> Any:
    """Add the column `embedding` to a dataset whose `column` holds text or token ids."""
    return _add_stage(dataset, Pool, (str(model), "embed", [column]), workers, batch_size, options)


def rerank(
    dataset: Any,
    model: str,
    *,
    columns: tuple[str, str] = ("query", "document"),
    workers: int | None = None,
    batch_size: int = _DEFAULT_BATCH_SIZE,
    **options: Any,
) -> Any:
    """Add the column `score` to a dataset whose `columns` hold queries and documents."""
    return _add_stage(dataset, Pool, (str(model), "rerank", columns), workers, batch_size, options)


def classify(
    dataset: Any,
    model: str,
    *,
    column: str = "text",
    workers: int | None = None,
    batch_size: int = _DEFAULT_BATCH_SIZE,
    **options: Any,
) -> Any:
    """Add the column `scores` to a dataset whose `column` holds text, token ids or chat messages."""
    return _add_stage(dataset, Pool, (str(model), "classify", [column]), workers, batch_size, options)


def _add_stage(
    dataset: Any,
    stage: type,
    arguments: tuple[Any, ...],
    workers: int | None,
    batch_size: int,
    options: dict[str, Any],
) -> Any:
    placement = Placement.plan(workers, options)
    return dataset.map_batches(
        stage,
        fn_constructor_args=arguments,
        fn_constructor_kwargs=placement.options,
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=placement.workers),
        **placement.resources,
    )


def _values_of(batch: dict[str, Array], column: str) -> list[Any]:
    if column not in batch:
        raise RequestError(f"The dataset has no column {column}, only {', '.join(batch)}.")
    return list(batch[column])


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | np.ndarray) and len(prompt) > 0 and isinstance(prompt[0], dict)


def _column(values: list[Any]) -> Array:
    """Arrays go in a column of objects, even if they happen to have the same length in this batch."""
    if not isinstance(values[0], np.ndarray):
        return np.array(values)
    ragged = np.empty(len(values), object)
    for number, value in enumerate(values):
        ragged[number] = np.ascontiguousarray(value)
    return ragged
