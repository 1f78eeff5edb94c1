"""Incremental detokenization: turns output tokens into pieces of reasoning, answer and tool calls.

Tokens are read strictly one at a time, so nothing here can depend on how the engine grouped them.
"""

import codecs
import itertools
from collections.abc import Iterable, Sequence
from typing import Literal

from ninfer.chat.events import LEAST_LOGPROB, CallEnd, CallStart, Candidate, Piece, Reasoning, Text, TokenLogprob
from ninfer.chat.markup import MarkupParser
from ninfer.chat.settings import Settings
from ninfer.chat.stops import StopStrings
from ninfer.chat.tokenizer import Tokenizer
from ninfer.messages import Logprob


class OutputReader:
    """Reads one reply. It decodes whole characters, parses the markup, and cuts each part at its stop strings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: MarkupParser,
        settings: Settings,
        stop_tokens: frozenset[int],
        starts_text: bool = True,
    ) -> None:
        """`starts_text` is False where the output continues some text, and a leading space is therefore meant."""
        self.token_ids: list[int] = []  # ends with the token that completed a stop string, if one did
        self.reasoning_tokens = 0
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._parser = parser
        self._raw = settings.raw_output
        self._stop_tokens = stop_tokens
        self._end_of_turn = stop_tokens.difference(settings.stop_token_id)
        self._drops_first_space = starts_text and not (tokenizer.byte_level or parser.constrained)
        self._answer_stops = StopStrings(settings.stop)
        self._reasoning_stops = StopStrings(settings.reasoning_stop)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held_token: int | None = None

    def feed(self, token_ids: Iterable[int], logprobs: Sequence[Logprob] = ()) -> list[Piece | TokenLogprob]:
        """Returns the pieces that these tokens complete. Tokens after a stop string are ignored."""
        events: list[Piece | TokenLogprob] = []
        for index, token_id in enumerate(token_ids):
            events += self._release_held_token()
            if self.stop_string is not None:
                break
            self.token_ids.append(token_id)
            pieces = []
            if token_id in self._stop_tokens and not self._raw:
                self._held_token = token_id  # not part of the text if the reply does end here
            else:
                pieces = self._read(token_id)
            if logprobs:
                top = tuple(self._candidate(*each) for each in logprobs[index].top)
                token = self._candidate(token_id, logprobs[index].logprob)
                events.append(TokenLogprob(token, top, self._part(token_id, pieces)))
            events += pieces
        return events

    def finish(self, stopped: bool) -> list[Piece]:
        """Returns everything that was held back. A character left incomplete becomes U+FFFD."""
        if self._held_token is not None:
            self.reasoning_tokens += self._parser.thinking
        if self.stop_string is not None:
            return []
        if self._held_token is not None and self._held_token not in self._tokenizer.controls:
            stopped &= self._held_token in self._end_of_turn  # a word that the request stops at may lie in a value
        rest = self._characters.decode(b"", final=True)
        pieces = self._cut([*self._parser.text(rest), *self._parser.finish(stopped)])
        return self._shown(rest, pieces + self._flush_stops())

    def holds_call(self, token_ids: Sequence[int]) -> bool:
        """Whether a turn of these tokens has a whole call. It reads them in bulk, and uses the reader up."""
        pieces: list[Piece] = []
        for control, run in itertools.groupby(token_ids, self._tokenizer.controls.get):
            if control:
                pieces += [piece for _ in run for piece in self._parser.control(control.text, control.special)]
            else:
                pieces += self._parser.text(b"".join(map(self._tokenizer.token_bytes, run)).decode(errors="replace"))
        return any(isinstance(piece, CallEnd) for piece in [*pieces, *self._parser.finish(stopped=True)])

    def _release_held_token(self) -> list[Piece]:
        """More tokens follow, so the held one was inserted by the engine and ended nothing."""
        token_id, self._held_token = self._held_token, None
        return [] if token_id is None else self._read(token_id)

    def _read(self, token_id: int) -> list[Piece]:
        was_thinking = self._parser.thinking
        if control := self._tokenizer.controls.get(token_id):
            text = self._characters.decode(b"", final=True)
            pieces = [*self._parser.text(text), *self._parser.control(control.text, control.special)]
            text += control.text
        else:
            data = self._tokenizer.token_bytes(token_id)
            if len(self.token_ids) == 1 and self._drops_first_space:
                data = data.removeprefix(b" ")  # SentencePiece starts every text with a space
            text = self._characters.decode(data)
            pieces = self._parser.text(text)
        self.reasoning_tokens += was_thinking or self._parser.thinking
        pieces = self._cut(pieces)
        if was_thinking and not self._parser.thinking:
            pieces.append(Reasoning(self._reasoning_stops.flush()))
        return self._shown(text, pieces)

    def _cut(self, pieces: list[Piece]) -> list[Piece]:
        """Stop strings match neither inside a call nor across one."""
        kept: list[Piece] = []
        for piece in pieces:
            if self.stop_string is not None:
                break
            if isinstance(piece, Reasoning | Text):
                stops = self._reasoning_stops if isinstance(piece, Reasoning) else self._answer_stops
                if isinstance(piece, Text):
                    kept.append(Reasoning(self._reasoning_stops.flush()))
                kept.append(type(piece)(stops.feed(piece.text)))
                self.stop_string = stops.matched
            else:
                kept += [*self._flush_stops(), piece] if isinstance(piece, CallStart) else [piece]
        return kept

    def _flush_stops(self) -> list[Piece]:
        return [Reasoning(self._reasoning_stops.flush()), Text(self._answer_stops.flush())]

    def _shown(self, raw_text: str, pieces: list[Piece]) -> list[Piece]:
        pieces = [Text(raw_text)] if self._raw else pieces
        return [piece for piece in pieces if not isinstance(piece, Reasoning | Text) or piece.text]

    def _candidate(self, token_id: int, logprob: float) -> Candidate:
        return Candidate(
            token_id, self._tokenizer.token_bytes(token_id), logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
        )

    def _part(self, token_id: int, pieces: list[Piece]) -> Literal["reasoning", "text", "markup"]:
        """Says which part of the reply the token that was just read belongs to."""
        if self._raw or any(isinstance(piece, Text) for piece in pieces):
            return "text"
        if self._held_token is not None or token_id in self._tokenizer.controls or self._parser.in_markup:
            return "markup"
        return "reasoning" if self._parser.thinking else "text"
