"""Puts a history in the form that a chat template expects. `InputProcessor` does this for every front end."""

import itertools
import re
from collections.abc import Iterable, Sequence

import attrs

from ninfer.chat.arguments import as_text
from ninfer.chat.conversation import Message, Notice, Part

_NO_RESULT = Notice("[This call returned no result.]", "a tool call has no result")
_NO_CALL = Notice("[This result belongs to none of the calls above.]\n", "a tool result has no call")
_LATE = Notice("[A tool's result has arrived, and is shown after its call.]", "a tool result came after a later turn")
_PICTURE = re.compile(r"(?i)image|picture|screenshot|\.(png|jpe?g|gif|webp|bmp|pdf)\b")


@attrs.define
class _Exchange:
    """An assistant turn, the results of each of its calls, and the other messages before the next assistant turn."""

    turn: Message | None  # None before the first
    results: list[list[Message]]
    others: list[Message] = attrs.field(factory=list)

    def messages(self) -> list[Message]:
        if not (self.turn and (calls := self.turn.tool_calls)):
            return [self.turn, *self.others] if self.turn else self.others
        # Calls and results without ids pair up in order, after those that have one.
        waiting = [index for index, found in enumerate(self.results) if not found][::-1]
        others = []
        for message in self.others:
            if message.role != "tool":
                others.append(message)
            elif waiting and not (message.tool_call_id and calls[waiting[-1]].id):
                self.results[waiting.pop()].append(message)
            else:
                others.append(message.with_parts([_NO_CALL, *message.parts]))
        answers = [
            _merge(_without_repeats(found)) if found else Message.of("tool", [_NO_RESULT], call.id)
            for call, found in zip(calls, self.results, strict=True)
        ]
        return [self.turn, *answers, *others]


def pair_results(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Pairs tool results with their calls by id, since a prompt shows no ids and pairs them by position alone.

    Each call is followed by exactly one result: several are joined, and a notice stands in for none. An id refers to
    the latest turn that used it. A result without a call stays after those that have one.
    """
    exchanges = [_Exchange(None, [])]
    by_id: dict[str | None, list[list[Message]]] = {}  # the result lists of the calls with this id, the next one last
    for message in messages:
        if message.role == "assistant":
            exchanges.append(_Exchange(message, [[] for _ in message.tool_calls]))
            own: dict[str | None, list[list[Message]]] = {}
            for call, results in zip(message.tool_calls[::-1], exchanges[-1].results[::-1], strict=True):
                own.setdefault(call.id, []).append(results)
            by_id |= own
        elif message.role == "tool" and message.tool_call_id and (places := by_id.get(message.tool_call_id)):
            (places.pop() if len(places) > 1 else places[0]).append(message)
        else:
            exchanges[-1].others.append(message)
    paired = [message for exchange in exchanges for message in exchange.messages()]
    if paired and paired[-1].role == "assistant" and messages[-1].role == "tool":
        paired.append(Message.of("user", [_LATE]))
    return tuple(paired)


def excuse_old_media(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Makes all media optional except those of a final user message, whose author can still take them out.

    System messages after it do not count, since Claude Code ends its requests with one. A message that forwards a
    tool's picture has no such author.
    """
    spoken = [index for index, message in enumerate(messages) if message.role not in ("system", "developer")]
    newest = spoken[-1] if spoken and messages[spoken[-1]].role == "user" else None
    has_media = newest is not None and not all(isinstance(part, str) for part in messages[newest].parts)
    if has_media and _follows_picture_tool(messages[index] for index in reversed(spoken[:-1])):
        newest = None
    return tuple(message if index == newest else _excused(message) for index, message in enumerate(messages))


def _follows_picture_tool(earlier: Iterable[Message]) -> bool:
    """Whether these messages, the latest first, start with a tool round that speaks of a picture.

    Chat Completions has no images in tool results, so agents send them on in a user message that nothing else marks.
    """
    texts: list[str] = []
    for message in earlier:
        texts += [as_text([call.name, call.arguments]) for call in message.tool_calls]
        if message.role != "tool":
            break
        texts += [part for part in message.parts if isinstance(part, str)]
    return any(map(_PICTURE.search, texts))


def merge_neighbours(messages: Iterable[Message], roles: Sequence[str]) -> list[Message]:
    """Makes one turn of each run of messages that have the same one of these roles."""
    merged: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        merged += [_merge(run)] if role in roles else run
    return merged


def _merge(run: Sequence[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    run = [*map(_excused, run[:-1]), run[-1]]
    parts: list[Part] = [part for each in run if any(each.parts) for part in ("\n\n", *each.parts)][1:]
    return attrs.evolve(
        run[0].with_parts(parts),
        reasoning="\n\n".join(each.reasoning for each in run if each.reasoning) or None,
        tool_calls=tuple(call for each in run for call in each.tool_calls),
        notices=tuple(entry for each in run for entry in each.notices),
    )


def _without_repeats(results: Sequence[Message]) -> list[Message]:
    return list({each.parts: each for each in results}.values())


def _excused(message: Message) -> Message:
    return message.map_attachments(lambda attachment: attrs.evolve(attachment, optional=True))
