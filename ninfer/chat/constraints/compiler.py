"""Turns a grammar into a constraint for one job, or refuses it. All of this runs on the caller's thread."""

import functools
import json
import logging
import sys
import threading
from pathlib import Path

import llguidance

from ninfer import system
from ninfer.chat.constraints.grammar import Grammar, GrammarPart
from ninfer.chat.constraints.masks import GrammarMasks
from ninfer.chat.tokenizer import Tokenizer
from ninfer.errors import ConstraintError, GenerationError, OptionError

log = logging.getLogger(__name__)

_TRIAL = Path(__file__).with_name("trial.py")
_TRIAL_MEMORY_BYTES, _TRIAL_CPU_SECONDS = 2**30, 2
_TRIALS_AT_ONCE = threading.Semaphore(2)  # this bounds the memory that the trials take together
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

# Sets of tokens that llguidance allows in one step, instead of one by one, wherever the grammar takes all of a set.
# They are its own for JSON strings, less "<", so that they also serve text that a tag may interrupt.
_SLICES = [r"[ \t\r\n]+", *(rf'[^"\\<\x00-\x1F\x7F]{count}' for count in ("{1,10}", "{1,30}", "+"))]

# These words in llguidance's error about a schema tell the kind of problem. Any other error means "invalid".
_SCHEMA_PROBLEMS = {
    "unsatisfiable": ("Unsatisfiable", "NoExtension"),
    "unsupported": ("Unimplemented", "not supported", "too large", "too big", "too many", "limit"),
}


class Compiler:
    """Compiles grammars for one vocabulary. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        """Building it takes a second for a large vocabulary, and llguidance holds the GIL for most of it."""
        if not end_tokens:
            raise OptionError("the model names no token that ends a reply, so its output cannot be constrained")
        self._end_tokens = end_tokens
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, end_tokens))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(end_tokens), slices=_SLICES)
        wrapper.tokens = ()

    def compile(self, grammar: Grammar, start: str, after_token: int | None) -> GrammarMasks:
        """`start` is the expression for the whole reply, or for what follows `after_token` if one is given."""
        parts = grammar.parts
        compiled = _tried_out(grammar.source(start), parts)
        new_matcher = functools.partial(llguidance.LLMatcher, self._tokenizer, compiled, log_level=0, limits=_LIMITS)
        masks = GrammarMasks(new_matcher, self._tokenizer.vocab_size, self._end_tokens, after_token)
        if problem := masks.problem:
            raise _refusal(problem, parts[0] if len(parts) == 1 else None)
        return masks


class _Vocabulary:
    """A tokenizer as llguidance wants it. A first byte of 0xFF marks a token that no text can match."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        self.eos_token_id = min(end_tokens)
        self.tokens = list(map(tokenizer.token_bytes, range(tokenizer.size)))
        for token_id in end_tokens.union(tokenizer.controls):
            self.tokens[token_id] = b"\xff" + self.tokens[token_id]
        self._tokenizer = tokenizer
        self._short_texts = functools.lru_cache(4096)(self._encode)

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that the grammar forces. The engine's thread calls this, mostly with the same few texts."""
        return self._short_texts(text) if len(text) < 256 else self._encode(text)

    def _encode(self, text: bytes) -> list[int]:
        token_ids = self._tokenizer.encode(text.decode())
        if b"".join(map(self._tokenizer.token_bytes, token_ids)) == text:
            return token_ids
        # The tokenizer normalised the text or put a space before it, and the grammar wants it exactly.
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {token[0]: token_id for token_id, token in enumerate(self.tokens) if len(token) == 1}


@functools.lru_cache(32)  # an agent sends the same tools on every turn
def _tried_out(main: str, parts: tuple[GrammarPart, ...]) -> str:
    """Returns the grammar in the form that LLMatcher takes, once a child process has survived compiling it."""
    fields = ("name", "syntax", "source", "strict")
    request = {"main": main, "parts": [{field: getattr(part, field) for field in fields} for part in parts]}
    # -I -S start it fastest; it then needs to be told where its imports are.
    launch = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"
    paths = _TRIAL, _TRIAL.parent, Path(llguidance.__file__).parents[1]
    command = [sys.executable, "-I", "-S", "-c", launch, *map(str, paths)]
    try:
        with _TRIALS_AT_ONCE:
            trial = system.run_limited(command, json.dumps(request).encode(), _TRIAL_MEMORY_BYTES, _TRIAL_CPU_SECONDS)
    except OSError as error:
        raise GenerationError(f"cannot start {sys.executable} to compile the constraints: {error}") from None
    said = {key: value for line in trial.stdout.split(b"\n")[:-1] for key, value in json.loads(line).items()}
    if "grammar" in said:
        if said["left_out"]:
            log.warning("the JSON schema is not strict, and goes without: %s", ", ".join(said["left_out"]))
        return said["grammar"]
    if "part" not in said:
        raise GenerationError(f"the constraints could not be compiled: {trial.stderr.decode(errors='replace')[-300:]}")
    problem = said.get("error") or "it is too large or too deeply nested to compile; simplify it"
    raise _refusal(problem, None if said["part"] is None else parts[said["part"]])


def _refusal(problem: str, part: GrammarPart | None) -> ConstraintError:
    subject, origin = (part.subject, part.origin) if part else ("json_schema", "the request's set of constraints")
    kinds = (kind for kind, words in _SCHEMA_PROBLEMS.items() if any(word in problem for word in words))
    kind = next(kinds, "invalid") if subject == "json_schema" else "invalid"
    detail = " ".join(problem.replace("<non-verbose/>", "").split())
    detail = detail.replace("NoExtensionBias", "no text can match it").split(". Enable 'coerce_one_of'")[0]
    if len(detail) > 400:
        detail = f"{detail[:200]} ... {detail[-200:]}"
    return ConstraintError(f"{origin} cannot be enforced: {detail}", subject, kind)
