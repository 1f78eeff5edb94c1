"""The trained model calls tools and keeps to formats, and speculation changes none of its tokens."""

import json

import pytest

import ninfer


def tool(name, description, **types):
    parameters = {"type": "object", "properties": types, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = tool("get_weather", "Get the weather forecast for a city.", city={"type": "string"}, days={"type": "integer"})
STRICT_WEATHER = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
TWO_CITIES = "What is the weather in Paris and Lisbon for 3 days?"
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "maximum": 9}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def engines(tiny_dense):
    options = {"device": "cpu", "max_context": 1024}
    drafters = {"spec": "mtp", "draft_tokens": 3, "ngram_draft_tokens": 15, "ngram_min_match": 4}
    with (
        ninfer.Engine(tiny_dense, **options) as plain,
        ninfer.Engine(tiny_dense, **drafters, **options) as drafting,
    ):
        yield plain, drafting


def generate(engines, prompt, **settings):
    plain, drafted = (engine.generate(prompt, greedy=True, max_new=200, **settings) for engine in engines)
    assert drafted.token_ids == plain.token_ids
    assert drafted.accepted_tokens > 0
    return plain


def test_a_whole_tool_round(engines):
    messages = [{"role": "user", "content": "What is the weather in Paris for 3 days?"}]
    reply = generate(engines, messages, tools=[WEATHER])
    assert reply.tool_calls == (ninfer.Call("get_weather", '{"city": "Paris", "days": 3}'),)
    messages += [reply.as_message(), {"role": "tool", "content": '{"temperature": 21, "condition": "sunny"}'}]
    assert generate(engines, messages, tools=[WEATHER]).text == "In Paris it is sunny and 21 degrees."


def test_strict_calls_may_be_limited_to_one(engines):
    for parallel, cities in ((True, ["Paris", "Lisbon"]), (False, ["Paris"])):
        reply = generate(engines, TWO_CITIES, tools=[STRICT_WEATHER], parallel_tool_calls=parallel)
        assert [json.loads(call.arguments) for call in reply.tool_calls] == [{"city": c, "days": 3} for c in cities]


def test_a_schema_overrules_the_model_only_where_it_must(engines):
    reply = generate(engines, "Answer in JSON: Alice is 30 years old and lives in Lisbon.", json_schema=PERSON)
    assert json.loads(reply.text) == {"name": "Alice", "age": 3, "city": "Lisbon"}


def test_a_final_message_and_a_raw_prompt_are_continued(engines):
    messages = [{"role": "user", "content": "Count from 7 to 12."}, {"role": "assistant", "content": "7, 8,"}]
    assert generate(engines, messages, continue_final_message=True).text == " 9, 10, 11, 12."
    raw = "<|im_start|>user\nCount from 7 to 12.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n7, 8,"
    assert engines[0].complete(raw, greedy=True).text == " 9, 10, 11, 12."
