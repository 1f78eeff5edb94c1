"""Reads the request fields that several of OpenAI's routes spell alike."""

from collections.abc import Callable

from ninfer.chat.settings import MAX_LOGIT_BIAS
from ninfer.server.parsing.fields import FOREIGN_CONSTRAINTS, STRUCTURED_OUTPUTS, Fields, parse_json
from ninfer.server.parsing.overrides import RequestOverrides

MAX_SAMPLES = 128  # OpenAI's limit for `n`

_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")  # the first that is given counts


def take_format(overrides: RequestOverrides, form: Fields) -> None:
    """Reads Chat Completions' `response_format`, which nests the schema, or Responses' flat `text.format`."""
    kind = form.choice("type", ("text", "json_object", "json_schema")) if form.json else "text"
    holder = form.object("json_schema") if "json_schema" in form else form
    if kind == "json_schema" or (kind == "json_object" and "schema" in holder):  # the second is llama.cpp's spelling
        overrides.set("json_schema", holder.require("schema", dict), holder.path_of("schema"))
        overrides.take("strict_schema", holder if "strict" in holder else form, "strict", bool)
    elif kind == "json_object":
        overrides.set("json_object", True, form.path)


def take_completion_fields(overrides: RequestOverrides, body: Fields) -> None:
    """Reads the fields that Chat Completions and Completions have in common."""
    overrides.samples = body.get("n", int, default=1)
    if not 1 <= overrides.samples <= MAX_SAMPLES:
        raise body.error("n", f"must be from 1 to {MAX_SAMPLES}")
    body.refuse_unsupported({"best_of": (1, overrides.samples), "min_tokens": (0,)})
    body.refuse_unsupported({"allowed_token_ids": ([],), "bad_words": ([],)})
    overrides.take_common(body)
    limits = [name for name in _LIMITS if name in body]
    overrides.take_limit(body, limits[0] if limits else "max_tokens")
    overrides.take_stops(body, "stop")
    overrides.take("stop_token_id", body, "stop_token_ids", list)
    take_format(overrides, body.object("response_format"))
    take_constraints(overrides, body)
    overrides.set("logit_bias", _logit_bias(body), "logit_bias")


def take_constraints(overrides: RequestOverrides, body: Fields) -> None:
    """Reads `structured_outputs` and FOREIGN_CONSTRAINTS. Other keys of the former only tune vLLM's backends."""
    outputs = body.object("structured_outputs")
    outputs.refuse_unsupported({"structural_tag": ()})
    if outputs.get("json_object", bool):
        overrides.set("json_object", True, outputs.path_of("json_object"))
    given = [(outputs, kind, kind) for kind in STRUCTURED_OUTPUTS if kind in outputs]
    if not given and "json_object" not in outputs and any(name in outputs for name in outputs.json):
        raise outputs.error("", f"takes one of {', '.join(STRUCTURED_OUTPUTS)}")
    given += [
        (body, name, kind) for name, kind in FOREIGN_CONSTRAINTS.items() if name in body and body.json[name] != ""
    ]
    for holder, name, kind in given:
        setting, value = "json_schema" if kind == "json" else kind, _constraint(holder, name, kind)
        if overrides.values.get(setting, value) != value:
            raise holder.error(name, "conflicts with another format of the request; send one of them")
        overrides.set(setting, value, holder.path_of(name))
    if "json_schema" in overrides.values:  # it says all that `json_object` does
        overrides.values.pop("json_object", None)


def take_tool_choice(overrides: RequestOverrides, body: Fields, name_of: Callable[[Fields], str]) -> None:
    """Reads the tool choice. `name_of` reads a reference to a tool, which the routes write differently."""
    overrides.take("parallel_tool_calls", body, "parallel_tool_calls", bool)
    if not isinstance(body.get("tool_choice", str, dict), dict):
        mode = body.choice("tool_choice", ("auto", "none", "required", "any"), "auto")
        overrides.set("tool_choice", "required" if mode == "any" else mode, "tool_choice")  # Mistral's word
        return
    choice = body.object("tool_choice")
    if choice.choice("type", ("function", "custom", "allowed_tools")) == "allowed_tools":
        allowed = choice.object("allowed_tools") if "allowed_tools" in choice else choice
        mode = allowed.choice("mode", ("auto", "required"), "auto")
        own = (tool for tool in allowed.objects("tools") if tool.get("type", str) in (None, "function", "custom"))
        names = list(map(name_of, own))  # hosted tools are never offered to the model
        if not names and mode == "required":
            raise allowed.error("tools", "is empty, so no call can be required")
        overrides.set("tool_choice", mode if names else "none", "tool_choice")
        overrides.set("allowed_tools", names, "tool_choice")
    else:
        overrides.set("tool_choice", "required", "tool_choice")
        overrides.set("allowed_tools", [name_of(choice)], "tool_choice")
        overrides.set("parallel_tool_calls", False, "tool_choice")


def _constraint(holder: Fields, name: str, kind: str) -> object:
    if kind == "json":
        schema = holder.get(name, dict, str)
        return parse_json(schema, holder.path_of(name)) if isinstance(schema, str) else schema
    if kind != "choice":
        return holder.get(name, str)
    if not (choices := holder.strings(name)):
        raise holder.error(name, "is empty; give at least one", "invalid_choice")
    return choices


def _logit_bias(body: Fields) -> dict[int, float]:
    """Reads an object, or llama.cpp's list of pairs, where false bars a token. Biases are clamped, as in vLLM."""
    given = body.get("logit_bias", dict, list, default={})
    if isinstance(given, list):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
            raise body.error("logit_bias", "must be an object, or a list of [token id, bias] pairs", "invalid_type")
        given = {str(token): bias for token, bias in given}
    if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in given):
        raise body.error("logit_bias", "must have token ids as its keys")
    biases = Fields({key: -MAX_LOGIT_BIAS if bias is False else bias for key, bias in given.items()}, "logit_bias")
    asked = {int(key): bias for key in given if (bias := biases.get(key, float))}
    return {token: max(-MAX_LOGIT_BIAS, min(bias, MAX_LOGIT_BIAS)) for token, bias in asked.items()}
