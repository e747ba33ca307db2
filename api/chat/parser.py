"""Splits a model's text into its thought, its content and its tool calls, as it arrives."""

import re
from typing import NamedTuple

import msgspec

from ringmill.actors.grammars import CALL_ENDINGS
from ringmill.chat.cursor import SPACE, Cursor, Reading
from ringmill.chat.dialects.dialect import Dialect, Thought
from ringmill.chat.parts import Arguments, Content, Part, PartWriter, Reasoning
from ringmill.chat.special_tokens import SpecialTokenFilter
from ringmill.chat.tools import ToolChoice
from ringmill.outputs import FinishReason, Output

_BETWEEN_CALLS = SPACE + "[],;"
_BEFORE_A_BARE_CALL = re.compile(r"\s{0,20}[\[,;]?\s{0,20}")
_END_OF_A_LIST = re.compile(r"(\s*\])?")
# Looking for the calls that end a thought starts over at each opener, so only the last ones are tried.
_MAX_OPENERS_TRIED = 64


class ReplyFormat(NamedTuple):
    """What to expect of the replies to one prompt."""

    dialect: Dialect
    choice: ToolChoice
    thought: Thought | None = None  # None if the model will not think
    is_thinking: bool = False  # The prompt has opened the thought.
    is_structured: bool = False  # Its text follows the caller's grammar, so no marker in that counts.
    includes_reasoning: bool = True
    token_filter: SpecialTokenFilter | None = (
        None  # if the text has special tokens that the caller does not want
    )

    @property
    def is_plain(self) -> bool:
        """Whether all of a reply is content."""
        return not (self.thought or self.choice.tools or self.dialect.silent)


class Parser:
    """Parses one reply."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._length = 0  # of a plain reply so far
        # A reply with nothing to look for costs next to nothing.
        self._reader = None if reply_format.is_plain else _Reader(reply_format, Cursor())
        # The generator is kept here, since in the reader it would make a reference cycle.
        self._reading = self._reader.read_reply() if self._reader else None

    def read(self, chunk: Output) -> list[Part]:
        """The parts that this chunk completes."""
        token_filter = self._format.token_filter
        text = token_filter.apply(chunk.text, chunk.token_ids) if token_filter else chunk.text
        return self.feed(text, chunk.finish_reason)

    def feed(self, text: str, finish_reason: FinishReason | None) -> list[Part]:
        if not (self._reader and self._reading):
            start = self._length
            self._length += len(text)
            return [Content(text, start, self._length)] if text else []
        self._reader.cursor.text += text
        self._reader.cursor.is_final = finish_reason is not None
        self._reader.has_stopped = finish_reason == "stop"
        next(self._reading, None)
        parts = self._reader.out.parts
        self._reader.out.parts = []
        if self._format.includes_reasoning:
            return parts
        return [part for part in parts if not isinstance(part, Reasoning)]

    @property
    def has_called(self) -> bool:
        """Whether the reply has calls, and none of them is unfinished."""
        return self._reader is not None and self._reader.out.calls > 0 and not self.is_inside_call

    @property
    def is_inside_call(self) -> bool:
        return self._reader is not None and self._reader.out.is_inside_call

    @property
    def thought_length(self) -> int:
        """How many characters of the reply were thoughts, with their markers."""
        return self._reader.thought_length if self._reader else 0


class _Reader:
    """The steps of parsing a reply. Each waits where it needs more text; see cursor.py."""

    def __init__(self, reply_format: ReplyFormat, cursor: Cursor) -> None:
        self.cursor = cursor
        self.out = PartWriter()
        self.has_stopped = False  # The model ended the reply, and no limit did.
        self.thought_length = 0
        self._format = reply_format
        self._dialect = reply_format.dialect
        self._tools = reply_format.choice.tools
        self._openers = self._dialect.openers if self._tools else ()

    def read_reply(self) -> Reading[None]:
        thought = self._format.thought
        if thought and (self._format.is_thinking or (yield from self._take_first((thought.opener,)))):
            yield from self._read_thought(thought, start=0)
        yield from self.read_answer()
        self.out.finish()

    def read_answer(self) -> Reading[None]:
        dialect = self._dialect
        if self._tools and dialect.has_bare_calls:
            yield from self._read_bare_calls()
        if self._format.is_structured:
            while opener := (yield from self._take_first(self._openers + dialect.silent)):
                yield from self._handle(opener)
            yield from self.cursor.pass_until((), self._write_content)
            return

        markers = self._openers + dialect.silent
        if (thought := self._format.thought) and thought.may_recur:
            markers += (thought.opener,)
        if not markers:
            self.out.holds_space = False
        while marker := (yield from self.cursor.pass_until(markers, self._write_content)):
            yield from self._handle(marker)

    def _handle(self, marker: str) -> Reading[None]:
        thought = self._format.thought
        if thought and marker == thought.opener:
            yield from self._read_thought(thought, start=self.cursor.at - len(marker))
        elif marker in self._openers and not (yield from self._read_calls()):
            self.out.content(marker, self.cursor.at - len(marker))
        elif marker in self._dialect.silent:
            self.out.end_paragraph()

    def _write_content(self, text: str) -> None:
        self.out.content(text, self.cursor.at)

    def _read_bare_calls(self) -> Reading[None]:
        """Only where the grammar sees a call too, since it has not checked any other."""
        start = self.cursor.at
        yield from self.cursor.skip(_BETWEEN_CALLS)
        is_like_a_call = _BEFORE_A_BARE_CALL.fullmatch(self.cursor.text, start, self.cursor.at)
        self.cursor.at = start
        if is_like_a_call:
            yield from self._read_calls()

    def _take_first(self, markers: tuple[str, ...]) -> Reading[str | None]:
        """Pass one of the markers, if nothing but white space comes before it."""
        start = self.cursor.at
        # A marker may itself start with a space, so the spaces are passed one by one.
        while not (marker := (yield from self.cursor.take(markers))):
            if not (yield from self.cursor.take(SPACE)):
                self.cursor.at = start
                break
        return marker

    def _read_thought(self, thought: Thought, start: int) -> Reading[None]:
        self.out.pass_thought_marker()
        marker = yield from self.cursor.pass_until((thought.closer, *self._openers), self.out.reasoning)
        if marker and marker != thought.closer:
            # A call in a thought is only a draft, unless the reply ends with it. So the rest is held back.
            rest, closer = yield from self.cursor.read_until((thought.closer,))
            held = marker + rest
            calls = self._final_calls(held) if self.has_stopped and not closer else ""
            self.out.reasoning(held.removesuffix(calls))
            self.cursor.at -= len(calls)
        self.out.pass_thought_marker()
        self.thought_length += self.cursor.at - start

    def _final_calls(self, text: str) -> str:
        """The longest end of the text that is nothing but whole, valid calls."""
        if not text.rstrip().endswith(CALL_ENDINGS):
            return ""
        starts = [found.start() for found in re.finditer("|".join(map(re.escape, self._openers)), text)]
        for start in starts[-_MAX_OPENERS_TRIED:]:
            trial = _Reader(self._format, Cursor(text[start:], is_final=True))
            next(trial.read_answer(), None)
            if trial.out.calls and not trial.out.is_inside_call and all(map(_is_of_a_call, trial.out.parts)):
                return text[start:]
        return ""

    def _read_calls(self) -> Reading[bool]:
        """The calls after an opener, and their closer. If there are none, the cursor stays where it was."""
        cursor = self.cursor
        closer = self._dialect.closer
        before = self.out.calls
        while True:
            start = cursor.at
            yield from cursor.skip(_BETWEEN_CALLS)
            has_calls = self.out.calls > before
            if has_calls and closer and (yield from self._take_closer(closer)):
                return True
            if not (yield from self._read_call()):
                end_of_list = _END_OF_A_LIST.match(cursor.text, start)
                cursor.at = end_of_list.end() if has_calls and end_of_list else start
                return has_calls

    def _take_closer(self, closer: str) -> Reading[bool]:
        """The reply may be cut off inside it."""
        cursor = self.cursor
        if (yield from cursor.take((closer,))):
            return True
        if cursor.is_final and closer.startswith(cursor.text[cursor.at :]):
            cursor.at = len(cursor.text)
            return True
        return False

    def _read_call(self) -> Reading[bool]:
        if self._format.choice.is_single and self.out.calls:
            return False
        start = self.cursor.at
        for syntax in self._dialect.syntaxes:
            self.cursor.at = start
            if (yield from syntax.read(self.cursor, self._tools, self.out)):
                return True
        return False


def _is_of_a_call(part: Part) -> bool:
    if isinstance(part, Arguments):
        try:
            msgspec.json.decode(part.text, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            return False
    return not isinstance(part, Content | Reasoning)
