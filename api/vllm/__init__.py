"""vLLM's offline API over ringmill's, so that a script runs with `ringmill.vllm` imported in place of `vllm`.

The modules in this package have the names that scripts import from. See docs/from-vllm.md.
"""

from ringmill.vllm.engine_args import EngineArgs
from ringmill.vllm.inputs import TextPrompt, TokensPrompt
from ringmill.vllm.llm import LLM
from ringmill.vllm.llm_engine import LLMEngine
from ringmill.vllm.lora.request import LoRARequest
from ringmill.vllm.outputs import CompletionOutput, RequestOutput
from ringmill.vllm.pooling import PoolingParams
from ringmill.vllm.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "BeamSearchParams",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
