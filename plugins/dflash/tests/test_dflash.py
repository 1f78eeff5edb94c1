"""The convolution and the selector against float64, and drafters that do not fit their model."""

import json
import shutil
import types

import numpy as np
import pytest

from ninfer.check.inputs import make_projection, on_device, read
from ninfer.errors import NinferError
from ninfer.ops.slots import SLOT, SlotTable
from ninfer.plugin import Weights, gumbel_noise, score
from ninfer.registry import Registry
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import plan_for, relative_error
from ninfer_dflash.convolution import BlockConvolution
from ninfer_dflash.selector import Selector


@pytest.fixture
def weights(device):
    return Weights(
        device=device,
        checkpoint=None,
        architecture="any",
        find_format=Registry().weight_formats.__getitem__,
        scheme=None,
        random=True,
    )


def stored(weights, name, *shape):
    return weights.tensor(name, *shape).stored.read(0, shape[0]).astype(np.float64)


def test_the_convolution_looks_one_row_back_within_its_block(device, weights):
    convolution = BlockConvolution(weights, "conv", 128)
    weights.load(lambda done, total: None)
    x = np.random.default_rng(0).normal(size=(2, 3, 128)).astype(device.activation_dtype)
    block = make_batch(device, [(0, 0, 3), (0, 0, 3)], 3)

    def unchanged(batch, y):
        return make_projection(device, {"y": device.download(y)})

    out = read(device, convolution.around(unchanged, block, on_device(device, x.reshape(6, 128))))
    expected = x.astype(np.float64)
    changes = (expected @ stored(weights, "conv.kernel_projection.weight", 32, 128).T).reshape(2, 3, 2, 2, 8)
    for taps in np.moveaxis(stored(weights, "conv.base_kernel", 2, 2, 128) + changes.repeat(16, axis=4), 2, 0):
        expected = taps[:, :, 0] * expected + taps[:, :, 1] * np.roll(expected, 1, axis=1) * [[0], [1], [1]]
    assert relative_error(out, expected.reshape(6, 128)) < 0.005


def test_the_selector_walks_from_the_anchor(device, weights):
    selector = Selector(types.SimpleNamespace(selector_rank=64, hidden=128, vocabulary=300), weights)
    weights.load(lambda done, total: None)
    shapes = {"hidden_projection.weight": (64, 128), "predecessor_codebook": (300, 64), "successor_codebook": (300, 64)}
    projection, predecessors, successors = (
        stored(weights, f"candidate_selector.{name}", *shape) for name, shape in shapes.items()
    )
    rng, table, slots = np.random.default_rng(0), SlotTable.allocate(device, 2, 32, 300), np.zeros(2, SLOT)
    slots["temperature"], slots["seed"] = [0, 0.8], 5
    device.upload(table.slots, slots)
    device.upload(table.history, np.full((2, 32), 77, np.int32))
    block, logits = make_batch(device, [(0, 9, 8), (1, 9, 8)], 8, table), rng.normal(size=(16, 300))
    hidden = rng.integers(-20, 20, (16, 128)).astype(device.activation_dtype)
    scores = score(block, make_projection(device, {"head": logits}), 300, shift=0)
    paths = device.download(selector(block, on_device(device, hidden), scores)).reshape(2, 8).tolist()

    for slot, path in enumerate(paths):
        expected = [77]
        for row in range(8 * slot + 1, 8 * slot + 8):
            best = np.argsort(-logits[row])[:16]
            wanted = predecessors[expected[-1]] * (projection @ hidden[row].astype(np.float64))
            totals = logits[row, best] + successors[best] @ wanted
            expected.append(best[np.argmax(totals / 0.8 + gumbel_noise(5, 9 + row % 8, best) if slot else totals)])
        assert path == expected != [77, *logits[8 * slot + 1 : 8 * slot + 8].argmax(axis=1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 5120}, "hidden_size in config.json is 5120, and ninfer needs the model's 192"),
        ({"architectures": ["DFlashDraftModel"]}, "is a drafter for --spec dflash, not"),
        ({"architectures": None}, "architectures in config.json"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type in config.json is 'yarn'"),
        ({"dflash_config": {"target_layer_ids": [0, 3]}}, "distinct layers below 3"),
    ],
)
def test_a_drafter_that_cannot_work_is_refused(small_qwen, small_dflash2, tmp_path, change, message):
    config = shutil.copytree(small_dflash2, tmp_path / "drafter") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(NinferError, match=message):
        plan_for(None, small_qwen, spec="dflash2", draft_model=config.parent)


def test_the_drafter_must_be_named(small_qwen):
    with pytest.raises(NinferError, match="--draft-model"):
        plan_for(None, small_qwen, spec="dflash2")
