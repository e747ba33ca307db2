"""The grammar of a reply: a free thought, and then text, calls or the caller's structured output.

Free text allows every token. So the grammar changes nothing that a model writes until a call has begun.
"""

import json
import time

import msgspec

from ringmill.actors.grammars import GrammarSource, ReplyGrammar, ThoughtRules, ToolRules
from ringmill.chat.dialects.dialect import Calls
from ringmill.chat.dialects.json_calls import JsonCall
from ringmill.chat.lark import ANY_SPELLING, TERMINALS, Rules, either, literal
from ringmill.chat.parser import ReplyFormat
from ringmill.chat.schemas import SCHEMA_ERRORS, strict_schema
from ringmill.chat.warnings import warn_once
from ringmill.inputs.schemas import is_nested_deeper, normalized
from ringmill.options import EngineOptions

_ANY_ARGUMENTS = "any_arguments"
_BLANK_LINES = r"/\n{1,4}/?"


def reply_grammar(
    reply_format: ReplyFormat,
    answer: GrammarSource | None,
    budget: int | None,
    has_min_tokens: bool,
    limits: EngineOptions,
) -> GrammarSource:
    """`answer` is what the reply's text must follow, and `budget` the most tokens in its thought."""
    choice = reply_format.choice
    is_free = not (answer or choice.is_forced)
    # With min_tokens the reply may not end when its calls do, and needs something to write until it may.
    preamble = TERMINALS + ("LAST_SPACE: SOME_SPACE*" if has_min_tokens else "LAST_SPACE: SPACE")
    tools: dict[str, ToolRules] = {}
    if choice.tools:
        any_arguments = Rules("any")
        syntax = reply_format.dialect.syntaxes[0]
        any_arguments.define(_ANY_ARGUMENTS, syntax.arguments_rule(any_arguments, {"type": "object"}))
        preamble = f"{ANY_SPELLING}\n{preamble}\n{any_arguments}"
        tools = _strict_tools(reply_format, limits)

    if choice.is_forced:
        answer = None  # The reply has no text for it to govern.
    reply = ReplyGrammar(
        preamble=preamble,
        main=_main(reply_format, tools, is_free) if choice.tools or is_free else "",
        tools=tuple(tools.values()),
        lead=_lead(reply_format) if answer else "",
        answer=answer,
        thought=_thought_rules(reply_format, budget, checks_drafts=bool(tools) or not is_free),
    )
    return GrammarSource("reply", json.dumps(msgspec.to_builtins(reply)), is_optional=is_free)


def _strict_tools(reply_format: ReplyFormat, limits: EngineOptions) -> dict[str, ToolRules]:
    """The rules of those tools whose schemas are enforced, by name."""
    room = limits.max_grammar_bytes
    deadline = time.thread_time() + limits.grammar_timeout
    strict = {}
    for number, tool in enumerate(reply_format.choice.tools.values()):
        if not tool.is_strict:
            continue
        name = f"tool_{number}"
        rules = Rules(name, room)
        try:
            if time.thread_time() > deadline:
                raise ValueError("The schemas before it took all the time (--grammar-timeout).")
            if is_nested_deeper(tool.parameters, limits.max_schema_depth):
                raise ValueError("It is nested too deep (--max-schema-depth).")
            schema = strict_schema(normalized(tool.parameters))
            rules.define(name, reply_format.dialect.syntaxes[0].arguments_rule(rules, schema))
        except SCHEMA_ERRORS as error:
            warn_once(f"The schema of the tool {tool.name!r:.100} is not enforced: {error!r:.200}")
            continue
        strict[tool.name] = ToolRules(tool.name, name, str(rules), f"{name}: {_ANY_ARGUMENTS}")
        room -= len(strict[tool.name].text)
    return strict


def _main(reply_format: ReplyFormat, strict: dict[str, ToolRules], is_free: bool) -> str:
    rules = Rules("main")
    body = _body(rules, reply_format, strict, is_free) if reply_format.choice.tools else "BYTES"
    body = rules.rule(body)
    replies = [f"{before} {body}" for before in _before_the_answer(rules, reply_format, pads=not is_free)]
    if is_free and reply_format.thought:
        # It may end without closing the thought.
        replies.append(f"{_thought_opener(rules, reply_format)} BYTES")
    rules.define("start", " | ".join(replies))
    return str(rules)


def _body(rules: Rules, reply_format: ReplyFormat, strict: dict[str, ToolRules], is_free: bool) -> str:
    """What follows any thought."""
    dialect = reply_format.dialect
    is_single = reply_format.choice.is_single or dialect.call_ends_turn
    repeated = "" if is_single else "+"
    separator = r"SPACE /[\[,;]/?" if dialect.lists_calls else ""
    tools = reply_format.choice.tools
    loose = [name for name, tool in tools.items() if not tool.is_strict]
    rule_of = {name: _ANY_ARGUMENTS for name, tool in tools.items() if tool.is_strict}
    rule_of |= {name: enforced.name for name, enforced in strict.items()}
    allowed = Calls(rule_of, loose, _ANY_ARGUMENTS)

    end_of_list = '(SPACE "]")?' if dialect.lists_calls else ""
    if dialect.closer:
        end = rules.terminal(f"{end_of_list} SPACE {literal(dialect.closer)}")
    else:
        end = rules.lexeme('"]"') + "?" if dialect.lists_calls else ""

    def run_of(calls: Calls) -> str:
        call = rules.rule(either(*(syntax.call_rule(rules, separator, calls) for syntax in dialect.syntaxes)))
        return rules.rule(f"{call}{repeated} {end}")

    opener = either(*map(literal, dialect.openers))
    stop = either(*map(literal, dialect.stops)) + "?" if dialect.stops else ""
    last = rules.terminal(f"LAST_SPACE {stop}")
    block = rules.rule(f"{rules.start_of_call(f'SPACE {opener}')} {run_of(allowed)}")
    # A model that wants to go on in words starts with a blank line. If a call could follow that, it would
    # write one call after another, for want of anything else that is allowed.
    next_opener = rules.lazy(f"/[ \\n]/? {opener}")
    more_blocks = "" if is_single else f"({next_opener} {run_of(allowed)})*"
    after_text = rules.rule(f"{rules.lazy(f'BYTES {opener}')} {run_of(allowed)}")
    if not is_free:
        announced = f"{block} {more_blocks} {last}"
    elif is_single:
        announced = f"({after_text} {last} | BYTES)"
    elif reply_format.choice.ends_with_calls or not dialect.closer:  # Text could pass for one more call.
        announced = f"({after_text} {more_blocks} {last} | BYTES)"
    else:
        announced = f"{after_text}* BYTES"
    if not dialect.has_bare_calls:
        return announced

    bare = run_of(allowed._replace(are_announced=False))
    if not is_free:
        return f"{announced} | {bare} {last}"
    (syntax,) = dialect.syntaxes
    assert isinstance(syntax, JsonCall)
    # An answer in JSON starts as a call does. It is one only once it has named a tool.
    not_a_call = f"{syntax.start_rule(rules, separator)} BYTES"
    return f"{announced} | {bare} {last} | {not_a_call}"


def _lead(reply_format: ReplyFormat) -> str:
    """What comes before the caller's structured output."""
    rules = Rules("lead")
    openers = reply_format.dialect.answer_openers
    ending = either(*map(literal, openers)) if openers else ""
    leads = [
        f"{before} {ending}".strip() or '""' for before in _before_the_answer(rules, reply_format, pads=True)
    ]
    rules.define("start", " | ".join(leads))
    return str(rules)


def _before_the_answer(rules: Rules, reply_format: ReplyFormat, *, pads: bool) -> list[str]:
    """A closed thought, or nothing if the model need not think. `pads` adds what a model writes after one."""
    thought = reply_format.thought
    if not thought:
        return [""]
    closed = f"{_thought_opener(rules, reply_format)} {rules.lazy(f'BYTES {literal(thought.closer)}')}"
    if pads:
        closed += f" {literal(thought.after_closer) if thought.after_closer else _BLANK_LINES}"
    return [closed] if reply_format.is_thinking else [closed, ""]


def _thought_opener(rules: Rules, reply_format: ReplyFormat) -> str:
    assert reply_format.thought
    if reply_format.is_thinking:
        return ""
    # Before structured output it has no white space, which would tempt a model that is not going to think.
    space = "" if reply_format.is_structured else "SPACE"
    return rules.lazy(f"{space} {literal(reply_format.thought.opener)}")


def _thought_rules(reply_format: ReplyFormat, budget: int | None, checks_drafts: bool) -> ThoughtRules | None:
    thought = reply_format.thought
    call_openers = reply_format.dialect.openers if checks_drafts and reply_format.choice.tools else ()
    if not thought or (budget is None and not call_openers):
        return None
    opener = "" if reply_format.is_thinking else thought.opener
    return ThoughtRules(opener, thought.closer, budget, thought.ending, thought.after_closer, call_openers)
