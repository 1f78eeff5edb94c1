"""A refused setting is reported under the name of the client's own field."""

import pickle

import pytest
from support.serving import CHAT, MESSAGES, RESPONSES, asking, tool

from ninfer.errors import ConstraintError, OptionError


@pytest.mark.parametrize(
    ("route", "fields", "param", "message"),
    [
        (CHAT, {"repeat_penalty": 0}, "repeat_penalty", "repeat_penalty takes a number from 0.01 to 100, not 0.0"),
        (CHAT, {"stop_token_ids": list(range(200))}, "stop_token_ids", " of stop_token_ids"),
        (CHAT, {"top_logprobs": 99}, "top_logprobs", "not 99"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias", "not 999999"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "comes from the request itself"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "tool_choice required needs at least one tool"),
        (RESPONSES, {"reasoning": {"effort": "--reasoning-effort"}}, "reasoning.effort", "not '--reasoning-effort'"),
    ],
)
def test_a_refusal_names_the_clients_field(served, route, fields, param, message):
    error = served.post(route, asking(route, **fields)).error
    assert (error["code"], error["param"]) == ("invalid_value", param)
    assert error["message"].endswith(message) and not error["message"].startswith("--")


def test_a_flag_in_the_clients_own_text_stays_text(served):
    choice = {"type": "tool", "name": "x --temperature"}
    error = served.post(MESSAGES, asking(MESSAGES, tools=[tool(MESSAGES)], tool_choice=choice)).error
    assert error["message"] == "tool_choice.name names 'x --temperature', which is not among the request's tools"


@pytest.mark.parametrize("error", [OptionError("no", "regex"), ConstraintError("no", "regex", "unsupported")])
def test_an_error_keeps_its_option_between_processes(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.option, vars(copy)) == ("no", "regex", vars(error))
