"""What the tests of the triton backend share. Without a GPU, they run in Triton's interpreter."""

import torch

from ringmill.loading.model import Model
from ringmill.options import EngineOptions
from support.checkpoints import VARIANTS

GPU = torch.cuda.is_available()
TRITON = {"backend": "triton", "device": "cuda" if GPU else "cpu", "dtype": "float32"}
SMALL = TRITON | {"max_num_seqs": 16, "max_num_batched_tokens": 48, "max_model_len": 300}
NOT_ON_TRITON = {
    "lfm2": "short convolutions",
    "lfm2-moe": "chosen by sigmoid",
    "qwen3.5": "the gated delta rule",
    "qwen3.5-moe": "gated attention",
    "gemma4": "shared keys",
    "gemma4-moe": "heads of different sizes",
    "gpt-oss": "attention sinks",
    "granite": "a scaled residual",
    "ministral3": "queries that grow",
}
ON_TRITON = [variant for variant in VARIANTS if variant not in NOT_ON_TRITON]


def config_of(folder, **options):
    return Model.load(str(folder), EngineOptions.checked(options), print).config
