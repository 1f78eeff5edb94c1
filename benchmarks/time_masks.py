"""Times the token masks of a round with the real vocabulary: `python benchmarks/time_masks.py $NINFER_TEST_DATA`."""

import argparse
import json
import lzma
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ninfer.chat.from_json import read_conversation
from ninfer.chat.input_processor import InputProcessor
from ninfer.chat.settings import Settings
from ninfer_qwen36.template import QwenTemplate

PATCH_GRAMMAR = 'start: "*** Begin Patch" LF line+ "*** End Patch" LF?\nline: "+" /(.*)/ LF\n%import common.LF'


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def call(key, value):
    return f"<tool_call>\n<function=write>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


def cases():
    """Yields (name, output, tools, settings)."""
    person = record(age={"type": "integer"}, role={"enum": ["admin", "user"]}, bio={"type": ["string", "null"]})
    people = [{"age": age, "role": "user", "bio": "She writes about the trams of Lisbon."} for age in range(100)]
    document = json.dumps({"people": people}, indent=2)
    yield "JSON schema", document, None, {"json_schema": record(people={"type": "array", "items": person})}
    yield "JSON object", document, None, {"json_object": True}
    source = Path(argparse.__file__).read_text()[:20_000]
    strict = {"name": "write", "strict": True, "parameters": record(content={"type": "string"})}
    yield "strict call", call("content", source), [strict], {}
    strict = strict | {"parameters": record(content={"type": "string", "maxLength": 100_000})}
    yield "strict call with maxLength", call("content", source[:5000]), [strict], {}
    patch = "*** Begin Patch\n" + "".join(f"+{line}\n" for line in source.splitlines()) + "*** End Patch"
    form = {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR}
    yield "custom tool", call("input", patch), [{"type": "custom", "name": "write", "format": form}], {}


def weightless_checkpoint(folder):
    """The test data has Qwen's config and template without weights, and its tokenizer in compressed form."""
    files = {path.name: path.read_bytes() for path in (folder / "Qwen3.6-27B").iterdir() if path.is_file()}
    files["tokenizer.json"] = lzma.decompress((folder / "tokenizer/tokenizer.json.xz").read_bytes())
    return SimpleNamespace(location="Qwen3.6-27B", config=json.loads(files["config.json"]), resource=files.get)


def main(data):
    input_processor = InputProcessor(weightless_checkpoint(data / "data/checkpoints"), QwenTemplate("qwen"), 8192)
    input_processor.constraint_compiler()
    for name, output, tools, settings in cases():
        tokens = input_processor.tokenizer.encode_prompt(output)
        conversation = read_conversation([{"role": "user", "content": "Hi"}], tools)
        for drafts in (3, 15):
            started = time.perf_counter()
            constraint = input_processor.prepare(conversation, Settings(thinking=False, **settings)).job.constraint
            prepared, rounds = 1000 * (time.perf_counter() - started), []
            for at in range(0, len(tokens), drafts + 1):
                started = time.thread_time()
                masks = np.full((drafts + 1, input_processor.tokenizer.size // 32 + 1), 0xFFFFFFFF, np.uint32)
                constraint.fill_masks(tokens[at : at + drafts], masks)
                constraint.advance(tokens[at : at + drafts + 1])
                rounds.append(1000 * (time.thread_time() - started))
            figures = f"mean {np.mean(rounds):.2f}, p99 {np.percentile(rounds, 99):.2f}, worst {max(rounds):.1f} ms"
            print(f"{name}, {drafts:2} drafts: {figures}; prepared in {prepared:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test_data", type=Path)
    main(parser.parse_args().test_data)
