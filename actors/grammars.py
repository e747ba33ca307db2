"""What the front tells the executor about grammars."""

import json
from typing import Self

import msgspec

# A call ends with one of these in every dialect.
CALL_ENDINGS = (">", "}", "]", ")")
# What a reply's grammar captures once the reply can only be a call.
CALL_CAPTURE = "call"


class GrammarSource(msgspec.Struct, frozen=True):
    """A grammar as its caller wrote it. Even converting one can crash or hang, so the front does not."""

    kind: str  # json, json_object, regex, grammar, choice (a JSON list), or reply (a ReplyGrammar as JSON)
    text: str
    whitespace: str | None = None  # for JSON, a regex for what may come between its parts; None for nothing
    is_optional: bool = False  # A sequence that cannot follow it goes on without it, and does not fail.

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), ensure_ascii=False)

    @classmethod
    def from_json(cls, data: str | bytes) -> Self:
        return msgspec.json.decode(data, type=cls)


class ToolRules(msgspec.Struct, frozen=True):
    """The Lark rules that hold one tool's arguments to its schema."""

    tool: str
    name: str  # of the rule for its arguments
    text: str  # It defines that rule, and needs nothing but the grammar's preamble.
    loose_text: str  # This takes its place if llguidance cannot compile it.


class ThoughtRules(msgspec.Struct, frozen=True):
    """What Lark cannot say about the thought that opens a reply."""

    opener: str  # empty if the prompt has opened the thought
    closer: str
    budget: int | None  # in tokens
    ending: str  # what is forced once the budget is spent
    after_closer: str  # what the model writes between the closer and a call
    # If there are any, the reply may end inside the thought only after calls that would be right outside it.
    call_openers: tuple[str, ...]


class ReplyGrammar(msgspec.Struct, frozen=True):
    """A chat reply. It matches either `main`, or `lead` and then `answer`.

    Every token is text to `main` and `lead`, special ones too, because the parser reads the reply as text.
    """

    preamble: str  # Lark that `main`, `lead` and each tool's rules may use
    main: str  # Lark for a reply of calls or of free text; empty if the reply must be an answer
    tools: tuple[ToolRules, ...]  # `main` refers to these.
    lead: str  # Lark for what comes before an answer, such as a thought
    answer: GrammarSource | None  # the caller's structured output
    thought: ThoughtRules | None


class GrammarLimits(msgspec.Struct, frozen=True):
    """What grammars may cost. Times are CPU time, so that a busy machine refuses nothing."""

    count: int  # how many may be compiled at once
    memory_bytes: int  # for each
    compile_seconds: float
    ordinary_mask_seconds: float  # the most that one mask has free
    most_free_seconds: float  # the most that all of a step's masks have free
    slow_mask_seconds: float  # what all of a step's masks may take beyond their free time
