"""Writes a reply of OpenAI's Responses API."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from ninfer.chat.arguments import read_arguments
from ninfer.chat.events import Reply, TokenLogprob
from ninfer.server.errors import ApiError
from ninfer.server.openai.responses_items import pack_reasoning
from ninfer.server.openai.responses_tools import SEARCH, Toolbox
from ninfer.server.parsing.fields import Json
from ninfer.server.writer import OutputPart, Writer, logprobs_json

# Kind of item -> (its id's prefix, the stem of its delta and done events, the done event's field for the whole text)
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "summary": ("rs_", "reasoning_summary_text", "text"),  # a reasoning item that streams as its own summary
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc_", None, None),
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # the SDKs know only a fixed list
_CALL_ITEMS = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}


class ResponsesWriter(Writer):
    def __init__(
        self,
        streaming: bool,
        echo: Json,
        toolbox: Toolbox,
        keep: Callable[[Json], bool] | None,
        packs_reasoning: bool,
        summarises: bool,
    ) -> None:
        """`echo` is the id, and what the Response repeats of the request. `keep` stores it, and says if it could.

        `packs_reasoning` also gives the whole reasoning as `encrypted_content`, and `summarises` as the summary.
        """
        super().__init__(streaming)
        self._packs_reasoning = packs_reasoning
        self._summarises = summarises
        self._toolbox = toolbox
        self._keep = keep
        self._sequence = itertools.count()
        self._in_progress: Json = {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "background": False,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "temperature", "top_p", "usage")),
            "output": [],
            **echo,
        }

    def begin(self, prompt_tokens: int) -> None:
        super().begin(prompt_tokens)
        self._event("created", response=self._in_progress)
        self._event("in_progress", response=self._in_progress)

    def heartbeat(self) -> None:
        """Codex's idle timer ignores SSE comments, so an event goes with each heartbeat."""
        super().heartbeat()
        self._event("in_progress", response=self._in_progress)

    def fail(self, error: ApiError, request_id: str) -> None:
        code = _FAILURE_CODES.get(error.status, "server_error")
        ending = {"status": "failed", "error": {"code": code, "message": error.message}}
        self._event("failed", response={**self._in_progress, **ending, "output": list(map(self._item, self.parts))})

    def _event(self, name: str, /, **fields: Any) -> None:
        kind = f"response.{name}"
        self._send({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _part_event(self, name: str, part: OutputPart, /, **fields: Any) -> None:
        if part.kind != "call":
            fields["summary_index" if self._kind(part) == "summary" else "content_index"] = 0
        self._event(name, item_id=self._id(part), output_index=part.index, **fields)

    def _content_event(self, stage: str, part: OutputPart) -> None:
        if self._kind(part) == "summary":
            self._part_event(f"reasoning_summary_part.{stage}", part, part=_summary(part))
        elif part.kind != "call":
            self._part_event(f"content_part.{stage}", part, part=_content(part))

    def _opened(self, part: OutputPart) -> None:
        item = self._item(part) | {"status": "in_progress"}
        self._event("output_item.added", output_index=part.index, item=item)
        self._content_event("added", part)

    def _extended(self, part: OutputPart, text: str, logprobs: list[TokenLogprob]) -> None:
        if stem := _ITEMS[self._kind(part)][1]:
            more = {"logprobs": logprobs_json(logprobs)} if part.kind == "text" else {}
            self._part_event(f"{stem}.delta", part, delta=text, **more)

    def _closed(self, part: OutputPart) -> None:
        if part.kind == "call" and not part.whole:
            return  # Codex runs a call as soon as its item is done
        item = self._item(part)
        _, stem, field = _ITEMS[self._kind(part)]
        if stem and field:
            more = {"logprobs": logprobs_json(part.logprobs)} if part.kind == "text" else {}
            named = {"name": item["name"]} if item["type"] == "function_call" else {}
            self._part_event(f"{stem}.done", part, **{field: part.text}, **more, **named)
        self._content_event("done", part)
        self._event("output_item.done", output_index=part.index, item=item)

    def _body(self, reply: Reply) -> Json:
        cut_short = reply.finish_reason in ("length", "context")
        response = self._in_progress | {
            "status": "incomplete" if cut_short else "completed",
            "completed_at": None if cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "temperature": reply.sampling.temperature,
            "top_p": reply.sampling.top_p,
            "output": list(map(self._item, self.parts)),
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.output_tokens,
            },
        }
        return response | {"store": self._keep is not None and self._keep(response)}

    def _finish_stream(self, reply: Reply, body: Json) -> None:
        self._event(body["status"], response=body)

    def _kind(self, part: OutputPart) -> str:
        if part.kind == "call":
            return _CALL_ITEMS[self._toolbox.origin(part.name).kind]
        if part.kind == "text":
            return "message"
        return "summary" if self._summarises else "reasoning"

    def _id(self, part: OutputPart) -> str:
        return _ITEMS[self._kind(part)][0] + part.key

    def _item(self, part: OutputPart) -> Json:
        """Returns the output item for a part as it stands, which is empty when the part opens."""
        kind = self._kind(part)
        item: Json = {"id": self._id(part), "type": kind, "status": "completed" if part.whole else "incomplete"}
        if part.kind != "call":
            item["content"] = [_content(part)] if part.pieces else []
        if part.kind == "text":
            return {**item, "role": "assistant"}
        if part.kind == "reasoning":
            packed = {"encrypted_content": pack_reasoning(part.text)} if self._packs_reasoning and part.pieces else {}
            summary = [_summary(part)] if self._summarises and part.pieces else []
            return {**item, "type": "reasoning", "summary": summary, **packed}
        item["call_id"] = f"call_{part.key}"
        if kind == "tool_search_call":
            return {**item, "execution": "client", "arguments": read_arguments(part.text) if part.whole else {}}
        origin = self._toolbox.origin(part.name)
        namespace = {"namespace": origin.namespace} if origin.namespace else {}
        return {**item, "name": origin.name, **namespace, "input" if part.custom else "arguments": part.text}


def _summary(part: OutputPart) -> Json:
    return {"type": "summary_text", "text": part.text}


def _content(part: OutputPart) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs_json(part.logprobs)}
