"""What the translations of Responses and of Messages into a chat have in common."""

from typing import Any

import msgspec

from ringmill.actors.errors import RequestError
from ringmill.chat.warnings import warn_once
from ringmill.web.replies import Json


class Transcript:
    """All that the assistant says between two other messages is one message, as the model wrote it."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, text: str) -> None:
        if role != "assistant":
            self.messages.append({"role": role, "content": text})
            return
        message = self._assistants()
        # Text that a call has split in two still has its own white space.
        gap = "\n\n" if message["content"] and "tool_calls" not in message else ""
        message["content"] += gap + text

    def think(self, text: str) -> None:
        message = self._assistants()
        message["reasoning"] = "\n\n".join(filter(None, [message.get("reasoning"), text]))

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistants().setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, result: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def _assistants(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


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
