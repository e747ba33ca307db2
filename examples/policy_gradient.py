"""Teaches a small model to be cheerful: the engine samples, torch trains, and the engine is updated.

python examples/policy_gradient.py [MODEL [ROUNDS]]
"""

import re
import sys

import numpy as np
import torch
import transformers

import ringmill

PROMPTS = [
    "When she opened the door,",
    "The letter said that",
    "By the end of the day, he",
    "That winter was",
]
CHEERFUL = re.compile(r"\b(happ|joy|love|smil|laugh|friend|wonderful|beautiful|good|great|warm|excit)", re.I)
SAMPLES = 8
TOKENS = 16


def reward(text: str) -> float:
    return len({word.lower() for word in CHEERFUL.findall(text)})


def learn_from(result: ringmill.Result, model: torch.nn.Module) -> tuple[float, float]:
    """Add one prompt's gradient. Returns its mean reward, and the widest gap between both sides' logprobs."""
    rewards = torch.tensor([reward(output.text) for output in result.outputs], dtype=torch.float32)
    sequences = [[*result.prompt_token_ids, *output.token_ids] for output in result.outputs]
    ids = torch.tensor(np.array(sequences)).long()
    logits = model(ids[:, :-1], logits_to_keep=TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(2, ids[:, -TOKENS:, None])[..., 0]
    sampled = [output.logprobs.sampled for output in result.outputs if output.logprobs]
    gaps = logprobs - torch.tensor(np.array(sampled))
    # A sample is pushed up by as much as it beat the others of its prompt.
    advantages = rewards - rewards.mean()
    loss = (-advantages[:, None] * gaps.exp()).mean()
    loss.backward()
    return rewards.mean().item(), gaps.abs().max().item()


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: str = "20") -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-5)
    with ringmill.LLM(name, generation_config="vllm") as llm:
        for number in range(int(rounds)):
            params = ringmill.SamplingParams(
                n=SAMPLES, max_tokens=TOKENS, ignore_eos=True, logprobs=0, seed=number
            )
            results = llm.generate(PROMPTS, params, progress=False)
            rewards, gaps = zip(*(learn_from(result, model) for result in results), strict=True)
            print(f"version {llm.weight_version}: reward {np.mean(rewards):.2f}, logprob gap {max(gaps):.0e}")
            optimizer.step()
            optimizer.zero_grad()
            llm.update_weights(model.named_parameters())
        print(PROMPTS[0] + llm.generate(PROMPTS[0], params, progress=False)[0].outputs[0].text)


if __name__ == "__main__":
    main(*sys.argv[1:])
