"""A request's sampling, thinking and output settings. Each is declared once, for the flags and the Python API."""

from collections.abc import Mapping
from typing import Any

import attrs

from ninfer.errors import ConstraintError, OptionError, ThinkingConflictError
from ninfer.options import option
from ninfer.sampling import MAX_TOP_LOGPROBS, Sampling

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_LOGIT_BIAS = 100

_OUTPUT_FORMATS = ("json_object", "json_schema", "grammar", "regex", "choice")


def _logprobs(value: Any) -> int | None:
    if value is not None and (type(value) is not int or not 0 <= value <= MAX_TOP_LOGPROBS):
        raise OptionError(
            f"logprobs takes a number of alternatives from 0 to {MAX_TOP_LOGPROBS}, not {value!r}", "logprobs"
        )
    return value


def _logit_bias(value: Any) -> Mapping[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError("logit_bias takes a mapping from token ids to numbers", "logit_bias")
    for token_id, bias in value.items():
        if type(token_id) is not int or token_id < 0:
            raise OptionError(f"the keys of logit_bias are token ids, and {token_id!r} is not one", "logit_bias")
        if type(bias) not in (int, float) or not abs(bias) <= MAX_LOGIT_BIAS:
            raise OptionError(
                f"logit_bias takes numbers from -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}, not {bias!r}", "logit_bias"
            )
    return dict(value)


def _json_schema(value: Any) -> Mapping[str, Any] | None:
    if value is not None and not isinstance(value, Mapping):
        raise ConstraintError(f"a JSON schema must be an object, not a {type(value).__name__}", "json_schema")
    return value


def _grammar(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ConstraintError("a grammar must be non-empty text, in GBNF or Lark", "grammar")
    return value


def _template_variables(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise OptionError("template_variables takes a mapping from names to JSON values", "template_variables")
    return dict(value)


@attrs.frozen(kw_only=True)
class Settings:
    """A value of None leaves a setting to the model's template or sampling preset."""

    max_new: int | None = option(
        int, None, "most output tokens (default: until the reply ends or the context is full)", minimum=1
    )
    thinking: bool | None = option(bool, None, "reason before answering, or not (default: as the template has it)")
    reasoning_effort: str | None = option(str, None, "how hard to think, if the template has efforts", choices=EFFORTS)
    thinking_budget: int | None = option(int, None, "close the reasoning after this many tokens", minimum=1)
    reasoning_loop: str = option(
        str, "off", "what to do about reasoning that repeats itself", choices=("off", "stop", "conclude")
    )
    preserve_thinking: bool | None = option(
        bool, None, "keep earlier turns' reasoning in the prompt, or not (default: as the template has it)"
    )
    temperature: float | None = option(float, None, "0 takes the likeliest token", minimum=0, maximum=2)
    top_k: int | None = option(int, None, "sample from the k likeliest tokens; 0: the preset, -1: all", minimum=-1)
    top_p: float | None = option(float, None, "sample from this much of the probability", minimum=0, maximum=1)
    min_p: float | None = option(float, None, "drop tokens below this share of the likeliest", minimum=0, maximum=1)
    presence_penalty: float | None = option(
        float, None, "subtracted from the logit of each token already output", minimum=-2, maximum=2
    )
    frequency_penalty: float | None = option(
        float, None, "subtracted from a token's logit for each time it was output", minimum=-2, maximum=2
    )
    repetition_penalty: float | None = option(
        float, None, "scales down the logits of tokens in the prompt or the output; 1 is off", minimum=0.01, maximum=100
    )
    seed: int = option(int, 0, "the same seed gives the same reply", minimum=0, maximum=2**64 - 1)
    greedy: bool = option(bool, False, "temperature 0, whatever else is set")
    stop: tuple[str, ...] = option(str, (), "end when the answer holds this text", repeats=True)
    reasoning_stop: tuple[str, ...] = option(str, (), "end when the reasoning holds this text", repeats=True)
    stop_token_id: tuple[int, ...] = option(int, (), "end at this token too", minimum=0, repeats=True)
    raw_output: bool = option(bool, False, "give every output token as the answer, reasoning and markup included")
    ignore_eos: bool = option(bool, False, "go on past the end of the turn, up to the output limit")
    continue_final_message: bool = option(bool, False, "write on from the end of a final assistant message")

    # To force one named tool, set "required" and allow only that tool.
    tool_choice: str = option(str, "auto", "whether to call a tool", choices=("auto", "none", "required"))
    allowed_tools: tuple[str, ...] = option(
        str, (), "call only this one of the prompt's tools", repeats=True, metavar="NAME"
    )
    parallel_tool_calls: bool = option(bool, True, "allow several calls in a reply (the default), or one")

    json_object: bool = option(bool, False, "the answer is a JSON object")
    strict_schema: bool = option(bool, False, "refuse a JSON schema unless all of it can be enforced")
    regex: str | None = option(str, None, "the whole answer matches this regular expression", metavar="R")
    choice: tuple[str, ...] = option(str, (), "the answer is this text, or another choice", repeats=True)

    # These have no flag of their own name.
    json_schema: Mapping[str, Any] | None = attrs.field(default=None, converter=_json_schema)
    grammar: str | None = attrs.field(default=None, converter=_grammar)  # GBNF or Lark
    logprobs: int | None = attrs.field(default=None, converter=_logprobs)  # how many top alternatives
    logit_bias: Mapping[int, float] = attrs.field(factory=dict, converter=_logit_bias)
    template_variables: Mapping[str, Any] = attrs.field(factory=dict, converter=_template_variables)

    def __attrs_post_init__(self) -> None:
        if len(formats := self.output_formats) > 1:
            raise OptionError(f"an answer can have one format, and both {formats[0]} and {formats[1]} were given")
        if self.continue_final_message and formats:
            raise OptionError(
                f"--continue-final-message conflicts with {formats[0]}, which is about a whole answer",
                "continue_final_message",
            )
        if self.continue_final_message and (self.thinking or self.thinking_budget):
            raise ThinkingConflictError(
                "--continue-final-message leaves no place for thinking; turn that off", "continue_final_message"
            )
        if self.thinking and self.reasoning_effort == "none":
            raise ThinkingConflictError(
                "--thinking conflicts with --reasoning-effort none; drop one of them", "thinking"
            )
        if self.wants_thinking is False:
            off = "--no-thinking" if self.thinking is False else "--reasoning-effort none"
            if self.thinking_budget is not None:
                raise ThinkingConflictError(
                    f"--thinking-budget conflicts with {off}; drop one of them", "thinking_budget"
                )
            if self.reasoning_effort not in (None, "none"):
                raise ThinkingConflictError(
                    f"--reasoning-effort conflicts with {off}; drop one of them", "reasoning_effort"
                )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Settings":
        known = [each.name for each in attrs.fields(cls)]
        if unknown := keywords.keys() - known:
            raise OptionError(f"unknown setting: {min(unknown)}; the settings are {', '.join(known)}")
        return cls(**keywords)

    @property
    def output_formats(self) -> list[str]:
        """The names of the settings that constrain the answer. There is at most one."""
        return [name for name in _OUTPUT_FORMATS if getattr(self, name) not in (None, False, ())]

    @property
    def wants_thinking(self) -> bool | None:
        """Whether thinking was asked for or against, directly or through an effort or a budget."""
        if self.thinking is not None:
            return self.thinking
        if self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return True if self.thinking_budget is not None else None

    def sampling(self, preset: Sampling) -> Sampling:
        """Overrides the preset field by field. Its penalties go with its temperature, so temperature 0 drops them."""
        if self.greedy or (preset.temperature if self.temperature is None else self.temperature) == 0:
            preset = attrs.evolve(preset, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0)
        names = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed")
        changes = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.top_k:
            changes["top_k"] = None if self.top_k == -1 else self.top_k
        if self.greedy:
            changes["temperature"] = 0.0
        return attrs.evolve(preset, logit_bias=tuple(self.logit_bias.items()), **changes)
