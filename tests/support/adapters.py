"""LoRA adapters that PEFT itself makes, and what PEFT says of them."""

import warnings

import numpy as np
import peft
import torch
import transformers

from support import oracle

FUSED_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
MIXTURES = ("qwen3-moe", "qwen3.5-moe", "lfm2-moe", "gemma4-moe", "gpt-oss")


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


def two_adapters(base, variant, folder):
    """One on every linear layer, and one with rsLoRA and patterns on a few."""
    everywhere = {
        "r": 6,
        "lora_alpha": 9,
        "target_parameters": FUSED_EXPERTS if variant in MIXTURES else None,
    }
    few = {
        "r": 3,
        "use_rslora": True,
        "target_modules": r".*\.(v_proj|o_proj|c_attn|qkv_proj|out_proj|in_proj_z)",
    }
    few |= {"rank_pattern": {r"1\.\w+\.\w+": 17}, "alpha_pattern": {"v_proj": 2, r"0\.attn\.c_attn": 3}}
    return {
        "everywhere": save_adapter(base, folder / "everywhere", 1, **everywhere),
        "few": save_adapter(base, folder / "few", 2, **few),
    }


def assert_each_equals_peft(base, adapters, names, results):
    models = {name: merged(base, folder) for name, folder in adapters.items()} | {
        None: oracle.reference(base)
    }
    for name, result in zip(names, results, strict=True):
        assert logprob_error(models[name], result) < 1e-3, name
        if name:
            assert logprob_error(models[None], result) > 1e-2, "the adapter does too little to be seen"
