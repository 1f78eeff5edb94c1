"""Seeded property tests: a call with damaged tags is read as the call that was meant, however its text is cut."""

import json
import random
import re

import pytest

from ninfer import Arguments, CallEnd, Text
from ninfer.chat.from_json import read_tool
from ninfer_qwen36.template import QwenTemplate

TYPES = {"path": "string", "content": "string", "line": "integer", "tags": "array", "force": "boolean"}
TOOLS = [
    read_tool({"name": "edit", "parameters": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}}),
    read_tool({"name": "ping"}),
]
VALUES = {
    "string": [
        "notes.txt",
        "two words",
        "if a < b:\n    return '你好'\n",
        "<div>\n<p>x</p>\n</div>",
        "```sh\nls\n```",
        "7",
    ],
    "integer": [0, -12],
    "array": [[], ["a", "b\nc"], [{"k": True, "n": None}]],
    "boolean": [True, False],
}
# What a model writes in place of each tag. {} is the tool's name or the key.
DAMAGE = {
    "<tool_call>": ["", "<tool_call", "<toolcall>", "<tool_calls>", "<tool_call>\n<tool_call>", "</tool_call>"],
    "<function={}>": ["<function={}", "function={}>", '<function="{}">', '<function name="{}">', "<funtion={}>"],
    "<parameter={}>": [
        "<parameter={}",
        "parameter={}>",
        '<parameter name="{}">',
        "<param={}>",
        "<paramter={}>",
        "<{}>",
    ],
    "</parameter>": ["", "</parameter", "</param>", "</parameters>", "</paramter>", "</{}>"],
    "</function>": ["", "</function", "</funtion>", "</invoke>", "</function>\n</function>"],
    "</tool_call>": ["", "</tool_call", "</toolcall>", "</tool_calls>", "</tool_call>\n</tool_call>"],
}
PREAMBLES = [
    "",
    "I will.",
    "Use `x` if a < b.",
    "```py\nx = 1\n```",
    "```py\nx = 1",
    "````md\n```py\nx\n```",
    "```\nx = 1```",
]


def some_call(rng):
    keys = rng.sample(list(TYPES), rng.randrange(1, 4))
    return ("ping", {}) if rng.random() < 0.1 else ("edit", {key: rng.choice(VALUES[TYPES[key]]) for key in keys})


def written(name, arguments, rng=None, faults=0):
    """The call as the template writes it, but for `faults` of its tags."""
    lines = [("<tool_call>", ""), ("<function={}>", name)]
    for key, value in arguments.items():
        spell = str if isinstance(value, str) else rng.choice([json.dumps, repr]) if rng else json.dumps
        lines += [("<parameter={}>", key), (None, spell(value)), ("</parameter>", key)]
    lines += [("</function>", ""), ("</tool_call>", "")]
    damaged = rng.sample([index for index, (tag, _) in enumerate(lines) if tag], faults) if faults else ()
    spelt = [(rng.choice(DAMAGE[tag]) if index in damaged else tag, text) for index, (tag, text) in enumerate(lines)]
    return "\n".join(text if tag is None else tag.format(text) for tag, text in spelt if tag != "")


def read(output, cut):
    """Returns the text and the calls. `cut` splits what lies between control tokens."""
    parser, pieces = QwenTemplate("qwen").parser(TOOLS, starts_thinking=False, constrained=False), []
    for index, part in enumerate(re.split("(</?tool_call>)", output)):
        for chunk in [part] if index % 2 else cut(part):
            pieces += parser.control(chunk, special=False) if index % 2 else parser.text(chunk)
    pieces += parser.finish(stopped=True)
    calls = [piece.call for piece in pieces if isinstance(piece, CallEnd)]
    streamed = "".join(piece.text for piece in pieces if isinstance(piece, Arguments))
    assert streamed == "".join(call.arguments for call in calls)
    text = "".join(piece.text for piece in pieces if isinstance(piece, Text))
    return text, [(call.name, json.loads(call.arguments)) for call in calls]


def check(rng, output, text, calls):
    """Whole, by characters, and in random tokens."""

    def tokens(part):
        cuts = [at for at in range(len(part)) if at == 0 or rng.random() < 0.3]
        return [part[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=False)]

    for cut in (lambda part: [part], list, tokens):
        assert read(output, cut) == (text, calls), output


def test_one_damaged_tag_in_each_call():
    rng = random.Random(1)
    for _ in range(600):
        preamble, calls = rng.choice(PREAMBLES), [some_call(rng) for _ in range(rng.randrange(1, 3))]
        output = "\n".join(written(*call, rng, 1) for call in calls)
        check(rng, f"{preamble}\n\n{output}".lstrip(), preamble, calls)


def test_several_damaged_tags_in_a_call():
    rng = random.Random(2)
    for _ in range(600):
        call = some_call(rng)
        output = written(*call, rng, rng.randrange(2, 4))
        # Left out, as ambiguous: a start or an end with no tag, and a key that may be part of a value.
        is_framed = output.startswith("<") and "</" in output.splitlines()[-1]
        if is_framed and not re.search(rf"(?m)^<({'|'.join(TYPES)})>|^parameter=", output):
            check(rng, output, "", [call])


def test_text_after_a_damaged_call_is_kept():
    rng = random.Random(3)
    for _ in range(300):
        call = some_call(rng)
        check(rng, f"So:\n\n{written(*call, rng, 1)}\n\nDone.", "So:\n\nDone.", [call])


def test_text_between_an_unclosed_call_and_the_next_is_kept():
    first = written("edit", {"line": 1}).removesuffix("</function>\n</tool_call>")
    check(random.Random(0), f"{first}Next:\n{written('ping', {})}", "Next:", [("edit", {"line": 1}), ("ping", {})])


def test_the_json_form():
    rng = random.Random(4)
    for _ in range(300):
        preamble, calls = rng.choice(PREAMBLES), [some_call(rng) for _ in range(rng.randrange(1, 3))]
        blocks = []
        for name, arguments in calls:
            entry = {
                "name": name,
                rng.choice(["arguments", "parameters"]): rng.choice([arguments, json.dumps(arguments)]),
            }
            body = rng.choice([json.dumps(entry), json.dumps(entry, indent=2), repr(entry), json.dumps(entry)[:-1]])
            blocks.append(
                rng.choice(["<tool_call>\n{}\n</tool_call>", "<tool_call>{}</tool_call>", "<tool_call>\n{}"]).format(
                    body
                )
            )
        check(rng, "\n".join([preamble, *blocks]).lstrip(), preamble, calls)


def test_a_tool_that_was_not_offered():
    rng = random.Random(5)
    for name in ("Edit", "mcp__files__read", "a.b-c"):
        arguments = {"path": "notes.txt", "line": 3}
        for output in (
            written(name, arguments),
            written(name, arguments).removeprefix("<tool_call>\n"),
            f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>",
        ):
            check(rng, output, "", [(name, arguments)])
    check(
        rng, written("read file", {}) + '<tool_call>{"name": "list"}</tool_call>', "", [("read file", {}), ("list", {})]
    )


def quoting_value(rng):
    """Text that mentions tags within its lines, or holds whole calls and parameters."""
    tag = rng.choice([*DAMAGE]).format("path")
    block = rng.choice([written(*some_call(rng)), "<parameter=path>\nx\n</parameter>"])
    lines = [
        f"grep '{tag}' a.txt",
        f"The tag `{tag}` is markup.",
        f"```\n{block}\n```",
        f"For example:\n{block}",
        block,
    ]
    return "\n".join(rng.choices([*lines, "plain"], k=rng.randrange(1, 4)))


def test_a_well_formed_call_that_quotes_markup_is_unchanged():
    rng = random.Random(6)
    for _ in range(400):
        calls = [some_call(rng) for _ in range(rng.randrange(2))]
        arguments = [("content", quoting_value(rng)), ("path", "a"), ("tags", [quoting_value(rng)])]
        calls.insert(rng.randrange(2), ("edit", dict(rng.sample(arguments, rng.randrange(1, 4)))))
        check(rng, "\n".join(written(*call) for call in calls), "", calls)


def test_markup_in_a_closed_code_block_is_text_and_a_call_after_it_is_a_call():
    rng = random.Random(7)
    for _ in range(400):
        fence = rng.choice(["````", "~~~", "```"])
        example = written(*some_call(rng), rng, rng.randrange(2))
        if fence in example:
            continue
        example = rng.choice([example, "\n".join(example.split("\n")[:2]), f"{example}\n{example}"])
        text = f"Like this:\n{fence}{rng.choice(['', 'xml'])}\n{example}\n{fence}{rng.choice(['', chr(10) + 'See?'])}"
        calls = [some_call(rng) for _ in range(rng.randrange(2))]
        check(rng, "\n\n".join([text, *(written(*call) for call in calls)]), text, calls)


def around(rng, key, parameter, value):
    """Returns a call in which `parameter` is the text for `key`, among sound parameters, and its arguments."""
    others = [each for each in rng.sample(list(TYPES), rng.randrange(3)) if each != key]
    arguments = {each: rng.choice(VALUES[TYPES[each]]) for each in others}
    blocks = [written("edit", {each: arguments[each]}).split("\n", 2)[2].rsplit("\n", 2)[0] for each in others]
    blocks.insert(rng.randrange(len(blocks) + 1), parameter)
    output = "\n".join(["<tool_call>", "<function=edit>", *blocks, "</function>", "</tool_call>"])
    return output, arguments | {key: value}


def check_parameter(form, strings, rounds=25):
    """Checks a parameter that is written as `form`, with values of every type, and with what may follow its call."""
    rng = random.Random(form)
    for _ in range(rounds):
        key = rng.choice(["path", "content", *TYPES])
        value = rng.choice(strings if TYPES[key] == "string" else VALUES[TYPES[key]])
        parameter = form.format(key=key, value=value if isinstance(value, str) else json.dumps(value))
        output, arguments = around(rng, key, parameter, value)
        after, text, calls = rng.choice([("", "", []), ("\nDone.", "Done.", []), (f"\n{PING}", "", [("ping", {})])])
        check(rng, output + after, text, [("edit", arguments), *calls])


PING = written("ping", {})
ONE_LINE = ["notes.txt", "two words", "7", "a=b"]


@pytest.mark.parametrize(
    "form",
    [
        "<parameter={key}>\n<parameter={key}>\n{value}\n</parameter>",
        "<parameter={key}>\n<parameter={key}>\n<parameter={key}>\n{value}\n</parameter>",
        "<parameter={key}><parameter={key}>\n{value}\n</parameter>",
        "<parameter={key}>\n{value}\n<parameter={key}>",
        "<parameter={key}>>\n{value}\n</parameter>",
        "<parameter={key}> \n{value}\n</parameter>",
        '<parameter={key} type="string">\n{value}\n</parameter>',
        '<parameter name="{key}" string="true">\n{value}\n</parameter>',
        "<parameter={key}>\n{value}\n</parameter>\n</{key}>",
        "<parameter={key}>\n{value}\n</parameter>\n</think>",
        "<parameter={key}>\n{value}\n</parameter>\n</function>",
        "<parameter={key}>\n{value}\n</think>",
        "<parameter={key}>\n{value}\n</para",
        "<parameter={key}>\n{value}\n</edit>",
        "<parameter={key}>\n{value}\n<parameter/>",
        "<parameter={key}>\n{value}\n<\\/parameter>",
        "<parameter=parameter={key}>\n{value}\n</parameter>",
        "<parameter={key}]\n{value}\n</parameter>",
        "</parameter={key}>\n{value}\n</parameter>",
    ],
)
def test_damage_around_any_value(form):
    check_parameter(form, VALUES["string"])


@pytest.mark.parametrize(
    "form",
    [
        "<parameter={key}>\n{value}\n</force>",
        "<parameter={key}={value}\n</parameter>",
        "<parameter={key}={value}</parameter>",
        "<parameter={key}={value}>\n</parameter>",
        "<parameter={key}={value}>",
        "<parameter={key}={value}",
        "<parameter={key}: {value}\n</parameter>",
        "<parameter={key} {value}\n</parameter>",
    ],
)
def test_damage_around_a_value_of_one_line(form):
    check_parameter(form, ONE_LINE)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ('<parameter=path="a b">', "a b"),
        ("<parameter=path=ls > out\n</parameter>", "ls > out"),
        ("<parameter=path=" + "a" * 400 + "\n</parameter>", "a" * 400),
    ],
)
def test_a_value_inside_its_opener(parameter, value):
    rng = random.Random(8)
    for _ in range(10):
        output, arguments = around(rng, "path", parameter, value)
        check(rng, output, "", [("edit", arguments)])


@pytest.mark.parametrize("between", ["<parameter=line>", "\n</parameter=line>"])
def test_a_closer_and_the_next_opener_written_as_one_tag(between):
    output = written("edit", {"path": "a.txt", "line": 1}).replace("\n</parameter>\n<parameter=line>", between)
    check(random.Random(12), output, "", [("edit", {"path": "a.txt", "line": 1})])


def test_a_turn_that_ends_inside_a_closer():
    rng, closers = random.Random(10), "\n</parameter>\n</function>\n</tool_call>"
    for value in (*VALUES["string"], -12, ["a"]):
        key = {str: "content", int: "line", list: "tags"}[type(value)]
        start = written("edit", {key: value}).removesuffix(closers)
        for length in range(1, len(closers)):
            if length < len("\n</") or not closers[:length].endswith("<"):  # after a closer, a lone "<" is prose
                check(rng, start + closers[:length], "", [("edit", {key: value})])


@pytest.mark.parametrize(
    "value",
    [
        "<parameter=content>\nx\n</parameter>",
        "<parameter=content> opens it",
        "<content>\nx\n</content>",
        '<content type="a">x</content>',
        "<think>\nx\n</think>",
        "<function=f>\n</function>",
        "End it with:\n</content>",
        "End it with:\n</think>",
        "Start it with:\n<parameter=extra>\nx",
        "one\ntwo\n<parameter=extra>\nx",
        "one\ntwo\n</function>",
        "a\n</think>\n\nb",
        "a\n</content>\nb",
        "a\n</div>",
        "a\n</parameter>",
        "a\n</function>",
        "a\n</tool_call>",
        "a\n</think>",
        "a\n</content>",
        "a</content>",
        "a\n<parameter=extra>\nb",
        "a\n</parameter>\nb",
        "a\n</path>",
        "a\n<parameter=content>",
        "a\n<parameter=content>\nb",
        "a\n<parameter=path=a",
        "grep <parameter=line>\nb",
        "a\n</para>",
        "<b>a</p\n>",
        "grep </content>",
        "</think>",
        "</content>",
        ">\na",
        " \na",
    ],
)
def test_a_quotation_that_resembles_damage_is_unchanged(value):
    rng = random.Random(value)
    for _ in range(10):
        output, arguments = around(rng, "content", f"<parameter=content>\n{value}\n</parameter>", value)
        check(rng, output, "", [("edit", arguments)])


def test_a_well_formed_parameter_keeps_an_odd_key():
    arguments = {"path=a": "b", "path name": "c"}
    check(random.Random(11), written("edit", arguments), "", [("edit", arguments)])
