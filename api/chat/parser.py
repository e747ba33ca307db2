"""Splits a model's text into reasoning, content and tool calls, as it arrives.

No decision is made while later text could change it, so the parts are the same however the text is cut.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

THINK = "<think>"
END_THINK = "</think>"
CALL = "<tool_call>"
END_CALL = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

# "hermes" wraps each call in tags; "json" is bare calls, in a list or not; "named" is one call's arguments.
CallFormat = Literal["hermes", "json", "named"]

# This matches a call up to the opening brace of its arguments, and captures its name.
_CALL_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_BEFORE_A_BARE_CALL = re.compile(rf"(?:[\s\[\],;]|{re.escape(PYTHON_TAG)})*")


@dataclass(frozen=True)
class Content:
    """Text that is meant for the user."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """Text from between the <think> tags."""

    text: str


@dataclass(frozen=True)
class Call:
    """The start of a tool call. A reply's calls are numbered from 0."""

    number: int
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of the JSON arguments of the call with this number."""

    number: int
    text: str


Part = Content | Reasoning | Call | Arguments


class _ObjectScanner:
    """Finds the end of a JSON object that comes in pieces, by counting the braces outside strings."""

    def __init__(self) -> None:
        self._depth = 0
        self._quoted = False
        self._escaped = False

    def end_in(self, text: str) -> int | None:
        """The offset in this piece just after the closing brace, or None if that has not come."""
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
    """A state machine for one reply, whose states are its methods.

    Each state takes what it can from the pending text, and returns the next state, or None to wait for more.
    """

    def __init__(
        self,
        *,
        may_think: bool,
        is_thinking: bool,
        call_format: CallFormat | None,
        tools: Collection[str],
        one_call: bool = False,
    ) -> None:
        """`is_thinking` is for a prompt that ends in <think>. With `one_call`, later calls are dropped."""
        self.calls = 0
        self._format = call_format
        self._tools = tools
        self._one_call = one_call
        self._pending = ""
        self._final = False
        self._parts: list[Part] = []
        self._scanner = _ObjectScanner()
        # A state is a plain function. A bound method would make each parser a reference cycle.
        self._state: State = Parser._answer
        if is_thinking:
            self._state = Parser._thinking
        elif may_think:
            self._state = Parser._opening

    def feed(self, text: str, *, final: bool) -> list[Part]:
        """The parts that this text completes. With `final`, no more text will come."""
        self._pending += text
        self._final = final
        self._parts = []
        while state := self._state(self):
            self._state = state
        if self._one_call:
            return [part for part in self._parts if not (isinstance(part, Call | Arguments) and part.number)]
        return self._parts

    def _opening(self) -> "State | None":
        """At the very start, where a <think> may come."""
        start = self._pending.lstrip()
        if start.startswith(THINK):
            self._pending = start.removeprefix(THINK)
            return Parser._thinking
        return None if THINK.startswith(start) and not self._final else Parser._answer

    def _thinking(self) -> "State | None":
        return Parser._answer if self._pass_until(END_THINK, Reasoning) else None

    def _answer(self) -> "State | None":
        """After any reasoning. The call format decides how the rest is read."""
        if self._format == "named":
            self._begin_call(next(iter(self._tools)))
            return Parser._rest_is_arguments
        if self._format == "hermes":
            return Parser._prose
        if self._format == "json":
            return Parser._bare_call
        return Parser._rest_is_content

    def _rest_is_content(self) -> None:
        self._emit(Content, len(self._pending))

    def _rest_is_arguments(self) -> None:
        self._emit(self._arguments_part, len(self._pending))

    def _prose(self) -> "State | None":
        """Outside <tool_call> tags. After a call, white space alone is not content."""
        if self.calls and not self._pending.partition(CALL)[0].strip():
            if CALL not in self._pending:
                return None  # So far there is only the space between calls.
            self._pending = self._pending.lstrip()
        elif self.calls and CALL.startswith(self._pending.lstrip()) and not self._final:
            return None
        return Parser._more_prose

    def _more_prose(self) -> "State | None":
        return Parser._tagged_call if self._pass_until(CALL, Content) else None

    def _tagged_call(self) -> "State | None":
        """After a <tool_call>. If what follows is no call, it is content, and so is the tag."""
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
        """Where a call without tags may start. If none does, all the rest is content."""
        start = len(_BEFORE_A_BARE_CALL.match(self._pending)[0])  # type: ignore[index]
        rest = self._pending[start:]
        if self._take_head(start):
            return Parser._arguments
        if not rest and self.calls:
            return None
        end = _ObjectScanner().end_in(rest) if rest.startswith("{") else None
        if end and self._take_whole_call(rest[:end]):
            self._pending = rest[end:]
            return Parser._bare_call
        undecided = PYTHON_TAG.startswith(rest) or (rest.startswith("{") and not end)
        return None if undecided and not self._final else Parser._rest_is_content

    def _arguments(self) -> "State | None":
        end = self._scanner.end_in(self._pending)
        self._emit(self._arguments_part, end or len(self._pending))
        return Parser._after_arguments if end else None

    def _after_arguments(self) -> "State | None":
        """Skip to the end of the call."""
        _, found, rest = self._pending.partition(END_CALL if self._format == "hermes" else "}")
        if not found:
            return None
        self._pending = rest
        return Parser._prose if self._format == "hermes" else Parser._bare_call

    def _take_head(self, start: int) -> bool:
        """Begin a call whose name comes before its arguments, so that those can stream. Tells if it did."""
        head = _CALL_HEAD.match(self._pending, start)
        if not head or head[1] not in self._tools:
            return False
        self._begin_call(head[1])
        self._pending = self._pending[head.end() :]
        self._scanner = _ObjectScanner()
        return True

    def _take_whole_call(self, text: str) -> bool:
        """For a call whose arguments could not stream. Tells whether `text` is a call to a known tool."""
        try:
            call = json.loads(text)
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters", {}))
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            if name not in self._tools:
                return False
            arguments.encode()  # This fails on a lone surrogate, which no reply could carry.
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
        tag_start = self._pending.rfind(tag[0])
        held = tag_start >= 0 and tag.startswith(self._pending[tag_start:]) and not self._final
        self._emit(kind, tag_start if held else len(self._pending))
        return False

    def _emit(self, kind: Callable[[str], Part], count: int) -> None:
        """Make the first `count` pending characters a part."""
        if count:
            self._parts.append(kind(self._pending[:count]))
            self._pending = self._pending[count:]


State = Callable[[Parser], "State | None"]
