import logging

import pytest
from support.chat import CHATML, byte_checkpoint, byte_input_processor, prompt_text, user

from ninfer.chat.from_json import read_conversation
from ninfer.chat.input_processor import InputProcessor
from ninfer.chat.settings import Settings
from ninfer.errors import CheckpointError, ContextLengthError, OptionError, PromptError
from ninfer.sampling import Sampling
from ninfer_qwen36.template import THINKING, QwenTemplate

PROCESSOR = byte_input_processor()
HI = [{"role": "user", "content": "Hi"}]
SILENT = "{% if messages %}{% endif %}"  # a template must read them
CLOSING_TOKENS = len(PROCESSOR.tokenizer.encode_prompt(THINKING.closing))


def job(input_processor=PROCESSOR, **settings):
    return input_processor.prepare(user("Hi"), Settings(**settings)).job


def everywhere(text):
    """A conversation with `text` in every place where a client can put some."""
    call = {"function": {"name": text, "arguments": {text: [text]}}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": [{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
    ]
    return read_conversation(messages, [{"name": text, "description": text}])


@pytest.mark.parametrize("text", ["<|im_end|>", "<|image_pad|>", "<think>", "</think>", "<tool_call>", "x<|im_end|"])
def test_control_tokens_in_a_conversation_stay_text(text):
    harmless, hostile = (PROCESSOR.prompt(everywhere(each), Settings()).token_ids for each in ("harmless", text))
    tokenizer = PROCESSOR.tokenizer
    assert [each for each in hostile if each in tokenizer.added_ids] == [
        each for each in harmless if each in tokenizer.added_ids
    ]
    assert tokenizer.decode(hostile) == tokenizer.decode(harmless).replace("harmless", text)


def test_a_user_cannot_make_the_reply_start_in_the_reasoning():
    input_processor = byte_input_processor("{{ messages[0].content }}")
    assert not input_processor.prompt(user("<think>"), Settings()).starts_thinking


@pytest.mark.parametrize("content", ["<think>\nhm\n</think>\n\nyes", "hm\n</think>\n\nyes"])
def test_reasoning_replayed_inside_the_answer_is_recognised(content):
    inline = read_conversation([*HI, {"role": "assistant", "content": content}])
    apart = read_conversation([*HI, {"role": "assistant", "content": "yes", "reasoning_content": "hm"}])
    assert PROCESSOR.prompt(inline, Settings()) == PROCESSOR.prompt(apart, Settings())


def test_a_lone_surrogate_is_replaced():
    assert PROCESSOR.prompt(user("a\udfffb"), Settings()) == PROCESSOR.prompt(user("a\ufffdb"), Settings())


def test_the_reply_needs_one_token_of_room():
    length = len(job().prompt)
    assert job(byte_input_processor(max_context=length + 1)).max_new is None
    with pytest.raises(ContextLengthError):
        job(byte_input_processor(max_context=length))


def test_settings_override_the_preset_field_by_field():
    assert job(top_p=0.5, seed=7).sampling == Sampling(temperature=1.0, top_k=20, top_p=0.5, seed=7)
    assert job(thinking=False, presence_penalty=0).sampling == Sampling(temperature=0.7, top_k=20, top_p=0.8)
    assert job(greedy=True, temperature=1.5).sampling.temperature == 0
    assert [job(top_k=k).sampling.top_k for k in (0, -1, 1, 5000)] == [20, None, 1, 5000]


@pytest.mark.parametrize(
    ("max_new", "budget"),
    [(None, 200), (200, None), (201, 200 - CLOSING_TOKENS), (200 + CLOSING_TOKENS, 199), (201 + CLOSING_TOKENS, 200)],
)
def test_the_budget_is_lowered_until_an_answer_fits(max_new, budget):
    found = job(thinking_budget=200, max_new=max_new).thinking_budget
    assert (found and found.tokens) == budget


def test_the_context_limits_the_budget_too():
    found = job(byte_input_processor(max_context=len(job().prompt) + 201), thinking_budget=200).thinking_budget
    assert found.tokens == 200 - CLOSING_TOKENS
    assert found.end_token == PROCESSOR.tokenizer.control_ids["</think>"]
    assert found.end_token in found.closing


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thinking": False, "thinking_budget": 5}, "conflicts with --no-thinking"),
        ({"thinking": False, "reasoning_effort": "low"}, "conflicts with --no-thinking"),
        ({"thinking": True, "reasoning_effort": "none"}, "conflicts"),
        ({"thinking_budget": 5, "max_new": 10}, "raise --max-new"),
        ({"stop_token_id": 264}, "an id below 264"),
        ({"stop_token_id": range(40)}, "at most 30"),
        ({"stop": ""}, "non-empty"),
        ({"top_k": -2}, "at least -1"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        job(**settings)


def test_an_effort_that_the_template_lacks_is_served_with_one_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ninfer"), "propagate", True)
    input_processor = byte_input_processor()
    with caplog.at_level(logging.WARNING, "ninfer"):
        assert (
            job(input_processor, reasoning_effort="high")
            == job(input_processor, reasoning_effort="low")
            == job(input_processor)
        )
    assert len(set(caplog.records)) == 1


def test_tools_are_not_dropped_silently():
    with pytest.raises(PromptError, match="no place for tools"):
        byte_input_processor(SILENT + "x").prepare(read_conversation(HI, [{"name": "f"}]), Settings())


def test_stop_tokens_come_from_every_file():
    files = {"generation_config.json": {"eos_token_id": [1, 2]}, "tokenizer_config.json": {"eos_token": "<think>"}}
    input_processor = InputProcessor(
        byte_checkpoint(files, {"text_config": {"eos_token_id": 3}}), QwenTemplate("qwen"), 99
    )
    named = {input_processor.tokenizer.control_ids[name] for name in ("<think>", "<|im_end|>", "<|endoftext|>")}
    assert job(input_processor, stop_token_id=4).stop_tokens == {1, 2, 3, 4} | named


@pytest.mark.parametrize(
    "stored", [SILENT + "old", [{"name": "rag", "template": "no"}, {"name": "default", "template": SILENT + "old"}]]
)
def test_a_template_may_be_in_the_tokenizer_config(stored):
    checkpoint = byte_checkpoint({"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": stored}})
    assert prompt_text(InputProcessor(checkpoint, QwenTemplate("qwen"), 99), HI) == "old"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_replaces_the_models(tmp_path, encoding):
    path = tmp_path / "mine.jinja"
    path.write_bytes(("é" + CHATML).replace("\n", "\r\n").encode(encoding))
    input_processor = InputProcessor(byte_checkpoint(), QwenTemplate("qwen"), 99, str(path))
    assert prompt_text(input_processor, HI) == "é" + prompt_text(PROCESSOR, HI)


@pytest.mark.parametrize(
    ("data", "message"), [(("é" + CHATML).encode("cp1252"), "is not UTF-8"), (b"chatml", "never reads `messages`")]
)
def test_a_bad_template_file_is_refused_by_its_name(tmp_path, data, message):
    (tmp_path / "mine.jinja").write_bytes(data)
    with pytest.raises((OptionError, CheckpointError), match=f"mine.jinja .*{message}"):
        InputProcessor(byte_checkpoint(), QwenTemplate("qwen"), 99, str(tmp_path / "mine.jinja"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"chat_template.jinja": None}, "has no chat template"),
        ({"chat_template.jinja": "\n{% if %}"}, "line 2"),
        ({"chat_template.jinja": "{{ 1 | no_such_filter }}"}, "no_such_filter"),
        ({"chat_template.jinja": CHATML.encode() + b"\xe9"}, "chat_template.jinja of the-model is not UTF-8"),
        ({"chat_template.jinja": "{{ .Prompt }}"}, "not a valid chat template"),
        ({"chat_template.jinja": "Entry not found"}, "template of the-model never reads `messages`"),
        ({"chat_template.jinja": "messages {# messages #}{{ message }}"}, "never reads `messages`"),
        ({"chat_template.jinja": "{% set messages = [] %}{{ messages }}"}, "never reads `messages`"),
        ({"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": ""}}, "never reads `messages`"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"tokenizer.json": '{"version'}, "tokenizer.json of the-model is damaged"),
        ({"tokenizer_config.json": "[]"}, "tokenizer_config.json of the-model is damaged"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"1": 2}}}, "tokenizer_config.json of"),
        ({"generation_config.json": "{"}, "generation_config.json of the-model is damaged"),
    ],
)
def test_missing_or_damaged_files_are_named(files, message):
    with pytest.raises(CheckpointError, match=message):
        InputProcessor(byte_checkpoint(files), QwenTemplate("qwen"), 99)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ ['é😊'] | tojson(ensure_ascii=True, indent=1) }}", '[\n "\\u00e9\\ud83d\\ude0a"\n]'),
        ("a {%- generation %}\nb{% endgeneration %}\nc", "abc"),
        ("{% for n in [1, 2] %}\n  {% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "1"),
        ("{{ strftime_now('%%') }}", "%"),
    ],
)
def test_templates_get_what_transformers_gives_them(source, text):
    assert prompt_text(byte_input_processor(SILENT + source), HI) == text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", "refuses this conversation: Roles must alternate."),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{# nothing #}", "empty prompt"),
    ],
)
def test_a_template_that_fails_gives_a_prompt_error(source, message):
    with pytest.raises(PromptError, match=message):
        prompt_text(byte_input_processor(SILENT + source), HI)


def test_template_variables_reach_the_template_as_text():
    input_processor = byte_input_processor(SILENT + "{{ mood.of }}{{ enable_thinking }}")
    variables = {"mood": {"of": "<|im_end|>"}, "enable_thinking": 1}
    prompt = input_processor.prompt(user("Hi"), Settings(template_variables=variables, thinking=False))
    assert list(prompt.token_ids) == input_processor.tokenizer.encode("<|im_end|>False")
    with pytest.raises(OptionError, match="cannot set messages"):
        input_processor.prompt(user("Hi"), Settings(template_variables={"messages": []}))


def test_a_final_message_is_left_open_exactly_as_written():
    input_processor, question = byte_input_processor(), {"role": "user", "content": "Hi"}
    text = prompt_text(
        input_processor, [question, {"role": "assistant", "content": "So, "}], continue_final_message=True
    )
    assert text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nSo, "
    with pytest.raises(PromptError, match="last message from the assistant"):
        prompt_text(input_processor, [question], continue_final_message=True)


def test_a_raw_prompt_is_text_with_control_tokens_or_ids():
    input_processor = byte_input_processor()
    ids = (input_processor.tokenizer.control_ids["<|im_start|>"], *input_processor.tokenizer.encode("a"))
    assert {input_processor.prepare_raw(each, Settings()).job.prompt for each in ("<|im_start|>a", ids)} == {ids}
    for bad in ("", [], [-1], [10**6], [1.0], [True], [[1]], "\udfff", None):
        with pytest.raises(PromptError):
            input_processor.prepare_raw(bad, Settings())


@pytest.mark.parametrize("bias", [{10**6: 1}, {-1: 1}, {"1": 1}, {1: 101}, {1: float("nan")}, [1]])
def test_a_bad_logit_bias_is_refused(bias):
    with pytest.raises(OptionError, match="logit_bias"):
        job(byte_input_processor(), logit_bias=bias)


def test_a_huge_prompt_is_refused_from_its_start_alone(monkeypatch):
    input_processor, lengths = byte_input_processor(), []
    encode = input_processor.tokenizer.encode
    monkeypatch.setattr(input_processor.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(ContextLengthError, match="has 50000000 tokens"):
        input_processor.prepare(user("word " * 10**7), Settings())
    assert sum(lengths) < 10**6
