"""OpenAI's Completions API (POST /v1/completions). It continues raw prompts, and with `echo` also scores them."""

import itertools
from collections.abc import Iterable, Sequence

import attrs

from ninfer.chat.events import LEAST_LOGPROB, Reply, TokenLogprob
from ninfer.chat.stream import Stream
from ninfer.chat.tokenizer import Tokenizer
from ninfer.server.backend import Backend, ParsedRequest
from ninfer.server.errors import new_id
from ninfer.server.openai.chunks import ChunkWriter, Envelope
from ninfer.server.openai.fields import take_completion_fields
from ninfer.server.parsing.fields import Fields, Json
from ninfer.server.parsing.overrides import RequestOverrides
from ninfer.server.writer import OutputPart
from ninfer.token_ids import TokenIds

MAX_CHOICES = 2048  # prompts times n

RawPrompt = str | Sequence[int]


def read(body: Fields, backend: Backend) -> ParsedRequest:
    body.refuse_unsupported({"suffix": ("",)})
    if "prompt_logprobs" in body:
        raise body.error("prompt_logprobs", "is not supported; send echo and logprobs", "unsupported_parameter")
    overrides = RequestOverrides()
    take_completion_fields(overrides, body)
    if (logprobs := body.get("logprobs", int, bool)) is not False:  # some clients send the chat route's switch
        overrides.set("logprobs", 0 if logprobs is True else logprobs, "logprobs")
    overrides.echo = body.get("echo", bool, default=False)
    prompts = _prompts(body)
    if (choices := len(prompts) * overrides.samples) > MAX_CHOICES:
        raise body.error("prompt", f"and n ask for {choices:,} choices, and the most is {MAX_CHOICES:,}; send fewer")
    objects = "text_completion", "text_completion"
    envelope = Envelope(body, overrides, new_id("cmpl-"), backend.model_id, objects, len(prompts))
    echo = _Echo(prompts, backend.service.input_processor.tokenizer) if overrides.echo else None
    return ParsedRequest(prompts[0], overrides, _CompletionWriter(envelope, echo), prompts[1:])


def _prompts(body: Fields) -> Sequence[RawPrompt]:
    if isinstance(ids := body.json.get("prompt"), TokenIds):
        return [ids]
    prompt = body.require("prompt", str, list)
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [prompt]
    if not all(isinstance(each, str | list) for each in prompt):
        raise body.error("prompt", "must be text, a list of token ids, or a list of those", "invalid_type")
    return prompt


@attrs.frozen
class _Echo:
    prompts: Sequence[RawPrompt]
    tokenizer: Tokenizer

    def text(self, number: int) -> str:
        prompt = self.prompts[number]
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)

    def logprobs(self, text: str, stream: Stream) -> Json:
        """Lists the prompt's log-probabilities. Nothing predicts the first token, so its entries are null."""
        name, decoded = self._name, self.tokenizer.decode(stream.prompt)
        added = len(decoded) - len(text) if decoded.endswith(text) else 0  # SentencePiece starts a text with a space
        lengths = (_characters(self.tokenizer.token_bytes(token)) for token in stream.prompt[:-1])
        ranked = stream.prompt_logprobs()
        return {
            "tokens": list(map(name, stream.prompt)),
            "token_logprobs": [None, *(max(LEAST_LOGPROB, each.logprob) for each in ranked)],
            "top_logprobs": [None, *(_top((name(token), logprob) for token, logprob in each.top) for each in ranked)],
            "text_offset": [min(max(at, 0), len(text)) for at in itertools.accumulate(lengths, initial=-added)],
        }

    def _name(self, token: int) -> str:
        return self.tokenizer.decode([token])


class _CompletionWriter(ChunkWriter):
    def __init__(self, envelope: Envelope, echo: _Echo | None, index: int = 0) -> None:
        super().__init__(envelope, index)
        self._echo = echo
        self._echoed_text: str | None = None
        self._echoed_logprobs: Json | None = None
        self._offset = 0  # characters of the tokens whose log-probabilities have been listed

    def for_choice(self, index: int) -> "_CompletionWriter":
        return _CompletionWriter(self._envelope, self._echo, index)

    def observe(self, stream: Stream) -> None:
        super().observe(stream)
        if self._echo and self._echoed_text is None and stream.output_tokens:
            text = self._echoed_text = self._echo.text(self._index // self._envelope.samples)
            self._echoed_logprobs = self._echo.logprobs(text, stream) if self._envelope.with_logprobs else None
            self._offset = len(text)
            self._chunk({"text": text, "logprobs": self._echoed_logprobs})

    def _is_listed(self, entry: TokenLogprob) -> bool:
        """After an echo a stop token is listed too, since lm-eval drops the last entry as the generated one."""
        return self._echo is not None or super()._is_listed(entry)

    def _opened(self, part: OutputPart) -> None:
        """All output is one run of text."""

    def _extended(self, part: OutputPart, text: str, logprobs: list[TokenLogprob]) -> None:
        self._chunk({"text": text}, logprobs)

    def _no_delta(self) -> Json:
        return {"text": ""}

    def _whole_choice(self, reply: Reply) -> Json:
        return {"text": (self._echoed_text or "") + reply.text}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += _characters(entry.token.data) if entry.part == "text" else 0
        listed: Json = {
            "tokens": [entry.token.text for entry in entries],
            "token_logprobs": [entry.token.logprob for entry in entries],
            "top_logprobs": [_top((each.text, each.logprob) for each in entry.top) for entry in entries],
            "text_offset": offsets,
        }
        if self._echoed_logprobs and not self.streaming:
            return {name: self._echoed_logprobs[name] + values for name, values in listed.items()}
        return listed


def _characters(data: bytes) -> int:
    """Counts the bytes that start a character."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _top(alternatives: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Maps texts to log-probabilities. Where tokens share a text, as partial characters do, the likeliest wins."""
    top: dict[str, float] = {}
    for text, logprob in alternatives:
        top.setdefault(text, max(LEAST_LOGPROB, logprob))
    return top
