"""Lets TRL's GRPOTrainer sample from ringmill. It imports neither TRL nor torch."""

import itertools
import random
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ringmill.actors.errors import RequestError
from ringmill.blocking import LLM
from ringmill.params import SamplingParams

__all__ = ["rollout"]


def rollout(llm: LLM, *, adapter: str = "policy") -> Callable[[list[Any], Any], dict[str, list[Any]]]:
    """The trainer's `rollout_func`. After each of the trainer's steps, it brings the engine up to date.

    A PEFT model's adapter is loaded under the name `adapter`, which needs an engine with `enable_lora=True`.
    Any other model's weights replace the engine's.
    """
    return _Rollout(getattr(llm, "native", llm), adapter)  # ringmill.vllm's LLM will do as well.


class _Rollout:
    """Remembers which of the trainer's steps the engine has."""

    def __init__(self, llm: LLM, adapter: str) -> None:
        self._llm = llm
        self._adapter = adapter
        self._state: Any = None  # A trainer makes a new one each time that it begins to train.
        self._step = -1

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """The trainer has repeated each prompt, and wants one completion for each repeat."""
        model = trainer.accelerator.unwrap_model(trainer.model)
        adapter = self._adapter if hasattr(model, "peft_config") else None
        if trainer.state is not self._state or trainer.state.global_step != self._step:
            self._catch_up(model, adapter, trainer)

        # The trainer's own tokenizing is private, but no other way gives the ids that it would have used.
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        if images:
            raise RequestError("ringmill does not support images.", "prompt")
        groups = [(ids, len(list(repeats))) for ids, repeats in itertools.groupby(prompt_ids)]
        settings = _sampling_settings(trainer)
        params = [
            SamplingParams(**settings, n=count, adapter=adapter, seed=self._seeds.getrandbits(63))
            for _, count in groups
        ]
        results = self._llm.generate([ids for ids, _ in groups], params, progress=False)
        outputs = [output for result in results for output in result.outputs]
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [output.token_ids.tolist() for output in outputs],
            "logprobs": [
                output.logprobs.sampled.tolist() for output in outputs if output.logprobs is not None
            ],
        }

    def _catch_up(self, model: Any, adapter: str | None, trainer: Any) -> None:
        if adapter:
            self._llm.load_adapter(adapter, model)
        else:
            self._llm.update_weights(model.named_parameters())
        self._state = trainer.state
        self._step = trainer.state.global_step
        # With the step in the seed, a run that is resumed from a checkpoint draws what it would have drawn.
        self._seeds = random.Random(f"{trainer.args.seed} {trainer.accelerator.process_index} {self._step}")


def _sampling_settings(trainer: Any) -> dict[str, Any]:
    """Every setting is given, so that the model's own defaults cannot change the distribution."""
    args = trainer.args
    extra = args.generation_kwargs or {}
    if unknown := extra.keys() - ({each.name for each in fields(SamplingParams)} - {"n", "adapter", "seed"}):
        raise RequestError(f"generation_kwargs has {min(unknown)}, which ringmill's rollouts cannot take.")
    return {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k or 0,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        # The trainer takes a completion for cut short unless it ends with one of its own EOS ids.
        "ignore_eos": True,
        "stop_token_ids": [token for token in trainer.eos_token_ids if token is not None],
        # The trainer's logprobs are those after the temperature, and before any filter.
        "logprobs": 0,
        "logprobs_mode": "temperature_logprobs",
        "detokenize": bool(extra.get("stop")),
        **extra,
    }
