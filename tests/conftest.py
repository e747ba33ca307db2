import functools
import os
import signal

import pytest
import tokenizers
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported, which transformers may do.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

import ringmill
from support import checkpoints, plugins
from support.live import open_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, which every child would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def build(variant):
        return checkpoints.save_checkpoint(tmp_path_factory.mktemp(variant), variant)

    return build


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="session")
def tokenizer(tiny):
    return tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))


@pytest.fixture(scope="session")
def llm(tiny):
    with ringmill.LLM(tiny, logits_processors=plugins.ALL, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture(scope="session")
def server(tiny):
    with open_server(tiny, "--max_num_seqs", 64, "--logits-processors", *plugins.NAMES) as server:
        yield server
