"""What there is to know about how a model writes a reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ringmill.chat.cursor import Cursor, Reading
from ringmill.chat.lark import Rules, either, literal
from ringmill.chat.parts import PartWriter
from ringmill.chat.tools import Tool
from ringmill.inputs.schemas import Schema


class Thought(NamedTuple):
    """The markers around a thought."""

    opener: str
    closer: str
    after_closer: str = ""  # what the model always writes next
    may_recur: bool = False  # A thought may come anywhere in a reply, and not only at its start.
    padding: str = "\n"  # what the model writes between the markers and the text

    @property
    def ending(self) -> str:
        """The closer with its white space. After the closer alone, a model goes on with its sentence."""
        return self.padding + self.closer + self.after_closer + 2 * self.padding

    def write(self, text: str) -> str:
        return self.opener + self.padding + text + self.ending


class Calls(NamedTuple):
    """The calls that a grammar allows."""

    strict: dict[str, str]  # the rule for each tool's arguments, by the tool's name
    loose: list[str]  # the names of the other tools
    any_arguments: str  # the rule for theirs
    are_announced: bool = True  # If they are not, text that only looks like a call may come instead.

    def named(self, spell: Callable[[str], str]) -> Iterator[tuple[str, str]]:
        """Pairs of a terminal for the spelled names of some tools, and the rule for their arguments."""
        for name, arguments in self.strict.items():
            yield literal(spell(name)), arguments
        if self.loose:
            yield either(*(literal(spell(name)) for name in self.loose)), self.any_arguments


class CallSyntax(ABC):
    """How one call is spelled, without the markers around it."""

    @abstractmethod
    def read(self, cursor: Cursor, tools: Mapping[str, Tool], out: PartWriter) -> Reading[bool]:
        """Read a call of one of the tools. If there is none here, write nothing and return False."""

    @abstractmethod
    def call_rule(self, rules: Rules, separator: str, calls: Calls) -> str:
        """Lark for one call, with `separator` before it.

        A name must be a lexeme of plain text. With white space in each, hundreds of them are too much to lex.
        """

    @abstractmethod
    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        """Lark for arguments that match the schema."""

    @abstractmethod
    def write(self, name: str, arguments: Any) -> str:
        """A call as the model would have written it, for a template that does not show calls."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A reply's calls stand between an opener and the closer, one or several at a time."""

    syntaxes: tuple[CallSyntax, ...]  # They spell arguments alike. The first is the one that is written.
    openers: tuple[str, ...]  # The first is the one that is written.
    closer: str = ""
    inner_markers: tuple[str, ...] = ()  # those that `write` does not show
    lists_calls: bool = False  # Calls may stand in brackets, with commas between them.
    has_bare_calls: bool = False  # At the start of a reply, calls need no opener.
    call_ends_turn: bool = False
    # What is written between the opener and the closer, with {} for a call. "[{}]" holds all the calls.
    layout: str = "{}"

    thought: Thought | None = None  # if the dialect has markers of its own
    expects_thoughts: bool = False  # Many vocabularies have markers that their models never learned to use.
    answer_openers: tuple[str, ...] = ()  # The model writes one of them before text for the user.
    silent: tuple[str, ...] = ()  # markers that are no part of the content
    stops: tuple[str, ...] = ()  # tokens that end a turn, though a model's files may not list them as EOS

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """`calls` are pairs of a name and arguments."""
        written = [self.syntaxes[0].write(name, arguments) for name, arguments in calls]
        if self.layout.startswith("["):
            written = [", ".join(written)]
        opener = "" if self.has_bare_calls else self.openers[0]
        return "\n".join(opener + self.layout.format(each) + self.closer for each in written)
