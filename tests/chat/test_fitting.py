"""No template drops or refuses what a client sends, and each turn's prompt goes on from the last."""

import logging
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill import RequestError, SamplingParams
from ringmill.chat.pipeline import ChatOptions, ChatPipeline
from ringmill.chat.template import ChatTemplate
from ringmill.chat.warnings import warn_once
from ringmill.loading.tokenizer import Tokenizer, TokenizerFiles
from support import checkpoints
from support.chats import ASKED, calling, calls_in, parse, tool
from support.templates import BY_DIALECT, HERMES, KNOWS_NO_TOOLS, THINKS_FIRST

STEPS = st.lists(
    st.tuples(
        st.integers(0, 3),  # how many calls the assistant makes
        st.booleans(),  # whether it says something
        st.booleans(),  # whether it thinks
        st.lists(
            st.sampled_from(["user", "system", "developer"]), max_size=2
        ),  # who speaks after any results
    ),
    max_size=4,
)


def conversations(opening, steps):
    """The messages of each of an agent's requests. Every text in them is a word of its own."""
    words = (f"word{number}x" for number in range(1000))
    messages = [{"role": role, "content": next(words)} for role in [*opening, "user"]]
    yield list(messages)
    for count, speaks, thinks, roles in steps:
        said = {"content": next(words) if speaks else ""} | ({"reasoning": "Hm."} if thinks else {})
        message = calling(*[("tide", {"port": next(words)}) for _ in range(count)], **said)
        messages.append(message)
        messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": next(words)}
            for call in message["tool_calls"]
        ]
        messages += [
            {"role": role, "content": next(words)} for role in (roles if count else ["user", *roles])
        ]
        yield list(messages)


def words_in(value):
    return sorted(re.findall(r"word\d+x", str(value)))


@pytest.mark.parametrize("dialect", BY_DIALECT)
@settings(max_examples=40)
@given(opening=st.lists(st.sampled_from(["system", "developer"]), max_size=2), steps=STEPS)
def test_every_word_reaches_the_model_and_no_turn_changes_an_earlier_one(chat_with, dialect, opening, steps):
    chat = chat_with(dialect)
    before = ""
    for messages in conversations(opening, steps):
        prompt = chat.prompt(messages, tools=[tool()])
        assert words_in(prompt) == words_in(messages)
        assert "tide" in prompt
        assert prompt.startswith(before)
        before = prompt


def test_a_developer_message_is_a_system_message_and_an_unknown_role_is_kept(chat_with):
    chat = chat_with("fallback")
    as_system = chat.prompt([{"role": "system", "content": "Be brief."}, *ASKED])
    assert chat.prompt([{"role": "developer", "content": "Be brief."}, *ASKED]) == as_system
    assert "critic: Too long." in chat.prompt([*ASKED, {"role": "critic", "content": "Too long."}])


@pytest.mark.parametrize(
    "said",
    [
        {"refusal": "kept"},
        {"function_call": {"name": "tide", "arguments": '{"port": "kept"}'}},
        {"reasoning_content": "", "reasoning": "kept"},
    ],
)
def test_the_rarer_fields_of_a_message_are_kept(chat_with, said):
    assert "kept" in chat_with("hermes").prompt([*ASKED, {"role": "assistant"} | said, *ASKED])


def test_what_a_template_can_show_is_left_to_it(chat_with, model):
    messages = list(conversations(["system", "system"], [(2, True, True, ["system", "user", "user"])]))[-1]
    as_it_is = ChatTemplate(model.tokenizer, HERMES).render(messages, tools=[tool()])
    assert chat_with("hermes").prompt(messages, tools=[tool()]) == as_it_is


def test_the_fallback_gives_results_in_words_and_keeps_its_prompt_when_calls_must_stop(chat_with):
    chat = chat_with("fallback")
    messages = [*ASKED, calling(("tide", {})), {"role": "tool", "tool_call_id": "call_0", "content": "Noon"}]
    prompt = chat.prompt(messages, tools=[tool()])
    assert "<|im_start|>user\nThe function tide returned: Noon" in prompt
    last = chat.prompt(messages, tools=[tool()], tool_choice="none")
    assert last.startswith(prompt.partition("Noon")[0])
    assert "Do not call" in last
    assert chat.prompt(ASKED, tools=[tool()], tool_choice="none") == chat.prompt(ASKED)


def test_a_schema_that_a_template_fails_on_goes_into_the_description(chat_with):
    fussy = (
        "{% for t in tools %}{{ t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}{{ 'a ' + p.type }}{% endfor %}{% endfor %}"
    )
    odd = tool("odd", {"properties": {"depth": {"type": ["integer", "null"]}}})
    prompt = chat_with(fussy + HERMES).prompt(ASKED, tools=[tool(), odd])
    assert prompt.startswith('a stringIts arguments follow this JSON schema: {"properties": {"depth"')


def test_a_thought_that_is_sent_back_reaches_a_template_that_has_no_field_for_it(chat_with):
    messages = [*ASKED, {"role": "assistant", "content": "Noon.", "reasoning": "Hm."}, *ASKED]
    assert "[THINK]Hm.[/THINK]Noon." in chat_with("mistral").prompt(messages)


def test_a_thought_that_a_model_cannot_take_is_left_out_with_one_warning(model, tmp_path, caplog):
    folder = checkpoints.save_checkpoint(tmp_path, tokenizer=checkpoints.byte_fallback_tokenizer())
    tokenizer = Tokenizer(TokenizerFiles.read(folder), 300)
    pipeline = ChatPipeline(replace(model, tokenizer=tokenizer, chat_template=ChatTemplate(tokenizer, None)))
    messages = [*ASKED, {"role": "assistant", "content": "Noon.", "reasoning": "Hm."}, *ASKED]
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert "Hm." not in pipeline.render(messages * 2, ChatOptions())
    assert caplog.text.count("left out") == 1


def test_the_template_for_tools_decides_the_dialect_of_requests_with_tools(model, tmp_path):
    folder = checkpoints.save_checkpoint(tmp_path, template=KNOWS_NO_TOOLS)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(BY_DIALECT["mistral"])
    template = ChatTemplate(Tokenizer(TokenizerFiles.read(folder), 403), None)
    pipeline = ChatPipeline(replace(model, chat_template=template))
    plan = pipeline.plan(ASKED, SamplingParams(), ChatOptions(tools=[tool()]))
    assert plan.prompt.startswith("tools: [")
    assert calls_in(parse(plan, "[TOOL_CALLS]tide[ARGS]{}")) == [("tide", {})]


def test_reasoning_effort_sets_what_the_template_reads(chat_with):
    chat = chat_with(THINKS_FIRST)
    without = chat.prompt(ASKED, chat_template_kwargs={"enable_thinking": False})
    assert (
        chat.prompt(ASKED, reasoning_effort="none") == without != chat.prompt(ASKED, reasoning_effort="low")
    )
    for asked, given_to_it in {"none": "low", "medium": "medium", "max": "high", None: "medium"}.items():
        assert (
            chat_with("gpt-oss").prompt(ASKED, reasoning_effort=asked).startswith(f"Reasoning: {given_to_it}")
        )
    fussy = chat_with(
        "{% if reasoning_effort | default('none') not in ('none', 'high') %}"
        "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}" + KNOWS_NO_TOOLS
    )
    assert fussy.prompt(ASKED, reasoning_effort="minimal").startswith("high")


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([*ASKED, {"role": "user"}], {}, r"messages\[1\], a user message, has no content"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], {}, r"messages\[0\].tool_calls"),
        (ASKED, {"reasoning_effort": "heroic"}, "reasoning effort"),
        (ASKED, {"thinking_token_budget": 1.5}, "thinking tokens"),
        (ASKED, {"tools": [{"type": "function"}]}, "Each tool"),
        (ASKED, {"tool_choice": "required"}, "no tools"),
        (ASKED, {"tools": [tool()], "tool_choice": "always"}, "tool_choice must be"),
    ],
)
def test_a_mistake_is_named(chat_with, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        chat_with("hermes").plan(messages, **options)
