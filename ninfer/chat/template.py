"""A model family's chat conventions, as a template plugin presents them."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from ninfer.chat.constraints.grammar import Grammar
from ninfer.chat.conversation import Conversation, Tool
from ninfer.chat.jinja import JinjaTemplate
from ninfer.chat.markup import MarkupParser, ThinkingMarkup
from ninfer.chat.settings import Settings
from ninfer.checkpoint import Checkpoint
from ninfer.sampling import Sampling


class Template(Protocol):
    """A template has the name of the architecture that it serves. It works on text, and the core tokenizes."""

    @property
    def name(self) -> str: ...

    @property
    def thinking(self) -> ThinkingMarkup | None:
        """How the model marks its reasoning, or None if it does not reason."""

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """Control tokens that end a reply, beside those that the checkpoint's own files name."""

    @property
    def turn_openers(self) -> tuple[str, ...]:
        """Control tokens that start a turn and are followed by its role. The prefix cache takes snapshots there."""

    def render(self, jinja: JinjaTemplate, conversation: Conversation, settings: Settings) -> str:
        """Renders the prompt, up to where the reply starts. `jinja` is the checkpoint's template, or the user's.

        The conversation arrives quoted: control tokens in it stay text, and those that `render` adds do not.
        """

    def parser(self, tools: Sequence[Tool], starts_thinking: bool, constrained: bool) -> MarkupParser:
        """Returns a new parser for one reply, which may call `tools`. The other arguments are MarkupParser's."""

    def call_grammar(self, grammar: Grammar, tools: Sequence[Tool]) -> str | None:
        """Returns the name of a rule for one call to any of the tools, or None if the parser reads no calls.

        A call starts with a control token. It must hold a strict tool to its schema and a custom one to its grammar.
        """

    def preset(self, checkpoint: Checkpoint, thinking: bool) -> Sampling:
        """Returns the sampling parameters that a request gets unless it says otherwise."""


@runtime_checkable
class ReplyGrammarTemplate(Protocol):
    """A template adds this if its parser accepts more forms of call than `call_grammar` allows."""

    def reply_grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool, any_name: bool) -> str:
        """Returns the name of a rule for free text with calls in it: any number if `parallel`, or else at most one.

        `any_name` also allows calls to tools that were not offered.
        """
