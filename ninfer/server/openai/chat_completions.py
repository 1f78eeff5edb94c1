"""Reads a request of OpenAI's Chat Completions API (POST /v1/chat/completions), and writes its reply."""

from typing import Any

from ninfer.chat.events import Reply, TokenLogprob
from ninfer.chat.from_json import read_conversation
from ninfer.server.backend import Backend, ParsedRequest
from ninfer.server.errors import new_id
from ninfer.server.openai.chunks import ChunkWriter, Envelope
from ninfer.server.openai.fields import take_completion_fields, take_tool_choice
from ninfer.server.parsing.fields import Fields, Json
from ninfer.server.parsing.overrides import RequestOverrides
from ninfer.server.writer import OutputPart, logprobs_json

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"modalities": (["text"], []), "moderation": ()}


def read(body: Fields, backend: Backend) -> ParsedRequest:
    body.objects("messages")  # this refuses too many messages
    conversation = read_conversation(body.require("messages", list), read_tools(body))

    overrides = read_overrides(body)
    objects = "chat.completion", "chat.completion.chunk"
    envelope = Envelope(body, overrides, new_id("chatcmpl-"), backend.model_id, objects)
    return ParsedRequest(
        conversation, overrides, (_FunctionCallWriter if _offers_functions(body) else _ChatWriter)(envelope)
    )


def read_tools(body: Fields) -> list[Json]:
    if _offers_functions(body):
        return [{"type": "function", "function": function.json} for function in body.objects("functions")]
    return [tool.json for tool in body.objects("tools")]


def read_overrides(body: Fields) -> RequestOverrides:
    """Reads every field that says how to answer."""
    body.refuse_unsupported(_UNSUPPORTED)
    overrides = RequestOverrides()
    take_completion_fields(overrides, body)
    take_tool_choice(overrides, body, _tool_name)
    if _offers_functions(body):
        _take_function_call(overrides, body)
    overrides.take("continue_final_message", body, "continue_final_message", bool)
    if body.get("add_generation_prompt", bool) is False and "continue_final_message" not in body:
        ends_in_reply = any(last.json.get("role") == "assistant" for last in body.objects("messages")[-1:])
        overrides.set("continue_final_message", ends_in_reply, "add_generation_prompt")
    alternatives = body.get("top_logprobs", int, default=0)
    if body.get("logprobs", bool, default=bool(alternatives)):
        overrides.set("logprobs", alternatives, "top_logprobs")
    return overrides


def _tool_name(reference: Fields) -> str:
    return reference.object(reference.choice("type", ("function", "custom"))).require("name", str)


def _offers_functions(body: Fields) -> bool:
    """Whether the request uses `functions` and `function_call`, the form that came before tools."""
    return bool(body.objects("functions")) and not body.objects("tools")


def _take_function_call(overrides: RequestOverrides, body: Fields) -> None:
    overrides.set("parallel_tool_calls", False, "functions")  # a reply has a place for one call
    if isinstance(body.get("function_call", str, dict), dict):
        overrides.set("tool_choice", "required", "function_call")
        overrides.set("allowed_tools", [body.object("function_call").require("name", str)], "function_call")
    else:
        overrides.set("tool_choice", body.choice("function_call", ("auto", "none"), "auto"), "function_call")


class _ChatWriter(ChunkWriter):
    _calls = 0  # the number of tool calls opened so far

    def for_choice(self, index: int) -> "_ChatWriter":
        return type(self)(self._envelope, index)

    def begin(self, prompt_tokens: int) -> None:
        super().begin(prompt_tokens)
        self._chunk({"delta": {"role": "assistant", "content": ""}})

    def _opened(self, part: OutputPart) -> None:
        if part.kind == "call":
            self._chunk({"delta": self._call_delta(self._calls, _call(part))})
            self._calls += 1

    def _extended(self, part: OutputPart, text: str, logprobs: list[TokenLogprob]) -> None:
        if part.kind == "call":
            piece = {"custom": {"input": text}} if part.custom else {"function": {"arguments": text}}
            self._chunk({"delta": self._call_delta(self._calls - 1, piece)})
        else:
            self._chunk({"delta": {"content" if part.kind == "text" else "reasoning_content": text}}, logprobs)

    def _call_delta(self, index: int, piece: Json) -> Json:
        return {"tool_calls": [{"index": index, **piece}]}

    def _no_delta(self) -> Json:
        return {"delta": {}}

    def _whole_choice(self, reply: Reply) -> Json:
        calls = [_call(part) for part in self.parts if part.kind == "call" and part.whole]
        message: Json = {"role": "assistant", "content": reply.text or (None if calls else ""), "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {"content": logprobs_json(entries), "refusal": None}


class _FunctionCallWriter(_ChatWriter):
    """Answers a request that has `functions` in that older form."""

    def _call_delta(self, index: int, piece: Json) -> Json:
        return {} if index else {"function_call": piece["function"]}

    def _whole_choice(self, reply: Reply) -> Json:
        choice = super()._whole_choice(reply)
        if calls := choice["message"].pop("tool_calls", None):
            choice["message"]["function_call"] = calls[0]["function"]
        return choice

    def _finish_reason(self, reply: Reply) -> str:
        return "function_call" if reply.finish_reason == "tool_calls" else super()._finish_reason(reply)


def _call(part: OutputPart) -> Json:
    kind, payload = ("custom", "input") if part.custom else ("function", "arguments")
    return {"id": f"call_{part.key}", "type": kind, kind: {"name": part.name, payload: part.text}}
