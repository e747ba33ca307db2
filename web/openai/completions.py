"""The choices of /v1/completions."""

import numpy as np

from ringmill.front.request import Request
from ringmill.outputs import Output
from ringmill.shm.arrays import Ints
from ringmill.web.openai.json_kernels import Scores
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.replies import Json, Reply
from ringmill.web.openai.token_writer import TokenWriter, as_base64, scores_of


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, request: Request, body: Generation, scribe: TokenWriter, model_name: str) -> None:
        super().__init__(request, body, scribe, model_name)
        self._characters: dict[int, int] = {}  # how far each choice's text has come

    def choice(self, output: Output, *, first: bool) -> Json:
        number = output.index // self.request.params.n
        choice: Json = {"text": output.text, "logprobs": self._logprobs(output, number, first)}
        return choice | self.prompt_details(number) if first else choice

    def _logprobs(self, output: Output, number: int, first: bool) -> object:
        if output.logprobs is None:
            return None
        params, branches = self.request.params, self.request.prompts[number]
        scores = scores_of(output.token_ids, output.logprobs)
        lengths = self.scribe.characters[params.skip_special_tokens][output.token_ids]
        start = self._characters.get(output.index, len(branches.echo))
        offsets = _starts(lengths, start)
        if self.request.streaming:
            self._characters[output.index] = start + int(lengths.sum())

        echoed = self.request.prompt_logprobs(number) if first and params.echo else None
        if echoed is not None:
            prompt = scores_of(branches.ids, echoed, scores.ids.shape[1] - 1)
            scores = Scores._make(map(np.concatenate, zip(prompt, scores, strict=True)))
            lengths = self.scribe.characters[False][branches.ids]
            # The tokenizer may have put a BOS or a space before the text.
            before = _starts(lengths, min(0, len(branches.echo) - int(lengths.sum())))
            offsets = np.concatenate([np.maximum(before, 0), offsets])
        if self.body.logprobs_format == "base64":
            return as_base64(scores)
        return self.scribe.completion(scores, offsets, as_ids=self._as_ids, unscored=int(echoed is not None))


def _starts(lengths: Ints, first: int) -> Ints:
    starts: Ints = lengths.cumsum(dtype=np.int32) - lengths + first
    return starts
