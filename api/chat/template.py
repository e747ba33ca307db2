"""Chat templates, rendered as transformers renders them."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ringmill.actors.errors import RequestError, StartupError
from ringmill.chat.messages import Message, PlainMessage, plain_messages
from ringmill.loading.chat_templates import read_chat_templates
from ringmill.loading.files import read_text
from ringmill.loading.tokenizer import Tokenizer

# To continue a message, this is put at its end, and the prompt is cut where it comes out.
_CONTINUE_HERE = "\N{INVISIBLE SEPARATOR}ringmill continues here\N{INVISIBLE SEPARATOR}"
_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template"}


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for trainers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment


class ChatTemplate:
    """A model's Jinja template, which turns a conversation into the text of a prompt."""

    def __init__(self, tokenizer: Tokenizer, override: str | None) -> None:
        self._special_tokens = tokenizer.special_tokens
        try:
            self.sources = _find_sources(tokenizer, override)
            self._templates = {name: _environment().from_string(text) for name, text in self.sources.items()}
        except (OSError, UnicodeError, jinja2.TemplateError) as error:
            raise StartupError(f"The chat template cannot be used: {error}") from None
        self.source = self.sources.get("default")

    def source_for(self, has_tools: bool) -> str | None:
        return self.sources.get(self._name_for(has_tools))

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """What the template alone makes of the messages, even if it drops some. The options are `fill`'s."""
        return self.fill(plain_messages(messages), **options)

    def fill(
        self,
        messages: list[PlainMessage],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        template = self._templates.get(self._name_for(bool(tools)))
        if template is None:
            raise RequestError(
                "This model has no chat template. "
                "Start the engine with --chat-template FILE, or use completions.",
                "messages",
            )
        if add_generation_prompt and continue_final_message:
            raise RequestError("add_generation_prompt and continue_final_message cannot both be true.")
        if reserved := _RESERVED.intersection(chat_template_kwargs or ()):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")

        if continue_final_message:
            *earlier, last = messages
            messages = [*earlier, last | {"content": f"{last['content']}{_CONTINUE_HERE} "}]
        variables = {**self._special_tokens, "documents": None, **(chat_template_kwargs or {})}
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        variables.update(messages=messages, tools=tools or None, add_generation_prompt=add_generation_prompt)
        try:
            text = template.render(variables)
        except Exception as error:  # A template is a program, and may fail in any way on what it is given.
            raise RequestError(
                f"The chat template refused these messages: {error!s:.500}", "messages"
            ) from None
        if not continue_final_message:
            return text
        if _CONTINUE_HERE not in text:
            raise RequestError("The chat template leaves out the final message, so it cannot be continued.")
        prompt, _, rest = text.rpartition(_CONTINUE_HERE)
        # A template that trimmed the space after the mark would have trimmed the message's own too.
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _name_for(self, has_tools: bool) -> str:
        return "tool_use" if has_tools and "tool_use" in self.sources else "default"


def _find_sources(tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    if override is not None:
        literal = "{" in override and not os.path.isfile(override)
        return {"default": override if literal else read_text(Path(override).expanduser())}
    return read_chat_templates(tokenizer.files)
