"""Builds a matcher from a grammar's source. It runs in a keeper, since llguidance may crash or hang."""

import resource
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from ringmill.actors.executor.grammars.children import fork, limit_time, wait_for_end
from ringmill.actors.executor.grammars.follower import Matcher, error_of
from ringmill.actors.executor.grammars.reply_matcher import ReplyMatcher
from ringmill.actors.executor.grammars.tokenizers import Tokenizers
from ringmill.actors.grammars import GrammarSource, ReplyGrammar, ToolRules

# One tool's trial may take this share of the time, so that a few that hang leave some for the others.
_SHARE_FOR_A_TOOL = 0.25
# Where a call names its tool, every strict tool is a branch. llguidance's own limits allow a few hundred.
_REPLY_LIMITS = LLParserLimits(
    max_items_in_row=50_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=2_000_000
)


class GrammarError(Exception):
    """llguidance refused a grammar."""


class Built(NamedTuple):
    """A matcher that has consumed nothing."""

    matcher: Matcher
    loosened_tools: list[str]


def build(source: GrammarSource, tokenizers: Tokenizers, trial_seconds: float) -> Built:
    """With `trial_seconds`, each tool's schema is first tried alone, and left out if that fails."""
    if source.kind != "reply":
        return Built(_callers_matcher(source, tokenizers), [])
    reply = msgspec.json.decode(source.text, type=ReplyGrammar)
    tokenizer = tokenizers.for_replies
    lead = answer = main = None
    loosened: list[ToolRules] = []
    if reply.answer:
        answer = _callers_matcher(reply.answer, tokenizers)
        lead = _lark_matcher(tokenizer, reply.preamble, reply.lead)
    if reply.main:
        if trial_seconds:
            loosened = list(_failing_tools(reply, tokenizer, trial_seconds))
        rules = [tool.loose_text if tool in loosened else tool.text for tool in reply.tools]
        main = _lark_matcher(tokenizer, reply.preamble, reply.main, *rules)
    matcher = ReplyMatcher(main, lead, answer, reply.thought, tokenizers)
    return Built(matcher, [rules.tool for rules in loosened])


def _failing_tools(reply: ReplyGrammar, tokenizer: LLTokenizer, seconds: float) -> Iterator[ToolRules]:
    """Each is tried in a process of its own. Those for which no time is left count as failing."""

    def fails(tool: ToolRules) -> bool:
        def try_it() -> None:
            limit_time(_SHARE_FOR_A_TOOL * seconds)
            _lark_matcher(tokenizer, reply.preamble, f"start: {tool.name}", tool.text)

        return wait_for_end(fork(try_it)) is not None

    for tool in reply.tools:
        spent = resource.getrusage(resource.RUSAGE_CHILDREN)
        if spent.ru_utime + spent.ru_stime > seconds or fails(tool):
            yield tool


def _lark_matcher(tokenizer: LLTokenizer, *parts: str) -> LLMatcher:
    return _matcher(tokenizer, LLMatcher.grammar_from_lark("\n".join(parts)), _REPLY_LIMITS)


def _callers_matcher(source: GrammarSource, tokenizers: Tokenizers) -> LLMatcher:
    grammar = _convert(source).rstrip(" ")
    try:
        return _matcher(tokenizers.for_callers, grammar)
    except GrammarError as error:
        if "unknown special token" not in str(error):
            raise
    # Lark written for llguidance names a token such as <think> as a special one, whatever the tokenizer says.
    return _matcher(tokenizers.as_loaded, grammar)


def _matcher(tokenizer: LLTokenizer, grammar: str, limits: LLParserLimits | None = None) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # The first mask is the slowest, and copies share the work.
    if matcher.is_error():
        raise GrammarError(error_of(matcher))
    return matcher


def _convert(source: GrammarSource) -> str:
    """The grammar in llguidance's own form."""
    if source.kind == "regex":
        return LLMatcher.grammar_from_regex(source.text)
    if source.kind == "choice":
        return grammar_from("choice", source.text)
    if source.kind == "grammar":
        return grammar_from("gbnf" if "::=" in source.text else "lark", source.text)
    settings: Any = {"whitespace_pattern": source.whitespace}
    if source.whitespace is None:
        settings = {"whitespace_flexible": False}
    return LLMatcher.grammar_from_json_schema(source.text, settings | {"coerce_one_of": True})
