"""POST /v1/completions: a prompt with no template, continued."""

from collections.abc import Sequence

from ninfer.chat.events import Reply, TokenLogprob
from ninfer.server.backend import Backend, Order
from ninfer.server.chunks import ChunkWriter
from ninfer.server.errors import new_id
from ninfer.server.fields import Fields, Json
from ninfer.server.openai_fields import take_completion_fields
from ninfer.server.wishes import Wishes
from ninfer.server.writer import Part


def read(body: Fields, backend: Backend) -> Order:
    body.refuse_unsupported({"echo": (False,), "suffix": ("",), "n": (1,), "prompt_logprobs": ()})
    wishes = Wishes()
    take_completion_fields(wishes, body)
    if body.json.get("logprobs") is not False:  # some clients send the chat route's neutral value
        wishes.take("logprobs", body, "logprobs", int)
    objects = "text_completion", "text_completion"
    writer = _CompletionWriter(body, new_id("cmpl-"), backend.model_id, objects, "logprobs" in wishes.values)
    return Order(_prompt(body), wishes, writer)


def _prompt(body: Fields) -> str | Sequence[int]:
    prompt = body.require("prompt", str, list)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise body.error("prompt", "is a batch, which is not supported; send one request for each prompt")
        return prompt[0]
    return prompt


class _CompletionWriter(ChunkWriter):
    _offset = 0  # characters of the tokens whose log-probabilities have been listed

    def _opened(self, part: Part) -> None:
        """All output is one run of text."""

    def _extended(self, part: Part, text: str, logprobs: list[TokenLogprob]) -> None:
        self._chunk({"text": text}, logprobs)

    def _no_delta(self) -> Json:
        return {"text": ""}

    def _whole_choice(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.token.data)  # the bytes that start a character
        return {
            "tokens": [entry.token.text for entry in entries],
            "token_logprobs": [entry.token.logprob for entry in entries],
            "top_logprobs": [{each.text: each.logprob for each in reversed(entry.top)} for entry in entries],
            "text_offset": offsets,
        }
