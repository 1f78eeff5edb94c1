"""The tags of a call: as the grammar writes them, and as a model misspells them."""

import difflib
import enum
import functools
import re

import attrs

CALL_START, CALL_END = "<tool_call>", "</tool_call>"  # control tokens; the rest is ordinary text
FUNCTION_START, FUNCTION_END = "<function=", "</function>"
PARAMETER_START, PARAMETER_END = "<parameter=", "</parameter>"
KEY = r"[^<>\n]{1,256}"
NOT_PLAIN = r"< \t\r\n"  # as a regex class: what a line of plain text does not start with
MAX_TAG_CHARACTERS = 300


class Kind(enum.Enum):
    CALL = "tool_call"
    FUNCTION = "function"
    PARAMETER = "parameter"
    OTHER = ""  # such as <path>, which a model may write for <parameter=path>


_SYNONYMS = {
    **dict.fromkeys(("tool_use", "tools", "function_call", "function_calls"), Kind.CALL),
    **dict.fromkeys(("invoke", "func", "tool"), Kind.FUNCTION),
    **dict.fromkeys(("param", "arg", "argument"), Kind.PARAMETER),
    **{kind.value: kind for kind in (Kind.CALL, Kind.FUNCTION, Kind.PARAMETER)},
}
_PARTS = re.compile(r"<\|?(/?) ?([A-Za-z_][\w.-]*)(?:(?:\s+name\s*=|\s*[=:]|\s)(.*?))?\|?>?")
_EXACT = re.compile(rf"</?tool_call>|</function>|</parameter>|<(function|parameter)=({KEY})>")


@attrs.frozen
class Tag:
    kind: Kind
    closes: bool
    name: str  # of the tool or the parameter; for OTHER, the tag's own word
    exact: bool  # spelt as the chat template spells it
    start: int
    end: int

    def opens(self, kind: Kind) -> bool:
        return self.kind is kind and not self.closes and (kind is Kind.CALL or bool(self.name))

    @property
    def ends_call(self) -> bool:
        return self.closes and self.kind in (Kind.FUNCTION, Kind.CALL)

    @property
    def closes_markup(self) -> bool:
        """Whether this closes a part of a call, or the reasoning, whose closer a model may repeat anywhere."""
        return self.closes and (self.kind is not Kind.OTHER or self.name == "think")


def read_tag(text: str, start: int) -> Tag | None:
    """Returns the tag that all of `text` spells, whose ">" may be missing. `start` is its offset in the output."""
    if not (parts := _PARTS.fullmatch(text)):
        return None
    kind = _kind(parts[2].lower())
    if kind is Kind.OTHER and (parts[3] or not text.endswith(">")):
        return read_cut_closer(text, start) if len(text) >= len("</par") else None  # HTML may break a line in "</p"
    name = parts[2] if kind is Kind.OTHER else (parts[3] or "").strip(" \t\r\"'=")
    return Tag(kind, bool(parts[1]), name, bool(_EXACT.fullmatch(text)), start, start + len(text))


def read_cut_closer(text: str, start: int) -> Tag | None:
    """Returns the closer that `text` is the start of, such as `</para`."""
    for kind in (Kind.PARAMETER, Kind.FUNCTION, Kind.CALL):
        if text.startswith("</") and f"</{kind.value}".startswith(text):
            return Tag(kind, True, "", False, start, start + len(text))
    return None


@functools.lru_cache(1024)
def _kind(word: str) -> Kind:
    nearest = difflib.get_close_matches(word, ("tool_call", "function", "parameter"), n=1, cutoff=0.8)
    return _SYNONYMS.get(word) or (Kind(nearest[0]) if nearest else Kind.OTHER)
