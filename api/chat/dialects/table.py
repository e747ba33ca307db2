"""The dialects, and how a model's own is found."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ringmill.chat.dialects.dialect import Dialect, Thought
from ringmill.chat.dialects.json_calls import JsonCall, NamedJsonCall
from ringmill.chat.dialects.literal_calls import GemmaCall, PythonCall
from ringmill.chat.dialects.xml_calls import XmlCall
from ringmill.chat.messages import THOUGHT_FIELDS

# A model of any dialect may have one of these.
_THOUGHTS = (Thought("<think>", "</think>"), Thought("[THINK]", "[/THINK]", padding=""))

HERMES = Dialect(
    syntaxes=(JsonCall(),),
    openers=("<tool_call>",),
    closer="</tool_call>",
    layout="\n{}\n",
    lists_calls=True,
)
QWEN_XML = Dialect(syntaxes=(XmlCall(),), openers=("<tool_call>",), closer="</tool_call>", layout="\n{}\n")
LLAMA3 = Dialect(
    syntaxes=(JsonCall("parameters"),),
    openers=("<|python_tag|>",),
    lists_calls=True,
    has_bare_calls=True,
    stops=("<|eom_id|>",),
)
GRANITE3 = Dialect(
    syntaxes=(JsonCall(),), openers=("<|tool_call|>", "<tool_call>"), layout="[{}]", lists_calls=True
)
# Mistral's older models write one list, and the newer ones an opener for each call.
MISTRAL = Dialect(
    syntaxes=(JsonCall(), NamedJsonCall(r"(\[CALL_ID\][0-9A-Za-z]{1,20})?", "[ARGS]")),
    openers=("[TOOL_CALLS]",),
    inner_markers=("[CALL_ID]", "[ARGS]"),
    layout="[{}]",
    lists_calls=True,
)
LFM2 = Dialect(
    syntaxes=(PythonCall(),),
    openers=("<|tool_call_start|>",),
    closer="<|tool_call_end|>",
    layout="[{}]",
    lists_calls=True,
)
OLMO3 = Dialect(
    syntaxes=(PythonCall(),), openers=("<function_calls>",), closer="</function_calls>", lists_calls=True
)
GEMMA4 = Dialect(
    syntaxes=(GemmaCall(),),
    openers=("<|tool_call>",),
    closer="<tool_call|>",
    thought=Thought("<|channel>thought", "<channel|>", may_recur=True),
    stops=("<|tool_response>",),
)
# A reply of gpt-oss is several messages. Each has a channel, and a call also has a recipient.
_HARMONY_HEADER = r"(<\|channel\|>[a-z]{1,12})?( ?<\|constrain\|> ?[a-z]{1,8}| [a-z]{1,8})? ?"
_HARMONY_FINALS = ("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>")
HARMONY = Dialect(
    syntaxes=(NamedJsonCall(_HARMONY_HEADER, "<|message|>"),),
    openers=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."),
    call_ends_turn=True,
    thought=Thought(
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", may_recur=True, padding=""
    ),
    answer_openers=_HARMONY_FINALS,
    silent=(
        *_HARMONY_FINALS,
        "<|channel|>commentary<|message|>",
        "<|end|>",
        "<|start|>assistant",
    ),
    stops=("<|call|>", "<|return|>"),
)

# By the names that --tool-call-parser takes, which are vLLM's.
DIALECTS = {
    "hermes": HERMES,
    "qwen3_xml": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "llama3_json": LLAMA3,
    "granite": GRANITE3,
    "mistral": MISTRAL,
    "lfm2": LFM2,
    "olmo3": OLMO3,
    "gemma4": GEMMA4,
    "openai": HARMONY,
}
# A template has the dialect of the first of these texts that is in it.
_SIGNS = {
    "<|channel|>": HARMONY,
    "<|tool_call>": GEMMA4,
    "<parameter=": QWEN_XML,
    "[TOOL_CALLS]": MISTRAL,
    "<|tool_call_start|>": LFM2,
    "<function_calls>": OLMO3,
    "<|tool_call|>": GRANITE3,
    "<tool_call>": HERMES,
    "ipython": LLAMA3,
    "List of tools: ": LFM2,  # Its older templates say nothing of calls.
}
_LITERAL_REGEX = re.compile(r"(?:[^\\.^$*+?()\[\]{}|]|\\[^\w])+")


def find_dialect(
    template: str, response_template: Any, is_token: Callable[[str], bool], name: str | None
) -> Dialect:
    """`response_template` is that of tokenizer_config.json, and `name` that of --tool-call-parser.

    The dialect's `thought` is None only for a model that shows no sign of thinking.
    """
    fields = _object(_object(response_template).get("fields"))
    found = _described_calls(_object(fields.get("tool_calls"))) or _by_sign(template) or HERMES
    thoughts = [each for each in _THOUGHTS if each.closer in template]
    thoughts += [each for each in _THOUGHTS if is_token(each.closer)]
    known = found.thought or _described_thought(fields)
    return replace(
        DIALECTS[name] if name else found,
        thought=known or next(iter(thoughts), None),
        expects_thoughts=bool(known) or "think" in template.lower(),
    )


def _by_sign(text: str) -> Dialect | None:
    return next((dialect for sign, dialect in _SIGNS.items() if sign in text), None)


def _described_calls(field: dict[str, Any]) -> Dialect | None:
    """A response template has regexes, which can parse a call but cannot say how to constrain or write one.

    So it either names the markers of JSON calls, or shows which dialect of the table the model has.
    """
    known = _by_sign(repr(field).replace("\\", ""))
    opener = _marker(field, "open")
    if known or not opener or field.get("content") != "json":
        return known
    return replace(HERMES, openers=(opener,), closer=_marker(field, "close"))


def _described_thought(fields: dict[str, Any]) -> Thought | None:
    for field in (_object(fields.get(name)) for name in THOUGHT_FIELDS):
        if (opener := _marker(field, "open")) and (closer := _marker(field, "close")):
            return Thought(opener, closer)
    return None


def _marker(field: dict[str, Any], side: str) -> str:
    """The text that opens or closes a field. It is empty for a regex that is more than a text."""
    marker = field.get(side)
    pattern = str(field.get(f"{side}_pattern", "")).removeprefix(r"\s*").removesuffix(r"\s*")
    if isinstance(marker, list) and marker:
        marker = marker[0]
    elif _LITERAL_REGEX.fullmatch(pattern):
        marker = re.sub(r"\\(.)", r"\1", pattern)
    return marker.strip() if isinstance(marker, str) else ""


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
