"""The parts that a reply is made of, and the chat message that they add up to."""

import uuid
from dataclasses import dataclass
from typing import Any

from ringmill.chat.cursor import SPACE


@dataclass(slots=True)
class Content:
    """Text that is meant for the user."""

    text: str
    # Where it stood among the reply's characters, which tells whose tokens it is.
    start: int = 0
    end: int = 0


@dataclass(slots=True)
class Reasoning:
    """Text of the model's thought."""

    text: str


@dataclass(slots=True)
class Call:
    """The start of a tool call. A reply's calls are numbered from 0."""

    number: int
    name: str


@dataclass(slots=True)
class Arguments:
    """More of the arguments of the call with this number. They are JSON, whatever the model's dialect."""

    number: int
    text: str


Part = Content | Reasoning | Call | Arguments


class PartWriter:
    """Collects the parts that a parser finds. The white space around a marker is the marker's, not a part."""

    def __init__(self) -> None:
        self.parts: list[Part] = []  # since they were last taken
        self.calls = 0
        self.is_inside_call = False
        self.holds_space = True  # It is false once no marker can come, so that text is not delayed.
        self._keeps_last_space = True  # false after a call or a thought, until there is content again
        self._is_after_marker = False  # Line breaks are dropped until other text comes.
        self._held = ""  # white space, which counts only if more text of its kind follows
        self._end = 0  # of the latest content, in the reply
        self._gaps: dict[type, str] = {}  # for each kind that has had text, what comes before its next

    def content(self, text: str, start: int) -> None:
        """`start` is where the text stands in the reply."""
        self._end = start + len(text)
        if text := self._trimmed(text, SPACE if self.holds_space else ""):
            self._keeps_last_space = True
            end = self._end - len(self._held)
            self._add(Content(self._gap_before(Content) + text, end - len(text), end))

    def reasoning(self, text: str) -> None:
        if text := self._trimmed(text, "\r\n"):
            self._add(Reasoning(self._gap_before(Reasoning) + text))

    def pass_thought_marker(self) -> None:
        self._is_after_marker = True
        self.end_paragraph()

    def end_paragraph(self) -> None:
        """Where a marker parts two texts of one kind, a blank line takes its place."""
        self._held = ""
        self._keeps_last_space = False
        self._gaps = dict.fromkeys(self._gaps, "\n\n")

    def begin_call(self, name: str) -> None:
        self._held = ""
        self._keeps_last_space = False
        self.parts.append(Call(self.calls, name))
        self.calls += 1
        self.is_inside_call = True

    def arguments(self, text: str) -> None:
        self._add(Arguments(self.calls - 1, text))

    def end_call(self) -> None:
        self.is_inside_call = False

    def finish(self) -> None:
        if self._held and self._keeps_last_space:
            self._add(Content(self._held, self._end - len(self._held), self._end))

    def _gap_before(self, kind: type) -> str:
        gap = self._gaps.get(kind, "")
        self._gaps[kind] = ""
        return gap

    def _trimmed(self, text: str, space: str) -> str:
        if self._is_after_marker:
            text = text.lstrip("\r\n")
            self._is_after_marker = not text
        body = text.rstrip(space)
        if not body:
            self._held += text
            return ""
        held = self._held
        self._held = text[len(body) :]
        return held + body

    def _add(self, part: Content | Reasoning | Arguments) -> None:
        """Text joins the part before it if that is of its kind, so that a stream has fewer events."""
        last = self.parts[-1] if self.parts else None
        if isinstance(last, type(part)):
            last.text += part.text
            if isinstance(last, Content) and isinstance(part, Content):
                last.end = part.end
        else:
            self.parts.append(part)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def message_delta(parts: list[Part]) -> dict[str, Any]:
    """What the parts add to a message, in the shape of a chat completion's `delta`."""
    delta: dict[str, Any] = {}
    calls: dict[int, dict[str, Any]] = {}
    for part in parts:
        if isinstance(part, Call):
            function = {"name": part.name, "arguments": ""}
            calls[part.number] = {"id": new_id("call"), "type": "function", "function": function}
        elif isinstance(part, Arguments):
            # The call may have begun in an earlier chunk.
            call = calls.setdefault(part.number, {"function": {"arguments": ""}})
            call["function"]["arguments"] += part.text
        else:
            field = "content" if isinstance(part, Content) else "reasoning"
            delta[field] = delta.get(field, "") + part.text
    if calls:
        delta["tool_calls"] = [{"index": number} | call for number, call in calls.items()]
    return delta


def whole_message(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    """The assistant's message that these deltas add up to."""
    message: dict[str, Any] = {"role": "assistant"}
    message["content"] = "".join(delta.get("content", "") for delta in deltas)
    if reasoning := "".join(delta.get("reasoning", "") for delta in deltas):
        message["reasoning"] = reasoning
    calls: list[dict[str, Any]] = []
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        if "id" in piece:
            calls.append({"id": piece["id"], "type": "function", "function": dict(piece["function"])})
        else:
            calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = calls
    return message
