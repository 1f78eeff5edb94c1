"""Makes sure that reasoning leads to an answer: it detects repetition loops, and an EOS inside the reasoning."""

import codecs
import re
from collections import Counter
from collections.abc import Callable, Sequence

from ninfer.chat.markup import AFTER_THINKING, ThinkingMarkup
from ninfer.chat.output import OutputReader
from ninfer.chat.tokenizer import Tokenizer

LOOP_CHECK_TOKENS = 512
_WINDOW_WORDS, _RUN_WORDS, _REPEATS = 2000, 12, 3
# Chinese and Japanese have no spaces, so each character is a word. Any other run is cut every 24 characters.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]{1,24}")


def is_loop(words: Sequence[str]) -> bool:
    """Whether at least a quarter of a full window's words lie in 12-word n-grams that occur three times or more."""
    runs = list(zip(*(words[offset:] for offset in range(_RUN_WORDS)), strict=False))
    counts = Counter(runs)
    covered = covered_until = 0
    for start, run in enumerate(runs):
        if counts[run] >= _REPEATS:
            covered += start + _RUN_WORDS - max(start, covered_until)
            covered_until = start + _RUN_WORDS
    return covered >= _WINDOW_WORDS // 4


class ThinkingSupervisor:
    """The engine's `Supervisor` for a reply that starts inside its reasoning."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        markup: ThinkingMarkup,
        on_loop: str,
        end_of_turn: frozenset[int],
        new_reader: Callable[[], OutputReader],
    ) -> None:
        """`on_loop` is off, stop or conclude. `new_reader` makes a reader like the one that the reply has."""
        self.end_token = tokenizer.control_ids[markup.end]
        self.interval = None if on_loop == "off" else LOOP_CHECK_TOKENS
        self._conclusion = tuple(tokenizer.encode_prompt(markup.closing)) if on_loop == "conclude" else None
        self._plain_end = tuple(tokenizer.encode_prompt(f"\n{markup.end}{AFTER_THINKING}"))
        self._tokenizer = tokenizer
        self._end_of_turn = end_of_turn
        self._new_reader = new_reader
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._words: list[str] = []
        self._tokens_read = 0

    def review(self, output: Sequence[int]) -> tuple[int, ...] | None:
        text = self._characters.decode(b"".join(map(self._tokenizer.token_bytes, output[self._tokens_read :])))
        self._tokens_read = len(output)
        if self._words and text[:1].strip():  # the last check fell inside a word
            text = self._words.pop() + text
        self._words = (self._words + _WORD.findall(text))[-_WINDOW_WORDS:]
        return self._conclusion if is_loop(self._words) else ()

    def replace_stop(self, output: Sequence[int]) -> tuple[int, ...]:
        if output[-1] not in self._end_of_turn:
            return ()
        # A model that has written a whole call means it.
        return () if self._new_reader().holds_call(output[:-1]) else self._plain_end
