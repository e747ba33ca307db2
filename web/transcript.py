"""What the translations of Responses and of Messages into a chat have in common."""

from typing import Any

import msgspec

from ringmill.actors.errors import RequestError
from ringmill.chat.warnings import warn_once
from ringmill.web.replies import Json


class Transcript:
    """All that the assistant says between two other messages is one message, as the model wrote it."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        # What the assistant has said since the last of those.
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[Json] = []

    def messages(self) -> list[Json]:
        self._end_the_assistants_turn()
        return self._messages

    def say(self, role: str, text: str) -> None:
        if role != "assistant":
            self._end_the_assistants_turn()
            self._messages.append({"role": role, "content": text})
        elif self._texts and not self._calls:
            self._texts.append(f"\n\n{text}")
        else:
            self._texts.append(text)  # Text that a call has split in two still has its own white space.

    def think(self, text: str) -> None:
        self._thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._calls.append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        )

    def answer(self, call_id: str, result: str) -> None:
        self._end_the_assistants_turn()
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def _end_the_assistants_turn(self) -> None:
        if not (self._texts or self._thoughts or self._calls):
            return
        message: Json = {"role": "assistant", "content": "".join(self._texts)}
        if thought := "\n\n".join(filter(None, self._thoughts)):
            message["reasoning"] = thought
        if self._calls:
            message["tool_calls"] = self._calls
        self._messages.append(message)
        self._texts = []
        self._thoughts = []
        self._calls = []


def as_text(item: Json) -> str:
    """For what has no place in a chat, such as a hosted search that another server ran earlier."""
    # `cache_control` moves from turn to turn, and would change the prompt.
    return msgspec.json.encode({key: value for key, value in item.items() if key != "cache_control"}).decode()


def without_media(kind: Any, where: str, *, is_result: bool) -> str:
    """What stands for an image or a file. A client cannot take back a result, so that is not refused."""
    if not is_result:
        raise RequestError(
            f"{where} has a part of type {kind!r:.40}. Only text is supported.", where.partition("[")[0]
        )
    warn_once(f"A tool's result has a part of type {kind!r:.40}. The model is told that it was left out.")
    return "[An image or a file was left out here, because this model reads only text.]"


def warn_of_hosted_tool(kind: Any) -> None:
    warn_once(
        f"Tools of the type {kind!r:.60} are left out, because only a hosted service defines or runs them."
    )


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool as chat completions and templates have it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }
