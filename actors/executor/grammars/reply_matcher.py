"""Follows a chat reply through its thought, and then through its calls or its answer.

llguidance's lexer never goes back, so one grammar cannot keep both a caller's answer and a call open while
they start alike. Here each has a matcher of its own, and a token is allowed if any of them allows it.
"""

import copy
import functools
import operator
from collections.abc import Iterable
from enum import Enum, auto
from typing import Self

from llguidance import LLMatcher

from ringmill.actors.executor.grammars.tokenizers import Tokenizers
from ringmill.actors.grammars import CALL_CAPTURE, CALL_ENDINGS, ThoughtRules

_RULED_OUT = "a logits processor chose a token that it rules out."
_CALL_ENDINGS = tuple(ending.encode() for ending in CALL_ENDINGS)
_BYTES_BEFORE_A_MARKER = 64  # of a thought, that are kept to see what the marker follows


class _Phase(Enum):
    """Where a reply is in relation to its thought."""

    BEFORE = auto()
    INSIDE = auto()
    AFTER = auto()


class _Thought:
    """Watches the thought that opens a reply: its length, and any calls that the model writes inside it."""

    def __init__(self, rules: ThoughtRules, tokenizers: Tokenizers) -> None:
        self._rules = rules
        self._tokenizer = tokenizers.for_replies
        self._spellings = tokenizers.spellings
        self._opener = rules.opener.encode()
        self._closer = rules.closer.encode()
        self._call_openers = [opener.encode() for opener in rules.call_openers]
        self._tail_size = _BYTES_BEFORE_A_MARKER + max(map(len, [self._closer, *self._call_openers]))

        self._phase = _Phase.BEFORE if rules.opener else _Phase.INSIDE
        self._tail = b""  # enough of the latest text to find a marker that spans tokens
        self._length = 0  # in tokens
        self._has_call = False
        self._draft: LLMatcher | None = None  # The reply, had the thought been closed before its call.
        self._to_force: list[int] = []
        self._check_budget()

    def deep_copy(self) -> Self:
        twin = copy.copy(self)
        twin._draft = self._draft and self._draft.deep_copy()
        return twin

    def consume_token(self, token: int, main: LLMatcher | None) -> None:
        """`main` has consumed the token already."""
        self._to_force = self._to_force[1:]
        if self._phase == _Phase.BEFORE:
            self._tail = (self._tail + self._spellings[token]).lstrip()
            if self._tail.startswith(self._opener):
                self._phase = _Phase.INSIDE
                self._tail = self._tail.removeprefix(self._opener)
            elif not self._opener.startswith(self._tail):
                self._phase = _Phase.AFTER
        elif self._phase == _Phase.INSIDE:
            self._length += 1
            self._tail = self._tail[-self._tail_size :] + self._spellings[token]
            if self._closer in self._tail:
                self._phase = _Phase.AFTER
            elif main:
                self._follow_draft(token, main)
        self._check_budget()

    def forced_tokens(self) -> list[int]:
        """What is left of the thought's ending, once the budget is spent."""
        return self._to_force

    def _check_budget(self) -> None:
        if self._phase == _Phase.INSIDE and self._length == self._rules.budget:
            self._to_force = self._tokenizer.tokenize_bytes(self._rules.ending.encode())

    def may_end(self) -> bool | None:
        """Whether the reply may end here. None leaves that to the grammar."""
        if self._phase != _Phase.INSIDE or not self._has_call or not _may_end_a_call(self._tail):
            return None
        return self._draft is not None and self._draft.is_accepting()

    def _follow_draft(self, token: int, main: LLMatcher) -> None:
        """Calls that end an unclosed thought count as calls, so they must be as right as any other."""
        if self._draft:
            self._draft = _after(self._draft, [token])
            return
        start = max((self._tail.rfind(opener) for opener in self._call_openers), default=-1)
        # The parser takes a run of calls together, so one that is right cannot make up for the one before it.
        if start >= 0 and not (self._has_call and _may_end_a_call(self._tail[:start])):
            self._has_call = True
            text = self._closer + self._rules.after_closer.encode() + self._tail[start:]
            self._draft = _after(main.deep_copy(), self._tokenizer.tokenize_bytes(text))


class ReplyMatcher:
    """A matcher for a ReplyGrammar, with those of LLMatcher's methods that a follower calls."""

    def __init__(
        self,
        main: LLMatcher | None,
        lead: LLMatcher | None,
        answer: LLMatcher | None,
        thought: ThoughtRules | None,
        tokenizers: Tokenizers,
    ) -> None:
        # A matcher is dropped once the reply has left its grammar.
        self._main = main
        self._lead = lead
        self._answers: list[LLMatcher] = []  # one for each place at which the answer may have begun
        self._fresh_answer = answer
        self._thought = _Thought(thought, tokenizers) if thought else None
        self._error = ""
        self._has_ended = False

        tokenizer = self._tokenizer = tokenizers.for_replies
        self._eos_ids = tokenizer.eos_tokens
        self._eos_mask = sum(1 << token for token in set(self._eos_ids))
        self._mask_bytes = 4 * -(-tokenizer.vocab_size // 32)
        self._begin_answer()

    def deep_copy(self) -> Self:
        twin = copy.copy(self)
        twin._main = self._main and self._main.deep_copy()
        twin._lead = self._lead and self._lead.deep_copy()
        twin._answers = [answer.deep_copy() for answer in self._answers]
        twin._thought = self._thought and self._thought.deep_copy()
        return twin

    def consume_token(self, token: int) -> bool:
        # A step that was planned ahead asks for one more mask after EOS.
        self._has_ended = self._has_ended or token in self._eos_ids
        if self._has_ended or self._error:
            return not self._error
        before = self._matchers()
        self._main = self._main and _after(self._main, [token])
        self._lead = self._lead and _after(self._lead, [token])
        self._answers = [answer for answer in self._answers if _after(answer, [token])]
        self._note_errors(before)
        if self._answers and self._main and self._main.get_capture(CALL_CAPTURE) is not None:
            self._answers = []  # The parser will read a call, so it must not pass for an answer.
        if not self._matchers():
            self._error = self._error or _RULED_OUT
        self._begin_answer()
        if self._thought:
            self._thought.consume_token(token, self._main)
        return not self._error

    def compute_bitmask(self) -> bytes:
        return self._allowed().to_bytes(self._mask_bytes, "little")

    def compute_ff_tokens(self) -> list[int]:
        """The usual spelling of the text that must come next. The model may still spell it otherwise."""
        if self._has_ended or self._error:
            return []
        if self._thought and (forced := self._thought.forced_tokens()):
            return forced
        texts = {matcher.compute_ff_bytes() for matcher in self._matchers()}
        return self._tokenizer.tokenize_bytes(texts.pop()) if len(texts) == 1 else []

    def is_error(self) -> bool:
        return bool(self._error)

    def get_error(self) -> str:
        return self._error

    def _allowed(self) -> int:
        """The mask, as an integer with a bit for each token."""
        if self._has_ended or self._error:
            return self._eos_mask
        if self._thought and (forced := self._thought.forced_tokens()):
            return 1 << forced[0]

        # Free text matches any bytes, and so the spelling of EOS too. It is let through only at a real end.
        allowed = _union([self._main, self._lead]) & ~self._eos_mask
        may_end = self._thought.may_end() if self._thought else None
        if may_end is None:
            may_end = self._main is not None and self._main.is_accepting()
        if may_end:
            allowed |= self._eos_mask
        allowed |= _union(self._answers)
        self._note_errors(self._matchers())
        return allowed

    def _matchers(self) -> list[LLMatcher]:
        return [matcher for matcher in (self._main, self._lead, *self._answers) if matcher]

    def _begin_answer(self) -> None:
        if self._fresh_answer and self._lead and self._lead.is_accepting():
            self._answers.append(self._fresh_answer.deep_copy())

    def _note_errors(self, matchers: list[LLMatcher]) -> None:
        for matcher in matchers:
            if matcher.is_error():
                self._error = matcher.get_error() or "llguidance gave no reason"


def _may_end_a_call(text: bytes) -> bool:
    """White space alone may, since what came before it is no longer known."""
    text = text.rstrip(b" \t\r\n,;[")
    return not text or text.endswith(_CALL_ENDINGS)


def _union(matchers: Iterable[LLMatcher | None]) -> int:
    """The tokens that any of them allows."""
    masks = (int.from_bytes(matcher.compute_bitmask(), "little") for matcher in matchers if matcher)
    return functools.reduce(operator.or_, masks, 0)


def _after(matcher: LLMatcher, tokens: list[int]) -> LLMatcher | None:
    """The same matcher once it has consumed the tokens, or None if its grammar rules them out."""
    return matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None
