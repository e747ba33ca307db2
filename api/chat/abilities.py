"""Finds out what a chat template can show, by rendering small conversations with it.

Templates drop without a word whatever their authors did not think of, or refuse it. Their source is a poor
guide to which they do, so each ability is tried, once and only when a request first depends on it.
"""

import functools
from functools import cached_property
from typing import Any

from ringmill.actors.errors import RequestError
from ringmill.chat.messages import PlainMessage
from ringmill.chat.template import ChatTemplate

# The texts of the trial conversations are words that no template has of its own.
_NAME = "zqxtool"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}
_SHORT_ID = "abcDEF123"


def _says(role: str, word: str = "", **fields: Any) -> PlainMessage:
    return {"role": role, "content": f"zqx{word}" if word else ""} | fields


def _calls(*words: str, text: str = "", call_id: str = _SHORT_ID, **fields: Any) -> PlainMessage:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": _NAME, "arguments": {"key": f"zqx{word}"}}}
        for word in words
    ]
    return _says("assistant", text, tool_calls=calls, **fields)


def _result(word: str = "result", call_id: str = _SHORT_ID) -> PlainMessage:
    return _says("tool", word, tool_call_id=call_id)


_ASKED = _says("user", "asked")
_ANSWERED = _says("assistant", "answered")
_ASKED_AGAIN = _says("user", "again")
_THOUGHT = {"reasoning_content": "zqxthought", "thinking": "zqxthought"}


class Abilities:
    """Those of the template that serves requests with tools, or of the one that serves the others."""

    def __init__(self, template: ChatTemplate, has_tools: bool) -> None:
        self._template = template
        self._tools = [_TOOL] if has_tools else None
        self.source = template.source_for(has_tools) or ""
        self.accepts_variable = functools.lru_cache(64)(self._accepts_variable)
        self.drops_role = functools.lru_cache(64)(self._drops_role)

    # Tools.

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows([_ASKED], "tool")

    def accepts_tool(self, tool: Any) -> bool:
        return self._render([_ASKED], tools=[tool]) is not None

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows([_ASKED, _calls("one"), _result()], "one") or self._shows(
            [_ASKED, _calls("one")], "one"
        )

    @cached_property
    def shows_results(self) -> bool:
        """A template that knows nothing of tools may still print the role, but its model never saw that."""
        knows_tools = self.shows_calls or "tool" in self.source
        call = _calls("one") if self.shows_calls else _ANSWERED
        return knows_tools and self._shows([_ASKED, call, _result()], "result")

    @cached_property
    def shows_results_without_calls(self) -> bool:
        return self._shows([_ASKED, _ANSWERED, _result()], "result")

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._shows([_ASKED, _calls("one", "two"), _result(), _result()], "one", "two")

    @cached_property
    def shows_text_before_calls(self) -> bool:
        return self._shows([_ASKED, _calls("one", text="text"), _result()], "text", "one")

    @cached_property
    def shows_thought_and_text_before_calls(self) -> bool:
        return self._shows([_ASKED, _calls("one", text="text", **_THOUGHT), _result()], "text")

    @cached_property
    def shows_answer_before_calls(self) -> bool:
        """As a message of its own."""
        return self._shows([_ASKED, _ANSWERED, _calls("one"), _result(), _ANSWERED, _ASKED_AGAIN], "answered")

    @cached_property
    def accepts_any_id(self) -> bool:
        """Mistral's templates want nine letters or digits."""
        long_id = f"call_{_SHORT_ID}"
        refuses = self._render([_ASKED, _calls("one", call_id=long_id), _result(call_id=long_id)]) is None
        return not (refuses and self._render([_ASKED, _calls("one"), _result()]))

    # Roles and their order.

    @cached_property
    def shows_first_system(self) -> bool:
        """Some show it only when the user has the last word."""
        in_a_tool_loop = self._tools and self.shows_calls and self.shows_results
        ending = [_calls("one"), _result()] if in_a_tool_loop else []
        return self._shows([_says("system", "system"), _ASKED, *ending], "system")

    @cached_property
    def shows_lone_system(self) -> bool:
        return self._shows([_says("system", "system")], "system")

    @cached_property
    def shows_later_systems(self) -> bool:
        """Where they stand, and without repeating the tools."""
        later = _says("system", "later")
        # A template that counts turns may take one of these and not the other.
        after_question = [_says("system", "system"), _ASKED, later, _ASKED_AGAIN]
        after_answer = [_ASKED, _ANSWERED, later, _ASKED_AGAIN]
        if not all(self._shows(each, "asked", "later", "again") for each in (after_question, after_answer)):
            return False
        with_two, with_one = (self._render(each) or "" for each in (after_question, after_question[:2]))
        return with_two.count(_NAME) == with_one.count(_NAME)

    @cached_property
    def knows_developer(self) -> bool:
        messages = [_says("developer", "first"), _ASKED, _ANSWERED, _says("developer", "later"), _ASKED_AGAIN]
        return "developer" in self.source and self._shows(messages, "first", "answered", "later")

    @cached_property
    def shows_repeated_roles(self) -> bool:
        return self._shows(
            [_ASKED, _says("user", "more"), _ANSWERED, _ANSWERED, _ASKED_AGAIN], "asked", "more"
        )

    @cached_property
    def shows_user_after_result(self) -> bool:
        call = _calls("one") if self.shows_calls else _ANSWERED
        return self._shows([_ASKED, call, _result(), _ASKED_AGAIN], "result", "again")

    @cached_property
    def accepts_empty_answers(self) -> bool:
        return self._shows([_ASKED, _says("assistant"), _ASKED_AGAIN], "again")

    @cached_property
    def shows_thoughts(self) -> bool:
        """Most of those that do leave out the thoughts from before the user's last message."""
        if self.shows_calls and self._shows([_ASKED, _calls("one", **_THOUGHT), _result()], "thought"):
            return True
        return self._shows([_ASKED, _ANSWERED | _THOUGHT], "thought")

    def _drops_role(self, role: str) -> bool:
        """A template that refuses the role drops nothing, since its own error reaches the caller."""
        prompt = self._render([_ASKED, _ANSWERED, _says(role, "other")])
        return prompt is not None and "zqxasked" in prompt and "zqxother" not in prompt

    def _accepts_variable(self, name: str, value: str) -> bool:
        return self._render([_ASKED], variables={name: value}) is not None

    def _shows(self, messages: list[PlainMessage], *words: str) -> bool:
        """Whether the prompt has all the words, in this order."""
        if "zqxasked" not in (self._render([_ASKED]) or ""):
            return True  # It needs more than a trial gives it, so it gets conversations as they are.
        prompt = self._render(messages) or ""
        places = [prompt.find(f"zqx{word}") for word in words]
        return min(places) >= 0 and places == sorted(places)

    def _render(
        self, messages: list[PlainMessage], tools: Any = None, variables: dict[str, Any] | None = None
    ) -> str | None:
        try:
            return self._template.fill(
                messages,
                tools=tools or self._tools,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                chat_template_kwargs=variables,
            )
        except RequestError:
            return None
