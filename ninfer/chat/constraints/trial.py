"""Compiles a grammar in a process of its own, which may safely crash, hang or run out of memory.

llguidance recurses along references, so a long chain of them overflows the stack and kills the process that compiles
it. This file is run as a script, and imports nothing of ninfer so that it starts quickly.

stdin has {"main": Lark, "parts": [{"name", "syntax", "source", "strict"}, ...]}. Each line of stdout is JSON:
{"part": index or null} before each step, and last {"error": message} or
{"grammar": for LLMatcher, "left_out": keywords}.
"""

import json
import re
import sys
import threading
from typing import Any

import llguidance
from json_schemas import enforceable  # type: ignore[import-not-found]  # beside this script
from llguidance.gbnf_to_lark import gbnf_to_lark

_STACK_BYTES = 2**20  # well under that of the threads that use the grammar afterwards


class _Bytes:
    """A vocabulary of single bytes, which can spell whatever a real one can."""

    eos_token_id, bos_token_id = 256, None
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _entry(name: str, syntax: str, source: str, strict: bool, left_out: set[str]) -> dict[str, Any]:
    if syntax != "json_schema":
        return {"name": name, "lark_grammar": _from_gbnf(source) if syntax == "gbnf" else source}
    schema = enforceable(json.loads(source), None if strict else left_out)
    if schema:
        schema["x-guidance"]["coerce_one_of"] = not strict
    return {"name": name, "json_schema": schema}


def _from_gbnf(source: str) -> str:
    lark = gbnf_to_lark(source)
    # Lark's lexer is greedy and GBNF has none, so a grammar without recursion is only exact as a single terminal.
    if re.findall(r"(?m)^([a-z_0-9]+):", lark) == ["start"] and len(re.findall(r"\bstart\b", lark)) == 1:
        return re.sub(r"(?m)^start:", "start: GBNF__ROOT\nGBNF__ROOT:", lark)
    return lark


def _try_out(tokenizer: llguidance.LLTokenizer, entry: dict[str, Any]) -> None:
    """Consumes one token and rolls it back, as speculative decoding does in every round."""
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, json.dumps({"grammars": [entry]}), log_level=0, limits=limits)
    first = next((token for token, allowed in enumerate(matcher.compute_logit_bias()[:256]) if allowed), None)
    if first is not None and matcher.consume_token(first):
        matcher.rollback(1)
    # ninfer asks for oneOf to be coerced to anyOf, so that warning is expected.
    warnings = [each for each in matcher.get_grammar_warnings() if not each.startswith("oneOf")]
    if problem := matcher.get_error() or "; ".join(warnings):
        raise ValueError(problem)


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _main() -> None:
    request, entries = json.load(sys.stdin), []
    left_out: set[str] = set()
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))
    try:
        for index, part in enumerate(request["parts"]):
            _say(part=index)
            entries.append(_entry(**part, left_out=left_out))
            _try_out(tokenizer, entries[-1])
        _say(part=None)
        grammar = json.dumps({"grammars": [{"name": "main", "lark_grammar": request["main"]}, *entries]})
        if problem := llguidance.LLMatcher.validate_grammar(grammar):
            raise ValueError(problem)
    except RecursionError:
        _say(error="it is too large or too deeply nested to compile; simplify it")
    except Exception as error:  # the GBNF reader raises plain Exception
        _say(error=str(error))
    else:
        _say(grammar=grammar, left_out=sorted(left_out))


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    worker = threading.Thread(target=_main)
    worker.start()
    worker.join()
