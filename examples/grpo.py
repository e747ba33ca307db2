"""Teaches a small model to be cheerful with TRL's GRPO, sampling from ringmill. It needs the `trl` extra.

python examples/grpo.py [--lora] [--steps N] [--without-ringmill] [MODEL]
"""

import argparse
import os
import re
import statistics
import tempfile
from contextlib import ExitStack
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports its use unless this is set first.

import datasets
import peft
import torch
import trl

import ringmill
import ringmill.trl

PROMPTS = [
    "When she opened the door,",
    "The letter said that",
    "By the end of the day, he",
    "That winter was",
]
CHEERFUL = re.compile(r"\b(happ|joy|love|smil|laugh|friend|wonderful|beautiful|good|great|warm|excit)", re.I)
SAMPLES = 8
TOKENS = 16


def cheerfulness(completions: list[str], **_: Any) -> list[float]:
    return [float(len({word.lower() for word in CHEERFUL.findall(text)})) for text in completions]


def make_trainer(arguments: argparse.Namespace, folder: str, llm: ringmill.LLM | None) -> trl.GRPOTrainer:
    config = trl.GRPOConfig(
        output_dir=folder,
        max_steps=arguments.steps,
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES * len(PROMPTS),
        max_completion_length=TOKENS,
        learning_rate=1e-3 if arguments.lora else 3e-5,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return trl.GRPOTrainer(
        model=arguments.model,
        args=config,
        reward_funcs=cheerfulness,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
        if arguments.lora
        else None,
        rollout_func=ringmill.trl.rollout(llm) if llm else None,
    )


@torch.no_grad()
def logprob_gap(trainer: trl.GRPOTrainer) -> float:
    """The widest gap between the engine's logprobs and the trainer's, on a new rollout."""
    rolled = trainer.rollout_func(PROMPTS, trainer)
    gaps = []
    for prompt, completion, sampled in zip(
        rolled["prompt_ids"], rolled["completion_ids"], rolled["logprobs"], strict=True
    ):
        ids = torch.tensor([prompt + completion], device=trainer.model.device)
        logprobs = trainer.model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1).cpu()
        gaps.append((logprobs[range(len(completion)), completion] - torch.tensor(sampled)).abs().max().item())
    return float(max(gaps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true", help="Train an adapter, and not the whole model.")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--without-ringmill", action="store_true", help="Use TRL's own generation, to compare."
    )
    arguments = parser.parse_args()

    with ExitStack() as stack:
        llm = None
        if not arguments.without_ringmill:
            llm = stack.enter_context(ringmill.LLM(arguments.model, enable_lora=arguments.lora))
        trainer = make_trainer(arguments, stack.enter_context(tempfile.TemporaryDirectory()), llm)
        trainer.train()
        steps = [entry for entry in trainer.state.log_history if "reward" in entry]
        print("Rewards:", " ".join(f"{step['reward']:.2f}" for step in steps))
        print(f"A step takes {statistics.median(step['step_time'] for step in steps):.2f} s (the median).")
        if llm:
            print(f"The logprobs of the engine and the trainer differ by at most {logprob_gap(trainer):.0e}.")


if __name__ == "__main__":
    main()
