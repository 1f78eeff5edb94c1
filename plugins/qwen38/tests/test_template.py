import pytest
from support.chat import byte_checkpoint, prompt_text

from ninfer.chat.input_processor import InputProcessor
from ninfer_qwen38.template import TEMPLATES


@pytest.mark.parametrize(
    ("effort", "seen"),
    [
        (None, "unset unset"),
        ("none", "False unset"),
        ("minimal", "True low"),
        ("low", "True low"),
        ("medium", "True medium"),
        ("high", "True xhigh"),
        ("xhigh", "True xhigh"),
        ("max", "True xhigh"),
    ],
)
def test_every_effort_reaches_the_template_as_one_that_it_knows(effort, seen):
    source = "{{ enable_thinking | default('unset') }} {{ reasoning_effort | default('unset') }}"
    source += "{% if messages %}{% endif %}"
    input_processor = InputProcessor(byte_checkpoint({"chat_template.jinja": source}), TEMPLATES[0], 99)
    assert prompt_text(input_processor, [{"role": "user", "content": "Hi"}], reasoning_effort=effort) == seen
