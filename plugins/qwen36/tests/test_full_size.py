"""At the real 27B geometry, each layer agrees with transformers on the same weights. Needs a GPU and PyTorch.

A deep random network amplifies rounding, so every layer is given transformers' own input.
"""

import functools
import zlib

import attrs
import numpy as np
import pytest

from ninfer.check.inputs import read
from ninfer.plugin import BF16, Projection, Residual, Scratch, hookimpl
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import open_runner, relative_error
from ninfer_qwen36.config import CONFIG_27B

torch = pytest.importorskip("torch")

# (start, width, is prefill, records pending): a long chunk, a short one, then rounds.
PASSES = [(0, 300, True, 0), (300, 41, True, 0), (341, 1, False, 0), (342, 4, False, 1), (346, 1, False, 4)]


@functools.lru_cache(maxsize=1)
def make_weights(name, shape):
    generator = torch.Generator("cuda").manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, device="cuda") * (shape[-1] ** -0.5 if len(shape) > 1 else 0.2)
    return (values + (-3 if name.endswith("dt_bias") else name.endswith("linear_attn.norm.weight"))).bfloat16()


def as_published(name, weights):
    """What the groupwise-int files hold, worked out here and not by the code under test."""
    weights = weights.float()
    if weights.dim() != 2 or name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
        return weights
    rows = torch.arange(len(weights), device="cuda")
    four_bits = {"q_proj": rows // 256 % 2 == 0, "in_proj_qkv": rows < 4096}
    four_bits |= dict.fromkeys(["k_proj", "gate_proj", "up_proj"], rows >= 0)
    highest = torch.where(four_bits.get(name.split(".")[-2], rows < 0), 7.0, 15.0)[:, None, None]
    groups = weights.reshape(len(weights), -1, 64)
    scales = (groups.abs().amax(2, keepdim=True) / highest).half().float()
    return ((groups * (1 / scales)).round().clamp(-highest - 1, highest) * scales).reshape(weights.shape)


@attrs.define
class SeededTensor:
    name: str
    shape: tuple
    format: str = "bf16"

    def read(self, start, stop):
        return make_weights(self.name, self.shape)[start:stop].view(torch.int16).cpu().numpy().view(BF16)


class SeededCheckpoint:
    """The plugin, its loader and the checkpoint."""

    name = location = "seeded"
    config = CONFIG_27B | {"vocab_size": 256}

    def __init__(self, reference):
        shapes = {f"model.{name}": tuple(each.shape) for name, each in reference.state_dict().items()}
        shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
        self.tensors = {name: SeededTensor(name, shape) for name, shape in shapes.items()}

    @hookimpl
    def ninfer_loaders(self):
        return [self]

    def claims(self, location):
        return 100

    def open(self, location):
        return self

    def resource(self, name):
        return None


def run_layer(loaded_model, layer, inputs):
    """What the layer adds to the residual stream, for each pass."""
    device, added = loaded_model.device, []
    for start, width, prefill, pending in PASSES:
        batch = make_batch(device, [(0, start, width, pending)], width, loaded_model.table, prefill)
        given = device.scratch(Scratch.EMBEDDED, (width, inputs.shape[1]), np.float32)
        device.upload(given, inputs[start : start + width])
        residual = Residual(batch, Projection.of(given))
        layer(batch, residual)
        residual.normed(loaded_model.model.norm)
        stream = read(device, Projection.of(device.scratch(Scratch.RESIDUAL, given.shape, np.float32)))
        added.append(stream - inputs[start : start + width])
    return added


@pytest.mark.parametrize("kind", ["cuda"], indirect=True)
@torch.no_grad()
def test_each_layer(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3_5TextConfig(**SeededCheckpoint.config, attn_implementation="sdpa")
    with torch.device("meta"):
        reference = transformers.Qwen3_5TextModel(config)
    tokens = PASSES[-1][0] + PASSES[-1][1]
    hidden = make_weights("input", (tokens, config.hidden_size)).float()[None] * config.hidden_size**0.5
    rotary = type(reference.rotary_emb)(config).cuda()(hidden, torch.arange(tokens, device="cuda").expand(3, 1, -1))

    errors = []
    wide_rounds = {"spec": "ngram", "draft_tokens": 3}  # which makes room for four records
    options = {"weights": "groupwise-int", "scale_search": False, "max_context": 512, **wide_rounds}
    with open_runner(kind, "seeded", [SeededCheckpoint(reference)], **options) as runner:
        runner.map_pages(0, range(8), 0)
        for index, (theirs, ours) in enumerate(zip(reference.layers, runner.loaded_model.model.layers, strict=True)):
            names = {name: f"model.layers.{index}.{name}" for name in theirs.state_dict()}
            shapes = {name: each.shape for name, each in theirs.state_dict().items()}
            weights = {name: as_published(full, make_weights(full, shapes[name])) for name, full in names.items()}
            output = torch.func.functional_call(theirs, weights, (hidden,), {"position_embeddings": rotary})
            expected = (output - hidden)[0].cpu().numpy()
            added = run_layer(runner.loaded_model, ours, hidden[0].cpu().numpy())
            pairs = zip(added, PASSES, strict=True)
            errors.append([relative_error(each, expected[start : start + width]) for each, (start, width, *_) in pairs])
            hidden = output
    print("largest relative error of what a layer adds, for each pass:", np.max(errors, axis=0).round(4))
    assert np.max(errors) < 0.015
