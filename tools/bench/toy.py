"""The toy: a real Llama checkpoint with so little arithmetic that an engine's own overhead shows."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ringmill.model_config import read_model_config
from ringmill.model_files import find_model
from ringmill.shm.cache import cache_root
from ringmill.tools.bench.workloads import SMOL

_VOCABULARY, _HIDDEN, _INNER, _LAYERS, _HEAD = 2048, 64, 128, 2, 32


def toy_folder() -> Path:
    folder = cache_root() / "toy"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / "toy"
            draft.mkdir()
            _write_toy(draft)
            with suppress(OSError):  # another process was quicker
                draft.rename(folder)
    return folder


def _write_toy(folder: Path) -> None:
    source = find_model(SMOL, None, lambda _: None, vet=read_model_config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": _HEAD,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    layer = {
        "self_attn.q_proj": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj": (_HEAD, _HIDDEN),
        "self_attn.v_proj": (_HEAD, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HIDDEN),
        "mlp.gate_proj": (_INNER, _HIDDEN),
        "mlp.up_proj": (_INNER, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _INNER),
        "input_layernorm": (_HIDDEN,),
        "post_attention_layernorm": (_HIDDEN,),
    }
    shapes = {
        f"model.layers.{number}.{name}": shape for number in range(_LAYERS) for name, shape in layer.items()
    }
    shapes |= {
        "model.embed_tokens": (_VOCABULARY, _HIDDEN),
        "lm_head": (_VOCABULARY, _HIDDEN),
        "model.norm": (_HIDDEN,),
    }
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": (random.normal(0, 0.02, shape) if len(shape) == 2 else np.ones(shape)).astype(
            np.float32
        )
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
