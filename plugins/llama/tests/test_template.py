import pytest
from support.chat import byte_checkpoint, prompt_text, scripted_stream, user

from ninfer.chat.input_processor import InputProcessor
from ninfer.plugin import CheckpointError, OptionError, Sampling, Settings
from ninfer_llama.template import TEMPLATES

(LLAMA,) = TEMPLATES
PROCESSOR = InputProcessor(byte_checkpoint(), LLAMA, 999)


@pytest.mark.parametrize(
    ("config", "preset"),
    [
        (None, Sampling()),
        ({"do_sample": False, "temperature": 0.6}, Sampling()),
        ({"do_sample": True, "top_k": 0}, Sampling(temperature=1.0)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 50}, Sampling(temperature=0.6, top_k=50)),
    ],
)
def test_the_preset_is_the_generation_config(config, preset):
    assert LLAMA.preset(byte_checkpoint({"generation_config.json": config}), False) == preset


def test_a_senseless_generation_config_is_named():
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        LLAMA.preset(byte_checkpoint({"generation_config.json": {"do_sample": True, "top_p": "high"}}), False)


def test_a_developer_message_is_a_system_message():
    assert prompt_text(PROCESSOR, [{"role": "developer", "content": "Hi"}]).startswith("<|im_start|>system\nHi")


def test_all_output_is_answer():
    output = "<think>a</think>b"
    assert scripted_stream(PROCESSOR, [PROCESSOR.tokenizer.encode_prompt(output)]).reply().text == output


@pytest.mark.parametrize("settings", [{"thinking": True}, {"thinking_budget": 5}])
def test_thinking_cannot_be_demanded(settings):
    with pytest.raises(OptionError, match="reason"):
        PROCESSOR.prepare(user("Hi"), Settings(**settings))
