"""Gives the outputs of a chat in Python their `message`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from ringmill.chat.parser import Parser
from ringmill.chat.parts import message_delta, whole_message
from ringmill.chat.pipeline import ChatPlan
from ringmill.chat.special_tokens import SpecialTokenFilter
from ringmill.loading.tokenizer import Tokenizer
from ringmill.outputs import Output, Result
from ringmill.params import SamplingParams


class MessageReader:
    """Parses the outputs of one conversation, whole or chunk by chunk."""

    def __init__(self, plan: ChatPlan, asked: SamplingParams, tokenizer: Tokenizer) -> None:
        self._echo = plan.prompt if asked.echo else ""
        # The engine was told to keep special tokens for the parser, but the caller does not want them.
        self._filter = SpecialTokenFilter(tokenizer) if plan.reply_format.token_filter else None
        self._parsers: dict[int, Parser] = defaultdict(lambda: Parser(plan.reply_format))
        self._deltas: dict[int, list[dict[str, Any]]] = defaultdict(list)  # by the output's index

    def read_chunk(self, chunk: Output) -> Output:
        """The chunk with what it adds to its message."""
        deltas = self._deltas[chunk.index]
        new = chunk if deltas or not self._echo else replace(chunk, text=chunk.text.removeprefix(self._echo))
        deltas.append(message_delta(self._parsers[chunk.index].read(new)))
        return replace(chunk, text=self._text_for_the_caller(chunk), message=deltas[-1])

    def read_result(self, result: Result) -> Result:
        """For a request that is not streamed."""
        for output in result.outputs:
            self.read_chunk(output)
        return self.with_messages(result)

    def with_messages(self, result: Result) -> Result:
        """The result with the messages that the chunks so far add up to."""
        outputs = [
            replace(
                output,
                text=self._text_for_the_caller(output),
                message=whole_message(self._deltas[output.index]),
            )
            for output in result.outputs
        ]
        return replace(result, outputs=outputs)

    def _text_for_the_caller(self, output: Output) -> str:
        if not self._filter:
            return output.text
        echo = self._echo if output.text.startswith(self._echo) else ""
        return echo + self._filter.apply(output.text.removeprefix(echo), output.token_ids)
