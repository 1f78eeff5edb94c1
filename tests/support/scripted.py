"""A model plugin that says what a test tells it to. It runs in the real engine, under the real sampler and masks."""

import time

import attrs
import numpy as np

from ninfer.chat.tokenizer import Tokenizer
from ninfer.plugin import ModelInfo, hookimpl
from ninfer_qwen36.template import QwenTemplate
from support import checkpoints

ROWS = checkpoints.VOCABULARY_ROWS
NAN = "\x00"  # in a script: the logits turn NaN here

TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}{% if mood %}[mood {{ mood }}]{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and preserve_thinking is not false %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}{% for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]
{%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"""


def write_checkpoint(folder, template=TEMPLATE, paged=False):
    """One token for each byte, and a head that passes the hidden state on as logits.

    Only a `paged` one has a context cache. It reads no script after a hit.
    """
    head = {"lm_head.weight": np.eye(ROWS, dtype=np.float32)}
    return checkpoints.write(folder, {"model_type": "scripted", "paged": paged}, head, template)


def call(name, /, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@attrs.define
class Script:
    """What the model does. A test may change it between requests."""

    answer: object = "Hello."  # text, or a function from the prompt to text
    reasoning: str = "Hm."  # comes first if the prompt leaves the thinking open
    endless: bool = False  # repeat the answer instead of ending the turn
    pass_seconds: float = 0.0  # how long each round and each prefill chunk takes
    fault: Exception | None = None  # raised by the next pass
    prompts: list = attrs.field(factory=list)  # as token ids, of the requests that have started


class ScriptedPlugin:
    name = "scripted"

    def __init__(self):
        self.script = Script()

    @hookimpl
    def ninfer_architectures(self):
        return [self]

    @hookimpl
    def ninfer_templates(self):
        return [QwenTemplate(self.name)]

    def claims(self, checkpoint):
        return int(checkpoint.config.get("model_type") == self.name)

    def describe(self, checkpoint):
        return ModelInfo(self.name, max_context=262144, layers=1)

    def build(self, weights, memory):
        return _Model(self, weights, memory)


class _Model:
    def __init__(self, plugin, weights, memory):
        self.stored_head = weights.tensor("lm_head.weight", ROWS, ROWS)
        self.head = self.embedding = weights.matrix({"head": self.stored_head})
        self._plugin = plugin
        self._tokenizer = Tokenizer(weights.checkpoint)
        self._request = memory.state((1,), np.int32)  # an index into the lines, which moves with a preempted request
        if weights.checkpoint.config["paged"]:
            memory.kv_cache(1, 64)
        self._lines = []  # (prompt length, tokens said once, tokens repeated after them)

    def forward(self, batch, taps):
        hidden = batch.activations("hidden", ROWS)
        batch.device.compute(self._speak, batch, hidden)
        return hidden

    def _speak(self, batch, hidden):
        script = self._plugin.script
        if script.fault:
            raise script.fault
        time.sleep(script.pass_seconds)
        hidden.array[:] = 0
        for span in batch.live_spans():
            known = batch.table.slots.array[span.slot]["known"]
            if span.start == 0 and known:  # a warm-up has no tokens
                self._request.array[span.slot] = len(self._lines)
                self._learn_lines(batch.table.history.array[span.slot, :known].tolist())
            if not batch.prefill:
                for offset, row in enumerate(hidden.array[span.rows]):
                    token = self._token_at(int(self._request.array[span.slot, 0]), span.start + offset + 1)
                    row[token] = np.nan if self._tokenizer.token_bytes(token) == NAN.encode() else 60

    def _learn_lines(self, prompt_ids):
        script, prompt, encode = self._plugin.script, self._tokenizer.decode(prompt_ids), self._tokenizer.encode_prompt
        script.prompts.append(prompt_ids)
        answer = script.answer(prompt) if callable(script.answer) else script.answer
        thought = f"{script.reasoning}\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        repeated = answer if script.endless else "<|im_end|>"
        self._lines.append((len(prompt_ids), encode(thought + answer), encode(repeated)))

    def _token_at(self, request, position):
        prompt_length, once, repeated = self._lines[request]
        index = position - prompt_length
        return once[index] if index < len(once) else repeated[(index - len(once)) % len(repeated)]
