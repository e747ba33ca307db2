"""The chat pipeline without an engine: a model with another template, its parser and its grammar."""

import json
import re
from dataclasses import replace

from ringmill import SamplingParams
from ringmill.actors.executor.grammars.building import build
from ringmill.actors.executor.grammars.tokenizers import Tokenizers
from ringmill.actors.grammars import GrammarSource
from ringmill.chat.parser import Parser
from ringmill.chat.parts import message_delta, whole_message
from ringmill.chat.pipeline import ChatOptions, ChatPipeline
from ringmill.chat.template import ChatTemplate

ASKED = [{"role": "user", "content": "When is the tide?"}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
_TURN_ENDS = re.compile(r"(<\|im_end\|>|<\|call\|>|<\|return\|>)\s*\Z")


def tool(name="tide", parameters=PORT, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def calling(*calls, **fields):
    """The assistant's message with these pairs of a name and arguments."""
    listed = [
        {
            "id": f"call_{number}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | fields


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def parse(plan, text, size=None, finish_reason="stop"):
    """The message that a reply adds up to, when it comes in pieces of this size. Its ids are left out."""
    size = size or len(text) + 1
    pieces = [text[at : at + size] for at in range(0, len(text) + 1, size)]
    parser = Parser(plan.reply_format)
    parts = [parser.feed(piece, None) for piece in pieces[:-1]] + [parser.feed(pieces[-1], finish_reason)]
    message = whole_message([message_delta(each) for each in parts])
    for call in message.get("tool_calls", ()):
        del call["id"]
    return message


class Chat:
    """One model's pipeline under a template of the test's choice."""

    turn_ends = _TURN_ENDS

    def __init__(self, model, template):
        self.tokenizer = model.tokenizer
        self.eos = model.config.eos_ids[0]
        self.pipeline = ChatPipeline(replace(model, chat_template=ChatTemplate(model.tokenizer, template)))
        self._tokenizers = Tokenizers(
            self.tokenizer.definition, self.tokenizer.vocabulary, model.config.eos_ids
        )

    def prompt(self, messages, **options):
        return self.pipeline.render(messages, ChatOptions(**options))

    def plan(self, messages=ASKED, params=None, **options):
        return self.pipeline.plan(messages, params or SamplingParams(), ChatOptions(**options))

    def written(self, message, **options):
        """The assistant's message as the template writes it, which is what the model was trained to write."""
        prompt = self.prompt(ASKED, **options)
        whole = self.prompt([*ASKED, message], add_generation_prompt=False, **options)
        assert whole.startswith(prompt)
        return self.turn_ends.sub("", whole.removeprefix(prompt))

    def matcher(self, plan):
        return build(GrammarSource.from_json(plan.grammar), self._tokenizers, 0).matcher

    def ids(self, text):
        return self.tokenizer.encode_continuations([text])[0]

    def allows(self, plan, text):
        """Whether the plan's masks let the model write this and then end."""
        return follows(self.matcher(plan), [*self.ids(text), self.eos])


def follows(matcher, ids):
    for token in ids:
        if not int.from_bytes(matcher.compute_bitmask(), "little") >> token & 1:
            return False
        matcher.consume_token(token)
    assert not matcher.is_error(), matcher.get_error()
    return True
