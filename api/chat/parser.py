"""Splits a model's text into reasoning, content and tool calls, as it arrives.

Every decision waits until the text settles it, so the parts are the same however the text is cut.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

# "hermes" wraps each call in tags; "json" is bare calls, in a list or not; "named" is one call's arguments.
CallFormat = Literal["hermes", "json", "named"]

_CALL_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_BEFORE_A_BARE_CALL = re.compile(rf"(?:[\s\[\],;]|{re.escape(PYTHON_TAG)})*")


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    number: int
    name: str


@dataclass(frozen=True)
class Arguments:
    number: int
    text: str


Part = Content | Reasoning | Call | Arguments


class _Brackets:
    """Follows a JSON object to its end."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._quoted, self._escaped = depth, False, False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._quoted:
                self._quoted = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._quoted = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


class Parser:
    """Each state takes what it can from the pending text, and returns the next state or None to wait."""

    def __init__(
        self,
        *,
        may_think: bool,
        is_thinking: bool,
        call_format: CallFormat | None,
        tools: Collection[str],
        one_call: bool = False,
    ) -> None:
        self.calls = 0
        self._format, self._tools, self._one_call = call_format, tools, one_call
        self._pending, self._final = "", False
        self._parts: list[Part] = []
        self._brackets = _Brackets()
        # States are named, not bound, so that a parser is no cycle for the garbage collector.
        self._state: State = (
            Parser._thinking if is_thinking else Parser._opening if may_think else Parser._answer
        )

    def feed(self, text: str, *, final: bool) -> list[Part]:
        self._pending, self._final, self._parts = self._pending + text, final, []
        while state := self._state(self):
            self._state = state
        if self._one_call:
            return [part for part in self._parts if not (isinstance(part, Call | Arguments) and part.number)]
        return self._parts

    def _opening(self) -> "State | None":
        start = self._pending.lstrip()
        if start.startswith(THINK):
            self._pending = start.removeprefix(THINK)
            return Parser._thinking
        return None if THINK.startswith(start) and not self._final else Parser._answer

    def _thinking(self) -> "State | None":
        return Parser._answer if self._pass_until(END_THINK, Reasoning) else None

    def _answer(self) -> "State | None":
        if self._format == "named":
            self._begin_call(next(iter(self._tools)))
            return Parser._rest_is_arguments
        return {None: Parser._rest_is_content, "hermes": Parser._prose, "json": Parser._bare_call}[
            self._format
        ]

    def _rest_is_content(self) -> None:
        self._emit(Content, len(self._pending))

    def _rest_is_arguments(self) -> None:
        self._emit(self._arguments_part, len(self._pending))

    def _prose(self) -> "State | None":
        if self.calls and not self._pending.partition(CALL)[0].strip():
            if CALL not in self._pending:
                return None  # so far only the space between calls
            self._pending = self._pending.lstrip()
        elif self.calls and CALL.startswith(self._pending.lstrip()) and not self._final:
            return None
        return Parser._more_prose

    def _more_prose(self) -> "State | None":
        return Parser._tagged_call if self._pass_until(CALL, Content) else None

    def _tagged_call(self) -> "State | None":
        if self._take_head(0):
            return Parser._arguments
        inside, closed, rest = self._pending.partition(END_CALL)
        if not closed and not self._final:
            return None
        if self._take_whole_call(inside):
            self._pending = rest
            return Parser._prose
        self._parts.append(Content(CALL))
        return Parser._more_prose

    def _bare_call(self) -> "State | None":
        start = len(_BEFORE_A_BARE_CALL.match(self._pending)[0])  # type: ignore[index]
        rest = self._pending[start:]
        if self._take_head(start):
            return Parser._arguments
        if not rest and self.calls:
            return None
        end = _Brackets().end_in(rest) if rest.startswith("{") else None
        if end and self._take_whole_call(rest[:end]):
            self._pending = rest[end:]
            return Parser._bare_call
        undecided = PYTHON_TAG.startswith(rest) or (rest.startswith("{") and not end)
        return None if undecided and not self._final else Parser._rest_is_content

    def _arguments(self) -> "State | None":
        end = self._brackets.end_in(self._pending)
        self._emit(self._arguments_part, end or len(self._pending))
        return Parser._after_arguments if end else None

    def _after_arguments(self) -> "State | None":
        _, found, rest = self._pending.partition(END_CALL if self._format == "hermes" else "}")
        if not found:
            return None
        self._pending = rest
        return Parser._prose if self._format == "hermes" else Parser._bare_call

    def _take_head(self, start: int) -> bool:
        """If a call's name has come before its arguments, those can stream."""
        head = _CALL_HEAD.match(self._pending, start)
        if not head or head[1] not in self._tools:
            return False
        self._begin_call(head[1])
        self._pending, self._brackets = self._pending[head.end() :], _Brackets()
        return True

    def _take_whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            if name not in self._tools:
                return False
            arguments.encode()
        except (ValueError, TypeError, KeyError, RecursionError):
            return False
        self._begin_call(name)
        self._parts.append(self._arguments_part(arguments))
        return True

    def _begin_call(self, name: str) -> None:
        self._parts.append(Call(self.calls, name))
        self.calls += 1

    def _arguments_part(self, text: str) -> Arguments:
        return Arguments(self.calls - 1, text)

    def _pass_until(self, tag: str, kind: Callable[[str], Part]) -> bool:
        """Emit the text before `tag`, or all that cannot be its start. Tells whether the tag has come."""
        found = self._pending.find(tag)
        if found >= 0:
            self._emit(kind, found)
            self._pending = self._pending.removeprefix(tag)
            return True
        suspect = self._pending.rfind(tag[0])
        held = suspect >= 0 and tag.startswith(self._pending[suspect:]) and not self._final
        self._emit(kind, suspect if held else len(self._pending))
        return False

    def _emit(self, kind: Callable[[str], Part], count: int) -> None:
        if count:
            self._parts.append(kind(self._pending[:count]))
            self._pending = self._pending[count:]


State = Callable[[Parser], "State | None"]
