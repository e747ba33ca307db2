"""Folders with a published config.json, and random weights that transformers has named and saved."""

import copy
import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from ringmill import SamplingParams
from support.checkpoints import byte_level_tokenizer
from support.gguf_files import replace_tensors
from support.published import PUBLISHED
from support.rig import open_rig

# Drawing billions of numbers takes minutes, so these are repeated. Their count is prime, so rows differ.
_DRAWN = 1_000_003


def text_of(config):
    return config.get("text_config", config)


def cut(name, **text_changes):
    """The published config with a few of its layers, and one layer in each tower."""
    config, kept = copy.deepcopy(PUBLISHED[name])
    text = text_of(config)
    first_sharing = text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0)
    changes = {
        "num_hidden_layers": len(kept),
        "num_kv_shared_layers": sum(layer >= first_sharing for layer in kept),
        "num_dense_layers": sum(layer < text.get("num_dense_layers", 0) for layer in kept),
        "full_attn_idxs": [new for new, old in enumerate(kept) if old in text.get("full_attn_idxs", ())],
    }
    for by_layer in text.keys() & {"layer_types", "no_rope_layers"}:
        changes[by_layer] = [text[by_layer][layer] for layer in kept]
    text |= {setting: value for setting, value in changes.items() if setting in text} | text_changes
    for tower in filter(None, (config.get("vision_config"), config.get("audio_config"))):
        tower |= dict.fromkeys(tower.keys() & {"depth", "num_hidden_layers"}, 1)
    return config


def _auto_class(config):
    is_multimodal = "text_config" in config
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def without_weights(config):
    """transformers' model on the meta device, unquantized."""
    settings = {name: value for name, value in copy.deepcopy(config).items() if name != "quantization_config"}
    with torch.device("meta"):
        return _auto_class(config).from_config(transformers.AutoConfig.for_model(**settings))


def random_model(config, seed=0):
    model = without_weights(config).to(torch.bfloat16).to_empty(device="cpu")
    model.tie_weights()
    random = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        drawn = torch.randn(min(tensor.numel(), _DRAWN), generator=random)
        if tensor.ndim > 1:
            drawn *= tensor.shape[-1] ** -0.5
        else:
            is_factor = "norm" in name or name.endswith(("scale", "scalar"))
            # A slow decay leaves early tokens in the state, where a fault would otherwise be forgotten.
            drawn = 0.1 * drawn + (-3.0 if name.endswith("A_log") else 0.5 * is_factor)
        for run in tensor.view(-1).split(_DRAWN):
            run.copy_(drawn[: len(run)])
    return model


def save_folder(folder, config, change=None):
    """`change` may edit the saved tensors, by name, in place."""
    random_model(config).save_pretrained(folder)
    if change:
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        replace_tensors(folder, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def to_mxfp4(tensors):
    """Put random codes and scales, of about the same sizes, in the place of gpt-oss's experts."""
    random = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, depth, columns = tensors.pop(name).shape
        spans = (count, columns, depth // 32)
        largest = 127 - depth.bit_length() // 2
        tensors[f"{name}_blocks"] = torch.randint(256, (*spans, 16), dtype=torch.uint8, generator=random)
        tensors[f"{name}_scales"] = torch.randint(largest - 3, largest, spans, generator=random).byte()


def generate(folder, prompt, count=6, **options):
    params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=20)
    with open_rig(folder, max_model_len=len(prompt) + count, max_num_seqs=2, **options) as rig:
        return rig.generate([prompt], params)[0]


@torch.inference_mode()
def largest_error(folder, *results):
    """Of the listed logprobs, from transformers' in float32. Unlike `oracle`, it keeps no model in memory."""
    config = json.loads((folder / "config.json").read_text())
    options = {"dtype": torch.float32}
    if "quantization_config" in config:  # Otherwise transformers would download kernels for MXFP4.
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = _auto_class(config).from_pretrained(folder, **options).float()
    errors = []
    for result in results:
        (output,) = result.outputs
        ids = torch.tensor([[*result.prompt_token_ids.tolist(), *output.token_ids[:-1].tolist()]])
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(output.token_ids)).logits[0]
        listed = output.logprobs.top_ids.astype(np.int64)
        expected = np.take_along_axis(logits.log_softmax(-1).numpy(), listed, 1)
        errors.append(np.abs(output.logprobs.top_logprobs - expected).max())
    return np.max(errors)
