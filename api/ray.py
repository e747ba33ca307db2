"""Runs the engine as a stage of Ray Data, with one engine in each worker."""

import dataclasses
import math
from typing import Any

import numpy as np

from ringmill.actors.errors import RequestError, StartupError
from ringmill.blocking import LLM
from ringmill.outputs import Logprobs, Output
from ringmill.params import SamplingParams
from ringmill.shm.arrays import Array

try:
    import ray
except ImportError:
    raise StartupError("Ray is not installed. Install ringmill's ray extra.") from None

_DEFAULT_BATCH_SIZE = 256
_NO_IDS = np.zeros(0, np.int32)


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
        on_cpu = (
            options.get("device") == "cpu" or options.get("backend") == "cpu" or options.get("quantization")
        )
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
        if self._column not in batch:
            raise RequestError(f"The dataset has no column {self._column}, only {', '.join(batch)}.")
        answers = self._answer(list(batch[self._column]))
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
    placement = Placement.plan(workers, options)
    return dataset.map_batches(
        Generate,
        fn_constructor_args=(str(model), params or SamplingParams(), column),
        fn_constructor_kwargs=placement.options,
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=placement.workers),
        **placement.resources,
    )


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
