"""Translates a string schema's `pattern` and `format` into regexes that match the whole of a bare value."""

import re
from collections.abc import Collection, Iterator

_ANY = "(?s:.*)"
_PIECE = re.compile(r"(?s)\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?[a-z]*:|\(\?P?<\w+>|.")
_FLAGS = re.compile(r"\(\?[isu]+\)")
_ASCII_CLASSES = {r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}  # as in JavaScript, whose regexes schemas hold

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([Zz]|[-+]{_CLOCK})"
_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[[:alnum:]]([-[:alnum:]]{0,61}[[:alnum:]])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[-[:alnum:]!#$%&'*+/=?^_`{|}~]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[[:xdigit:]]{1,4}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN})",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))]),
    "uuid": "[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}",
    "uri": r"[[:alpha:]][-+.[:alnum:]]*:([-[:alnum:]._~!$&'()*+,;=:@/?#\[\]]|%[[:xdigit:]]{2})*",
}


def whole_match(pattern: str) -> str | None:
    """Returns an anchor-free regex for the texts that contain `pattern`, or None if it has an anchor in its middle."""
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    pattern = re.sub(r"(?s)\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), pattern[len(flags) :])
    pieces = _PIECE.findall(pattern)
    regex = _unanchored(pieces, _ANY, _ANY) if sum(piece[0] == "(" for piece in pieces) < 200 else None
    return regex and f"({flags}{regex})"


def line_without(prefixes: Collection[str]) -> str:
    """Returns a regex for a line that starts with none of `prefixes`, which must hold no metacharacters.

    llguidance's own negation is too slow here: it searches every remaining length to see that a prefix is a dead end.
    """
    firsts = sorted({prefix[0] for prefix in prefixes})
    rests = {first: [prefix[1:] for prefix in prefixes if prefix[0] == first] for first in firsts}
    further = [first + line_without(rest) for first, rest in rests.items() if all(rest)]
    return "(" + "|".join([rf"[^{''.join(firsts)}\n][^\n]*", *further]) + ")?"


def _unanchored(pieces: list[str], before: str, after: str) -> str | None:
    """Removes the anchors. `before` and `after` are regexes for what may lie around a match that has none."""
    regexes: list[str | None] = []
    for branch in _branches(pieces):
        head, tail = before, after
        if branch[:1] in (["^"], [r"\A"]):
            head, branch = "", branch[1:]
        if branch[-1:] in (["$"], [r"\z"]):
            tail, branch = "", branch[:-1]
        if not {"^", "$", r"\A", r"\z"}.intersection(branch):
            regexes.append(f"{head}({''.join(branch)}){tail}")
        elif branch[0] in ("(", "(?:") and all(list(_depths(branch))[:-1]):  # all of it is one group
            regexes.append(_unanchored(branch[1:-1], head, tail))
        else:
            return None
    return None if None in regexes else "|".join(map(str, regexes))


def _branches(pieces: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for piece, depth in zip(pieces, _depths(pieces), strict=True):
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches


def _depths(pieces: list[str]) -> Iterator[int]:
    """Yields how many groups are open after each piece."""
    depth = 0
    for piece in pieces:
        depth += (piece[0] == "(") - (piece == ")")
        yield depth
