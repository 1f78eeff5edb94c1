"""Checkpoints that exist only in memory, and a scripted engine, for testing the chat layer without a model."""

import functools
import json
import lzma

import attrs
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from ninfer.chat.from_json import read_conversation
from ninfer.chat.input_processor import InputProcessor
from ninfer.chat.settings import Settings
from ninfer.chat.stream import Stream
from ninfer.messages import Finished, Started, Statistics, Tokens
from ninfer_qwen36.template import QwenTemplate

CHATML = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call><{{ call.function.name }}>{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is not false %}<think>\n{% endif %}"
)


@attrs.frozen
class MemoryCheckpoint:
    files: dict
    config: dict = attrs.field(factory=dict)
    location: str = "the-model"

    def resource(self, name):
        content = self.files.get(name)
        if isinstance(content, dict):
            content = json.dumps(content)
        return content.encode() if isinstance(content, str) else content


def byte_tokenizer_json():
    """One token for each byte, then Qwen's control tokens, flagged as Qwen flags them."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>"])
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False) for text in ("<tool_call>", "<think>", "</think>", "</tool_call>")]
    )
    return tokenizer.to_str()


def byte_checkpoint(files=None, config=None):
    defaults = {"tokenizer.json": byte_tokenizer_json(), "chat_template.jinja": CHATML}
    return MemoryCheckpoint(defaults | (files or {}), config or {})


def byte_input_processor(source=CHATML, max_context=4096):
    return InputProcessor(byte_checkpoint({"chat_template.jinja": source}), QwenTemplate("qwen"), max_context)


def folder_checkpoint(folder, files=None):
    found = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".json", ".jinja")}
    return MemoryCheckpoint(found | (files or {}), json.loads(found["config.json"]))


@functools.cache
def real_tokenizer_json(test_data):
    return lzma.decompress((test_data / "data/checkpoints/tokenizer/tokenizer.json.xz").read_bytes()).decode()


def user(text, tools=None):
    return read_conversation([{"role": "user", "content": text}], tools)


def prompt_text(input_processor, messages, tools=None, **settings):
    prompt = input_processor.prompt(read_conversation(messages, tools), Settings(**settings))
    return input_processor.tokenizer.decode(prompt.token_ids)


class ScriptedHandle:
    """Gives the updates whether or not it is cancelled, as an engine that runs ahead of its reader does."""

    def __init__(self, updates):
        self.cancelled = False
        self._updates = iter(updates)

    def next(self, timeout=None):
        return next(self._updates)

    def cancel(self):
        self.cancelled = True


def scripted_stream(input_processor, groups, reason="stop", tools=None, **settings):
    updates = [Started(), *(Tokens(tuple(group)) for group in groups), Finished(reason, Statistics())]
    return Stream(ScriptedHandle(updates), input_processor.prepare(user("Hi", tools), Settings(**settings)))


def masks_along(input_processor, constraint, drafts=()):
    """bool [1 + drafts, vocabulary]: the tokens that may follow each prefix of the drafts."""
    masks = np.full((len(drafts) + 1, input_processor.tokenizer.size // 32 + 2), 0xFFFFFFFF, np.uint32)
    constraint.fill_masks(list(drafts), masks)
    return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little").astype(bool)


def allows(input_processor, output, tools=None, **settings):
    """Whether the request's masks let a model write this output and then end its turn."""
    constraint = input_processor.prepare(user("Hi", tools), Settings(**settings)).job.constraint
    for token in input_processor.tokenizer.encode_prompt(output + "<|im_end|>"):
        if not masks_along(input_processor, constraint)[0, token]:
            return False
        constraint.advance([token])
    return True


def wander(input_processor, rng, phrases, tools=None, **settings):
    """The reply of a model that picks at random what the masks allow, and is fond of `phrases`."""
    job = input_processor.prepare(user("Hi", tools), Settings(**settings)).job
    phrases = [input_processor.tokenizer.encode_prompt(phrase) for phrase in (*phrases, "</think>", "<|im_end|>")]
    output, phrase = [], []
    while not (output and output[-1] in job.stop_tokens):
        allowed = masks_along(input_processor, job.constraint)[0]
        if not (phrase and allowed[phrase[0]]):
            fitting = [each for each in phrases if allowed[each[0]]]
            any_token = [int(rng.choice(np.flatnonzero(allowed)))]
            phrase = rng.choice(fitting) if fitting and rng.random() < 0.8 else any_token
        token, *phrase = phrase
        output.append(token)
        job.constraint.advance([token])
    return scripted_stream(input_processor, [output], tools=tools, **settings).reply()
