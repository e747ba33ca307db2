"""What the tests of the triton backend share. Without a GPU, they run in Triton's interpreter."""

import torch

from ringmill.loading.model import Model
from ringmill.options import EngineOptions

GPU = torch.cuda.is_available()
TRITON = {"backend": "triton", "device": "cuda" if GPU else "cpu", "dtype": "float32"}
SMALL = TRITON | {"max_num_seqs": 16, "max_num_batched_tokens": 48, "max_model_len": 300}


def config_of(folder, **options):
    return Model.load(str(folder), EngineOptions.checked(options), print).config
