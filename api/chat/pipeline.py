"""From a conversation to what the engine and the parser need: a prompt, a grammar and a reply's format."""

import functools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from ringmill.actors.errors import RequestError
from ringmill.actors.grammars import GrammarSource
from ringmill.chat.abilities import Abilities
from ringmill.chat.dialects.dialect import Dialect, Thought
from ringmill.chat.dialects.table import find_dialect
from ringmill.chat.effort import effort_variables
from ringmill.chat.fitting import fit_messages, fit_tool
from ringmill.chat.grammar import reply_grammar
from ringmill.chat.messages import Message, arguments_texts, plain_messages
from ringmill.chat.model import ChatModel
from ringmill.chat.parser import ReplyFormat
from ringmill.chat.special_tokens import SpecialTokenFilter
from ringmill.chat.tools import ToolChoice, read_tool_choice
from ringmill.inputs.json_limits import check_json_size
from ringmill.inputs.structured_outputs import read_constraint
from ringmill.params import SamplingParams, whole_number

_ENOUGH_OF_A_PROMPT = 200  # characters, to see which marker it ends with


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What a chat takes beside its messages and SamplingParams, under the names of chat completions."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None


class ChatPlan(NamedTuple):
    """One conversation, ready for `Engine.prepare`."""

    prompt: str
    params: SamplingParams  # the caller's, changed so that the parser sees the dialect's markers
    grammar: str  # It takes the place of the params' structured output, unless it is empty.
    reply_format: ReplyFormat


class _Thinking(Enum):
    """How a prompt leaves the model's thought."""

    NOT_BEGUN = auto()
    BEGUN = auto()
    OVER = auto()  # That is how templates turn thinking off.


class _Mode(NamedTuple):
    """What depends on whether a request has tools, since a model may have a template for each."""

    abilities: Abilities
    dialect: Dialect


class ChatPipeline:
    """Plans the chats of one model. Any thread may use it."""

    def __init__(self, model: ChatModel, dialect_name: str | None = None) -> None:
        """`dialect_name` overrides the dialect that the model's files suggest."""
        self._model = model
        # A vocabulary may have thousands of special tokens, and a model has only a few sets of markers.
        self._filter_for = functools.cache(functools.partial(SpecialTokenFilter, model.tokenizer))
        self._modes = {has_tools: self._find_mode(has_tools, dialect_name) for has_tools in (False, True)}

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The prompt alone, for counting its tokens."""
        return self._render(messages, options, _choice_of(options))

    def plan(self, messages: Sequence[Message], params: SamplingParams, options: ChatOptions) -> ChatPlan:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}.")
        (plan,) = self.plan_all([messages], [params], options)
        return plan

    def plan_all(
        self,
        conversations: Sequence[Sequence[Message]],
        params: Sequence[SamplingParams],
        options: ChatOptions,
    ) -> list[ChatPlan]:
        """Neighbours share their params and their grammar where they can, so one request can run them."""
        self._model.check_task("generate")
        choice = _choice_of(options)
        thought = self._modes[bool(options.tools)].dialect.thought
        plans: list[ChatPlan] = []
        last: tuple[int, _Thinking] | None = None
        for messages, its_params in zip(conversations, params, strict=True):
            prompt = self._render(messages, options, choice)
            thinking = _thinking_after(prompt, thought)
            if last == (id(its_params), thinking):
                plans.append(plans[-1]._replace(prompt=prompt))
            else:
                plans.append(self._plan_reply(prompt, its_params, options, choice, thinking))
            last = (id(its_params), thinking)
        return plans

    def _plan_reply(
        self,
        prompt: str,
        params: SamplingParams,
        options: ChatOptions,
        choice: ToolChoice,
        thinking: _Thinking,
    ) -> ChatPlan:
        budget = _read_budget(options)
        abilities, dialect = self._modes[bool(options.tools)]
        if choice.tools and not abilities.shows_tools:
            # A model that has only a description to go by takes the schema's keywords for arguments, and
            # goes on to make up what its call returned.
            choice = choice.strict()._replace(ends_with_calls=True)
        if options.continue_final_message:
            dialect = replace(dialect, answer_openers=())  # The prompt has it already.
        reply_format = ReplyFormat(
            dialect,
            choice,
            dialect.thought,
            is_thinking=thinking == _Thinking.BEGUN,
            includes_reasoning=options.include_reasoning is not False,
        )
        if reply_format.is_plain:
            return ChatPlan(prompt, params, "", reply_format)

        if thinking == _Thinking.BEGUN and options.reasoning_effort == "none":
            budget = 0  # The template has no way to turn thinking off.
        reply_format, grammar = self._constrain(reply_format, params, budget, thinking)
        params = self._with_stops(params, reply_format)
        token_filter = self._filter_for(_markers_of(reply_format))
        if params.skip_special_tokens and token_filter.keeps_any:
            params = replace(params, skip_special_tokens=False)
            reply_format = reply_format._replace(token_filter=token_filter)
        return ChatPlan(prompt, params, grammar, reply_format)

    def _find_mode(self, has_tools: bool, dialect_name: str | None) -> _Mode:
        tokenizer = self._model.tokenizer
        abilities = Abilities(self._model.chat_template, has_tools)
        response_template = tokenizer.config.get("response_template")
        dialect = find_dialect(
            abilities.source,
            response_template,
            lambda text: tokenizer.token_id(text) is not None,
            dialect_name,
        )
        return _Mode(abilities, dialect)

    def _render(self, messages: Sequence[Message], options: ChatOptions, choice: ToolChoice) -> str:
        abilities, dialect = self._modes[bool(options.tools)]
        tools = options.tools or ()
        if texts := list(arguments_texts(messages)):
            check_json_size(texts, self._model.options)
        fitted = fit_messages(plain_messages(messages), tools, bool(choice.tools), abilities, dialect)
        defaults = dict(self._model.options.default_chat_template_kwargs or {})
        variables = defaults | effort_variables(options.reasoning_effort, abilities)
        fill = functools.partial(
            self._model.chat_template.fill,
            fitted,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            chat_template_kwargs=variables | dict(options.chat_template_kwargs or {}),
        )
        if tools:
            # Trying each tool takes a rendering of its own, so that waits until one may be to blame.
            with suppress(RequestError):
                return fill(tools=tools)
        return fill(tools=[fit_tool(tool, abilities) for tool in tools])

    def _constrain(
        self, reply_format: ReplyFormat, params: SamplingParams, budget: int | None, thinking: _Thinking
    ) -> tuple[ReplyFormat, str]:
        """The reply's grammar, if it needs one of its own, and its format under that grammar."""
        answer = self._read_answer(params)
        choice = reply_format.choice
        is_constrained = bool(answer or choice.is_forced)
        if is_constrained and (
            thinking == _Thinking.OVER or not _may_think_before(answer, reply_format, budget)
        ):
            reply_format = reply_format._replace(thought=None, is_thinking=False)
        reply_format = reply_format._replace(is_structured=is_constrained)

        if is_constrained:
            has_lead = reply_format.thought or reply_format.dialect.answer_openers
            needs_grammar = bool(choice.tools or has_lead)
        else:
            # A grammar ends with EOS. A reply that cannot end with EOS has its calls left unconstrained.
            may_end = bool(self._model.config.eos_ids) and not params.ignore_eos
            has_budget = reply_format.thought is not None and budget is not None
            needs_grammar = has_budget or (may_end and bool(choice.tools))
        if not needs_grammar:
            return reply_format, ""
        grammar = reply_grammar(reply_format, answer, budget, params.min_tokens > 0, self._model.options)
        return reply_format, grammar.to_json()

    def _read_answer(self, params: SamplingParams) -> GrammarSource | None:
        """What the caller wants the reply's text to follow."""
        grammar, choices = read_constraint(params, self._model.options)
        return GrammarSource("choice", json.dumps(choices, ensure_ascii=False)) if choices else grammar

    def _with_stops(self, params: SamplingParams, reply_format: ReplyFormat) -> SamplingParams:
        if not reply_format.choice.tools or params.ignore_eos:
            return params
        ids = map(self._model.tokenizer.token_id, reply_format.dialect.stops)
        stops = [token for token in ids if token is not None and token not in self._model.config.eos_ids]
        return replace(params, stop_token_ids=(*params.stop_token_ids, *stops)) if stops else params


def _markers_of(reply_format: ReplyFormat) -> str:
    """All the text that the parser looks for."""
    dialect = reply_format.dialect
    markers = list(dialect.silent)
    if reply_format.thought:
        markers += [reply_format.thought.opener, reply_format.thought.closer]
    if reply_format.choice.tools:
        markers += [*dialect.openers, *dialect.inner_markers, dialect.write([("name", {"key": "value"})])]
    return " ".join(markers)


def _choice_of(options: ChatOptions) -> ToolChoice:
    return read_tool_choice(options.tools, options.tool_choice, options.parallel_tool_calls)


def _thinking_after(prompt: str, thought: Thought | None) -> _Thinking:
    ending = prompt[-_ENOUGH_OF_A_PROMPT:].rstrip()
    if thought and ending.endswith(thought.opener):
        return _Thinking.BEGUN
    return _Thinking.OVER if thought and ending.endswith(thought.closer) else _Thinking.NOT_BEGUN


def _read_budget(options: ChatOptions) -> int | None:
    budget = whole_number(options.thinking_token_budget)
    if budget is None or budget == -1:
        return None
    if type(budget) is not int or not 0 <= budget < 2**31:
        raise RequestError(
            f"The budget of thinking tokens must be a count, or -1 for none, not {budget!r:.40}.",
            "thinking_token_budget",
        )
    return budget


def _may_think_before(answer: GrammarSource | None, reply_format: ReplyFormat, budget: int | None) -> bool:
    """Whether a thought may come before a forced call or the caller's structured output."""
    thought = reply_format.thought
    if not thought or not answer or reply_format.choice.tools:
        return True
    is_json = answer.kind in ("json", "json_object")
    if not is_json and thought.closer in answer.text:
        return False  # The caller's grammar has a thought of its own.
    if reply_format.is_thinking or budget or reply_format.dialect.answer_openers:
        return True
    # Callers give a regex or a choice a few tokens, which a thought that nobody asked for would use up.
    return is_json and reply_format.dialect.expects_thoughts
