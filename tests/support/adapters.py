"""LoRA adapters that PEFT itself makes, and what PEFT says of them."""

import warnings

import numpy as np
import peft
import torch
import transformers


def peft_model(base, seed=0, **config):
    """Its factors are random, where PEFT would start B at zero."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name:
            parameter.data.normal_(0, 0.08, generator=generator)
    return adapted.eval()


def save_adapter(base, folder, seed=0, **config):
    with warnings.catch_warnings(action="ignore"):
        peft_model(base, seed, **config).save_pretrained(folder)
    return folder


def merged(base, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, folder).merge_and_unload().eval()


@torch.no_grad()
def logprob_error(model, result):
    """The largest error in a result's top logprobs."""
    errors = []
    for output in result.outputs:
        assert output.logprobs.top_ids.size
        ids = torch.tensor([[*result.prompt_token_ids.tolist(), *output.token_ids.tolist()]])
        logits = model(ids, use_cache=False).logits[0, len(result.prompt_token_ids) - 1 : -1]
        expected = np.take_along_axis(logits.log_softmax(-1).numpy(), output.logprobs.top_ids.astype(int), 1)
        errors.append(np.abs(expected - output.logprobs.top_logprobs).max())
    return max(errors)
