"""Writes a reply of Anthropic's Messages API."""

from typing import Any

from ninfer.chat.arguments import read_arguments
from ninfer.chat.events import Reply, TokenLogprob
from ninfer.chat.stream import Stream
from ninfer.server.errors import ANTHROPIC, ApiError, new_id
from ninfer.server.parsing.fields import Json
from ninfer.server.writer import OutputPart, Writer

_STOP_REASONS = {
    "tool_calls": "tool_use",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(Writer):
    def __init__(self, streaming: bool, model: str) -> None:
        super().__init__(streaming)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._announced = False
        self._cached_tokens = 0

    def observe(self, stream: Stream) -> None:
        """The first frame holds the prompt's usage, which is settled only once the request has a slot."""
        if stream.started and not self._announced:
            self._announced, self._cached_tokens = True, stream.reuse.tokens
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0, 0)}
            self._event("message_start", message={**self._head, **empty})

    def heartbeat(self) -> None:
        super().heartbeat()
        if self._announced:
            self._event("ping")

    def fail(self, error: ApiError, request_id: str) -> None:
        self._send(ANTHROPIC.error_body(error, request_id), "error")

    def _event(self, kind: str, **fields: Any) -> None:
        self._send({"type": kind, **fields}, kind)

    def _opened(self, part: OutputPart) -> None:
        self._event("content_block_start", index=part.index, content_block=_block(part))

    def _extended(self, part: OutputPart, text: str, logprobs: list[TokenLogprob]) -> None:
        kind, field = _DELTAS[part.kind]
        self._event("content_block_delta", index=part.index, delta={"type": kind, field: text})

    def _closed(self, part: OutputPart) -> None:
        if part.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": part.key}
            self._event("content_block_delta", index=part.index, delta=signature)
        self._event("content_block_stop", index=part.index)

    def _body(self, reply: Reply) -> Json:
        return {
            **self._head,
            "content": [_block(part) for part in self.parts if part.whole or part.kind != "call"],
            "stop_reason": _STOP_REASONS.get(reply.finish_reason, "end_turn"),
            "stop_sequence": reply.stop_string,
            "usage": self._usage(reply.output_tokens, reply.reasoning_tokens),
        }

    def _finish_stream(self, reply: Reply, body: Json) -> None:
        ending = {name: body[name] for name in ("stop_reason", "stop_sequence")}
        self._event("message_delta", delta=ending, usage=body["usage"])
        self._event("message_stop")

    def _usage(self, output_tokens: int, thinking_tokens: int) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self._cached_tokens,
            "cache_creation_input_tokens": None,
            "cache_read_input_tokens": self._cached_tokens,
            "output_tokens": output_tokens,
            "output_tokens_details": {"thinking_tokens": thinking_tokens},
        }


def _block(part: OutputPart) -> Json:
    """Returns a part's content block, which is empty when it opens. Clients want a signature; none is ever checked."""
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": part.key if part.pieces else ""}
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    return {"type": "tool_use", "id": f"toolu_{part.key}", "name": part.name, "input": read_arguments(part.text)}
