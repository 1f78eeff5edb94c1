"""Qwen3.8 has the chat format of 3.6. Its own Jinja template adds reasoning efforts, and keeps past reasoning."""

from ninfer.plugin import Template
from ninfer_qwen36.template import QwenTemplate

TEMPLATES: list[Template] = [QwenTemplate("qwen3.8")]
