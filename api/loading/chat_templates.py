"""Finds a model's chat templates, in each of the places where transformers has saved them."""

from typing import Any

import msgspec

from ringmill.actors.errors import StartupError
from ringmill.loading.files import read_json, read_text
from ringmill.loading.tokenizer import TokenizerFiles

_JINJA_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
# A multimodal model may have a template only for its processor.
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
TEMPLATE_FILES = (*_JINJA_FILES.values(), *_PROCESSOR_FILES)


class _Entry(msgspec.Struct):
    """One of a list of templates."""

    name: str
    template: str


def read_chat_templates(files: TokenizerFiles) -> dict[str, str]:
    """Their texts by name. A model's only template is called "default"."""
    if files.folder is None:
        return _in_config(files.config)
    paths = {name: files.folder / file for name, file in _JINJA_FILES.items()}
    in_files = {name: read_text(path) for name, path in paths.items() if path.exists()}
    if "default" in in_files:
        return in_files
    configured = _in_config(files.config)
    for file in _PROCESSOR_FILES:
        configured = configured or _in_config(read_json(files.folder / file))
    return configured | in_files


def _in_config(config: dict[str, Any]) -> dict[str, str]:
    try:
        found = msgspec.convert(config.get("chat_template") or {}, str | dict[str, str] | list[_Entry])
    except msgspec.ValidationError as error:
        raise StartupError(
            f"The model's chat_template makes no sense: {error}. Give another with --chat-template."
        ) from None
    if isinstance(found, list):
        return {entry.name: entry.template for entry in found}
    return {"default": found} if isinstance(found, str) else dict(found)
