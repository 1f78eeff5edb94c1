"""An incremental JSON validator, so that a value can be streamed before it is complete."""

import json
import re

_MAX_DEPTH = 200  # Python's own parser, which clients use too, gives up not far beyond
_STRING_BODY = re.compile(r'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*')
_OPEN_ESCAPE = re.compile(r"(\\(u[0-9a-fA-F]{0,3})?)?")
_LEXEME = re.compile(r"[ \t\r\n]+|[-+.\w]+|.", re.DOTALL | re.ASCII)
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

# For each thing that may be expected next, this is the shortest text that would complete the JSON there.
_FILLERS = {"value": "null", "first value": "", "key": '"": null', "first key": "", "colon": ": null", "comma": ""}


class JsonPrefix:
    """Reads one value. All that `feed` has returned, followed by `closing()`, is always valid JSON."""

    def __init__(self, repairs: bool) -> None:
        """`repairs` mends raw control characters, unknown escapes, trailing commas and Python's words on the way."""
        self._repairs = repairs
        self._sound: list[str] = []
        self._broken = False
        self._held = ""
        self._expected = "value"
        self._in_string = False
        self._closers: list[str] = []

    @property
    def whole(self) -> bool:
        """Whether the value is complete. A number or a word is only read once something follows it."""
        return self.lacks_only_brackets and not self._closers

    @property
    def lacks_only_brackets(self) -> bool:
        return not (self._broken or self._held or self._in_string) and self._expected == "comma"

    def feed(self, text: str) -> str:
        """Returns the text that is now known to be valid. After a syntax error it never returns any more."""
        if self._broken:
            return ""
        text, at = self._held + text, 0
        while at < len(text) and (end := self._read_string(text, at) if self._in_string else self._read(text, at)) > at:
            at = end
        self._held = text[at:]
        sound, self._sound = self._sound, []
        return "".join(sound)

    def closing(self) -> str:
        return '"' * self._in_string + _FILLERS[self._expected] + "".join(reversed(self._closers))

    def _read_string(self, text: str, at: int) -> int:
        end = _STRING_BODY.match(text, at).end()  # type: ignore[union-attr]
        self._in_string = not text.startswith('"', end)
        end += not self._in_string
        self._sound.append(text[at:end])
        if not self._in_string or _OPEN_ESCAPE.fullmatch(text, end):
            return end
        self._broken = not self._repairs
        if self._broken:
            return end
        if not text.startswith("\\'", end):
            self._sound.append(json.dumps(text[end])[1:-1])
        return end + 1

    def _read(self, text: str, at: int) -> int:
        lexeme = _LEXEME.match(text, at)[0]  # type: ignore[index]
        if self._repairs and lexeme == "," and self._closers:
            following = _NOT_SPACE.search(text, at + 1)
            if not following or following[0] == self._closers[-1]:
                return at + bool(following)
        if lexeme[0] in " \t\r\n":
            self._sound.append(lexeme)
            return at + len(lexeme)
        if at + len(lexeme) == len(text) and lexeme not in '[]{}:,"':
            return at
        mended = _PYTHON_WORDS.get(lexeme, lexeme) if self._repairs else lexeme
        self._broken = not self._accept(mended)
        if self._broken:
            return at
        self._sound.append(mended)
        return at + len(lexeme)

    def _accept(self, lexeme: str) -> bool:
        expected, closer = self._expected, self._closers[-1] if self._closers else None
        if lexeme == closer and expected in ("comma", "first value", "first key"):
            self._closers.pop()
            self._expected = "comma"
        elif lexeme == "," and expected == "comma" and closer:
            self._expected = "key" if closer == "}" else "value"
        elif lexeme == ":" and expected == "colon":
            self._expected = "value"
        elif lexeme == '"' and expected.endswith(("key", "value")):
            self._in_string, self._expected = True, "colon" if expected.endswith("key") else "comma"
        elif lexeme in ("{", "[") and expected.endswith("value") and len(self._closers) < _MAX_DEPTH:
            self._closers.append("}" if lexeme == "{" else "]")
            self._expected = "first key" if lexeme == "{" else "first value"
        elif _SCALAR.fullmatch(lexeme) and expected.endswith("value"):
            self._expected = "comma"
        else:
            return False
        return True
