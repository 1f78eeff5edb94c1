"""Context stores as release f850148 wrote them, in version 1, on a GPU and with the CPU's kernels.

To write them again, give a Python that has that release, in tests/: `python -m support.released_stores PYTHON`.
Never do so with later code to make a test pass: users' stores would then give wrong text.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from support import checkpoints

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
# The checkpoint has consumed all of the prompt but its last token: one whole page, and part of another.
JOB = {"prompt": checkpoints.PROMPT[:71], "forced": checkpoints.CONTINUATION[:3], "max_new": 4, "top_logprobs": 20}
SHARED_OPTIONS = {"max_context": 256, "host_context_mib": 4}
ON_A_GPU = {codec: {"kv_dtype": codec} for codec in ("bf16", "int8", "fp8", "nvfp4", "k8v4")}
# A drafter's bytes change no token, so this case pins only the identity, and where the target's bytes lie among them.
ON_A_GPU["mtp"] = {"kv_dtype": "int8", "spec": "mtp"}
_LOGPROBS = "logprobs.json"  # for each store, the release's own answer to JOB: [max_new, top_logprobs]

_RELEASED_PROGRAM = """
import json, sys
from ninfer.engine.messages import Job, Tokens
from ninfer.testing.devices import open_runtime

kind, model, options, job = json.loads(sys.argv[1])
with open_runtime(kind, model, **options) as runtime:
    updates = runtime.submit(Job(**job | {"prompt": tuple(job["prompt"]), "forced": tuple(job["forced"])}))
    rankings = [each for update in updates if isinstance(update, Tokens) for each in update.logprobs]
print(json.dumps([[logprob for _, logprob in each.top] for each in rankings]))
"""


def write_model(folder):
    """One Gated DeltaNet layer comes first, so every store has the same state, and the archive holds it once."""
    config, tensors, template = checkpoints.qwen()
    config |= {"num_hidden_layers": 2, "layer_types": config["layer_types"][:2]}
    return checkpoints.write(folder, config, {k: v for k, v in tensors.items() if ".layers.2." not in k}, template)


def extract(folder):
    """Returns the release's log-probabilities, by the name of the store."""
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:  # without its old time, by which the store would expire it
            (path := folder / member.name).parent.mkdir(exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return json.loads((folder / _LOGPROBS).read_bytes())


def main(python):
    cases = {name: ("cuda", options) for name, options in ON_A_GPU.items()} | {"native": ("native", {})}
    with tempfile.TemporaryDirectory() as scratch:
        model, store, logprobs = write_model(Path(scratch, "model")), Path(scratch, "store"), {}
        for name, (kind, options) in cases.items():
            arguments = json.dumps([kind, str(model), SHARED_OPTIONS | options | {"context_store": str(store)}, JOB])
            printed = subprocess.check_output([python, "-c", _RELEASED_PROGRAM, arguments], cwd=scratch)
            logprobs[name] = json.loads(printed)
        (store / _LOGPROBS).write_text(json.dumps(logprobs))
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for path in [store / _LOGPROBS, *sorted(store.glob("v1-*/*"))]:
                archive.add(path, path.relative_to(store))


if __name__ == "__main__":
    main(*sys.argv[1:])
