import pytest
from support.chat import MemoryCheckpoint, byte_input_processor, prompt_text

from ninfer.plugin import Sampling
from ninfer_qwen36.template import TEMPLATES

# Objects to the same histories as Qwen's own template, in the same words.
STRICT = (
    "{% if 'user' not in messages | map(attribute='role') %}"
    "{{ raise_exception('No user query found in messages.') }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('System message must be at the beginning.') }}"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("roles", ["user system user system", "developer developer user", "tool tool"])
def test_every_turn_is_rendered_where_it_stands(roles):
    messages = [{"role": role, "content": f"text {index}"} for index, role in enumerate(roles.split())]
    turns = [f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages]
    assert prompt_text(byte_input_processor(STRICT), messages) == "".join(turns).replace("developer", "system")


@pytest.mark.parametrize(
    ("model_type", "thinking", "temperature", "top_p", "presence_penalty"),
    [
        ("qwen3_5", True, 1.0, 0.95, 0.0),
        ("qwen3_5_moe", True, 1.0, 0.95, 1.5),
        ("qwen3_5", False, 0.7, 0.8, 1.5),
        ("qwen3_5_moe", False, 0.7, 0.8, 1.5),
    ],
)
def test_presets(model_type, thinking, temperature, top_p, presence_penalty):
    expected = Sampling(temperature=temperature, top_k=20, top_p=top_p, presence_penalty=presence_penalty)
    for template in TEMPLATES:
        assert template.preset(MemoryCheckpoint({}, {"model_type": model_type}), thinking) == expected
