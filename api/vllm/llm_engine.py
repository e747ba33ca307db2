"""vLLM's LLMEngine, for scripts that add requests one by one and poll for them."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Self

from ringmill.vllm.engine_args import EngineArgs
from ringmill.vllm.llm import LLM
from ringmill.vllm.lora.request import LoRARequest
from ringmill.vllm.outputs import RequestOutput
from ringmill.vllm.sampling_params import SamplingParams

_MOST_RUNNING = 256  # Each has a thread, which only waits.
_STEP_SECONDS = 0.005


class LLMEngine:
    """The engine runs by itself. So `step` makes no step, and gives only the requests that have finished."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._threads = ThreadPoolExecutor(_MOST_RUNNING)
        self._unfinished: dict[Future[list[RequestOutput]], str] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(LLM.from_engine_args(engine_args))

    def add_request(
        self,
        request_id: str,
        prompt: Any,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> None:
        """If the request is refused, `step` raises the error."""
        future = self._threads.submit(
            self._llm.generate,
            [prompt],
            params.clone(),
            use_tqdm=False,
            lora_request=lora_request,
            priority=[priority],
        )
        self._unfinished[future] = request_id

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def step(self) -> list[RequestOutput]:
        outputs: list[RequestOutput] = []
        for future in wait(self._unfinished, _STEP_SECONDS, FIRST_COMPLETED).done:
            if future.exception() and outputs:
                continue  # The next call raises it, so that these are not lost.
            request_id = self._unfinished.pop(future)
            (output,) = future.result()
            output.request_id = request_id
            outputs.append(output)
        return outputs
