"""The choices of /v1/completions."""

import numpy as np

from ringmill.engine import Request
from ringmill.outputs import Output
from ringmill.shm.arrays import Ints
from ringmill.web.openai.json_kernels import TokenLogprobs
from ringmill.web.openai.protocol import Generation
from ringmill.web.openai.replies import ChoicesReply
from ringmill.web.openai.token_writer import TokenWriter, as_base64, token_logprobs
from ringmill.web.replies import Json


class CompletionReply(ChoicesReply):
    """A reply whose choices are plain text. There are `n` of them for each prompt."""

    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, request: Request, body: Generation, writer: TokenWriter, model_name: str) -> None:
        super().__init__(request, body, writer, model_name)
        self._next_offsets: dict[int, int] = {}  # For each choice, where its next chunk's text starts.

    def choice_fields(self, output: Output, *, first: bool) -> Json:
        prompt_number = output.index // self.request.params.n
        fields: Json = {"text": output.text, "logprobs": self._logprobs(output, prompt_number, first)}
        if first:
            fields |= self.prompt_fields(prompt_number)
        return fields

    def _logprobs(self, output: Output, prompt_number: int, first: bool) -> object:
        if output.logprobs is None:
            return None
        params = self.request.params
        prompt = self.request.prompts[prompt_number]
        logprobs = token_logprobs(output.token_ids, output.logprobs)
        lengths = self.writer.text_lengths[params.skip_special_tokens][output.token_ids]
        start = self._next_offsets.get(output.index, len(prompt.echo))
        offsets = _text_offsets(lengths, start)
        if self.request.streaming:
            self._next_offsets[output.index] = start + int(lengths.sum())

        # With `echo`, the prompt's tokens come before those of the first chunk.
        echoed = self.request.prompt_logprobs(prompt_number) if first and params.echo else None
        if echoed is not None:
            before = token_logprobs(prompt.ids, echoed, top=logprobs.ids.shape[1] - 1)
            logprobs = TokenLogprobs._make(map(np.concatenate, zip(before, logprobs, strict=True)))
            offsets = np.concatenate([self._prompt_offsets(prompt.ids, prompt.echo), offsets])

        if self.body.logprobs_format == "base64":
            return as_base64(logprobs)
        null_rows = 0 if echoed is None else 1  # A prompt's first token has no logprob.
        return self.writer.completion_logprobs(logprobs, offsets, as_ids=self._as_ids, null_rows=null_rows)

    def _prompt_offsets(self, ids: Ints, text: str) -> Ints:
        lengths = self.writer.text_lengths[False][ids]
        # The tokenizer may have put a BOS or a space before the text, and those start at 0 too.
        start = min(0, len(text) - int(lengths.sum()))
        offsets: Ints = np.maximum(_text_offsets(lengths, start), 0)
        return offsets


def _text_offsets(lengths: Ints, start: int) -> Ints:
    """Where each token's text starts, if the first one's starts at `start`."""
    offsets: Ints = lengths.cumsum(dtype=np.int32) - lengths + start
    return offsets
