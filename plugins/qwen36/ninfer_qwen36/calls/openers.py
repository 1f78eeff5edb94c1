"""Recognises the tag that opens a parameter, in each of the ways that a model misspells it."""

import re
from collections.abc import Collection

import attrs

from ninfer_qwen36.calls.source import Reading, Source
from ninfer_qwen36.calls.tags import MAX_TAG_CHARACTERS, PARAMETER_START, Kind, Tag

_BARE_OPENER = re.compile(r"parameter=([\w.-]+)>")  # its "<" is missing
_LINE_OR_TAG_END, _KEY_END = re.compile(r"[>\s]"), re.compile(r"[^\w.-]")
# A key among scraps, as in `parameter=path`, `path]` or `path type="string"`.
_KEY_AMONG_SCRAPS = re.compile(r"""(?:parameter=|name=["']?)?([\w.-]+)["']?(?: +[\w-]+=["']\w*["']?)*[\])}/]?""")
_SEPARATOR = re.compile("=|: ?| ")


@attrs.frozen
class Keys:
    """The parameter names of the call that is being read."""

    tool: str
    declared: Collection[str]
    given: Collection[str]  # so far in this call

    def names(self, tag: Tag) -> bool:
        """Whether the tag is named after the tool or one of its parameters."""
        return tag.name == self.tool or tag.name in self.declared

    def awaits(self, key: str) -> bool:
        return key not in self.given and (key in self.declared or not self.declared)


def parameter_opener(source: Source, at: int, keys: Keys) -> Reading[Tag | None]:
    """Returns the opener at `at`, in any spelling, including those that count only where a parameter is expected."""
    if (yield from source.has(at, "parameter=")):
        end = yield from source.find(_LINE_OR_TAG_END, at)
        bare = _BARE_OPENER.match(source.text, at, end + 1)
        return bare and Tag(Kind.PARAMETER, False, bare[1], False, at, bare.end())
    tag = yield from source.tag(at)
    if not (tag and tag.name in keys.declared) and (run_on := (yield from _run_on_opener(source, at, tag, keys))):
        return run_on
    if tag and (yield from is_slashed_opener(source, tag, keys)):
        return attrs.evolve(tag, closes=False)
    if tag and tag.opens(Kind.OTHER) and tag.name in keys.declared:
        return attrs.evolve(tag, kind=Kind.PARAMETER)
    if tag and tag.kind is Kind.PARAMETER and not (tag.closes or tag.name):  # <parameter>KEY>
        end = yield from source.find(_LINE_OR_TAG_END, tag.end)
        if (key := source.text[tag.end : end]) in keys.declared:
            return attrs.evolve(tag, name=key, end=end + source.text.startswith(">", end))
    return tag if tag and tag.opens(Kind.PARAMETER) else None


def is_slashed_opener(source: Source, tag: Tag, keys: Keys) -> Reading[bool]:
    """Whether this is an opener with a closer's slash, such as `</parameter=path>` before the value of `path`."""
    is_named = tag.closes and tag.kind is Kind.PARAMETER and tag.name in keys.declared and keys.awaits(tag.name)
    return is_named and not (yield from source.markup_follows(tag.end))


def value_in_opener(source: Source, opener: Tag) -> Reading[tuple[str, int] | None]:
    """Returns the value and the end of a tag that holds both key and value, such as `<parameter=path="a">`."""
    tag = yield from source.tag(opener.start)
    if not (tag and tag.exact and tag.end > opener.end and (yield from source.markup_follows(tag.end))):
        return None
    text = source.text[opener.end : tag.end - 1]
    is_quoted = len(text) > 1 and text[0] in "\"'" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if is_quoted else text, tag.end


def _run_on_opener(source: Source, at: int, tag: Tag | None, keys: Keys) -> Reading[Tag | None]:
    """Returns an opener whose key runs on into attributes, or into its value, as in `<parameter=path=a`."""
    if tag and tag.opens(Kind.PARAMETER) and (yield from source.peek(tag.end)) == "\n":
        if (found := _KEY_AMONG_SCRAPS.fullmatch(tag.name)) and found[1] in keys.declared:
            return attrs.evolve(tag, name=found[1], exact=False)
        if source.text[tag.end - 1] == ">" and not (yield from source.markup_follows(tag.end)):
            return None  # a well-formed parameter with an odd key
    if not (yield from source.has(at, PARAMETER_START)):
        return None
    start = at + len(PARAMETER_START)
    end = yield from source.find(_KEY_END, start, at + MAX_TAG_CHARACTERS)
    key, separator = source.text[start:end], _SEPARATOR.match((yield from source.peek(end, 2)))
    if not (key and separator and (key in keys.declared or (separator[0] == "=" and not (tag and tag.name == key)))):
        return None
    return Tag(Kind.PARAMETER, False, key, False, at, end + separator.end())
