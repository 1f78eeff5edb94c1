"""The tower, and the text model along a prompt with media, against transformers and float64."""

import contextlib
import json
import shutil

import attrs
import numpy as np
import pytest
from support import checkpoints, multimodal
from support.runs import draft_logits

from ninfer.check.inputs import on_device
from ninfer.devices.card import Card
from ninfer.errors import NinferError
from ninfer.plugin import Projection, Weights
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import KINDS, open_runner, open_test_device, plan_for, relative_error, require
from ninfer.testing.emulator import EMULATED_CARD, EmulatedDevice
from ninfer.testing.runs import logits_along
from ninfer_qwen36.vision import workspace
from ninfer_qwen36.vision.attention import PatchAttention
from ninfer_qwen36.vision.config import TowerConfig
from ninfer_qwen36.vision.layers import Product

EXPECTED = np.load(multimodal.EXPECTED)
WITH_WARPGROUPS = attrs.evolve(EMULATED_CARD, capability=90, dependent_launch=True, shared_bytes=227 << 10)
SMALL = {"vision": True, "max_media_tokens": 256, "max_context": 256, "prefill_chunk": 128}


def open_kind(kind):
    require(kind.removesuffix("_sm90"))
    return contextlib.closing(EmulatedDevice(WITH_WARPGROUPS) if kind == "emulator_sm90" else open_test_device(kind))


@pytest.mark.parametrize("kind", [*KINDS, "emulator_sm90"])
@pytest.mark.parametrize("head_dim", [72, 64])
def test_attention_within_each_picture(kind, head_dim, monkeypatch):
    monkeypatch.setattr("ninfer_qwen36.vision.attention._ROWS_A_LAUNCH", 256)  # which cuts the larger clips
    monkeypatch.setattr("ninfer_qwen36.vision.attention._SCORES_AT_ONCE", 1 << 14)
    if (kind, head_dim) == ("emulator", 64):
        pytest.skip("it would take another compilation, for little")
    config = TowerConfig(layers=1, hidden=2 * head_dim, mlp=16, heads=2, grid_side=2, output=16)
    rng = np.random.default_rng(0)
    with open_kind(kind) as device:
        weights = Weights(device=device, checkpoint=None, architecture="", find_format=None, scheme=None, random=True)
        attention = PatchAttention(config, weights)
        weights.load(lambda done, total: None)
        for tokens in [(1, 1, 1), (11, 1, 3), (3, 5, 5), (1, 9, 9), *[(2, 31, 17)] * kind.startswith("cuda")]:
            space = workspace.Workspace(make_batch(device, [(0, 0, 1)], 1), config, tokens, 8192)
            (slab,), size = space.slabs, space.height * space.width
            qkv = rng.normal(size=(tokens[0], size, 3, 2, head_dim))
            qkv[:, :, 1] *= np.linspace(0.1, 5, size)[:, None, None]  # later keys outscore the first by far
            qkv, bias = qkv.astype(device.activation_dtype), rng.normal(size=(3, 2, head_dim)).astype(np.float32) / 4
            product = Projection.of(on_device(device, qkv.reshape(space.patches, -1)))
            attention.store(space, slab, Product(product, on_device(device, bias.ravel())))
            list(attention.attend(space))

            queries, keys, values = (qkv.astype(np.float64) + bias).transpose(2, 0, 3, 1, 4)
            places = np.indices((tokens[1], tokens[2], 2, 2)).reshape(2, 2, -1)
            speeds = 1e4 ** -np.linspace(0, 1, head_dim // 4, endpoint=False)
            turns = np.exp(1j * (2 * places[0] + places[1]).T[:, :, None] * speeds).reshape(size, -1)
            queries, keys = ((x[..., : head_dim // 2] + 1j * x[..., head_dim // 2 :]) * turns for x in (queries, keys))
            shares = np.exp((queries @ keys.conj().swapaxes(2, 3)).real / head_dim**0.5)
            expected = (shares / shares.sum(axis=3, keepdims=True) @ values).swapaxes(1, 2).reshape(space.rows.shape)
            assert relative_error(device.download(space.rows), expected) < (0.01 if device.card else 1e-5), tokens


@pytest.mark.parametrize("kind", [*KINDS, "native"], indirect=True)
def test_embeddings_and_logits(kind, small_multimodal, monkeypatch):
    monkeypatch.setattr(workspace, "SLAB_PATCHES", 104)  # which cuts the larger clips, and within a picture
    tolerance, (prompt, media) = 1e-5 if kind in ("cpu", "native") else 0.01, multimodal.mixed_prompt()
    with open_runner(kind, small_multimodal, **SMALL) as runner:
        for name, frames in multimodal.FRAMES.items():
            assert (
                relative_error(multimodal.encode(runner.loaded_model, multimodal.PUBLISHED.cut(frames)), EXPECTED[name])
                < tolerance
            )
        positions = runner.loaded_model.media.encoder.positions(media)
        assert positions.tolist() == EXPECTED["positions"][: len(positions)].tolist()
        # Chunks that end inside the image, on a run's last token and just before a run's first.
        for chunk in (128,) if kind == "emulator" else (128, 37, media[0].start + media[0].tokens, media[1].start):
            logits = logits_along(runner, prompt, checkpoints.CONTINUATION, chunk, media)
            assert relative_error(logits, EXPECTED["logits"]) < (0.004 if kind == "cpu" else 0.02), chunk


def test_mtp_drafts_alike_wherever_chunks_are_cut(fast_kind, small_multimodal, monkeypatch):
    """It reads the embedding of the token after a chunk, which may be the first of a run."""
    seen, (prompt, media), results = draft_logits(monkeypatch), multimodal.mixed_prompt(), []
    with open_runner(fast_kind, small_multimodal, spec="mtp", draft_tokens=1, no_cuda_graph=True, **SMALL) as runner:
        for chunk in (128, media[0].start, 11):
            logits_along(runner, prompt, checkpoints.CONTINUATION[:2], chunk, media)
            results.append(seen[-1])
    assert max(relative_error(each, results[0]) for each in results[1:]) < (0.004 if fast_kind == "cpu" else 0.03)


def test_text_gives_the_same_bits_with_and_without_the_tower(fast_kind, small_multimodal):
    (prompt, media), results = multimodal.mixed_prompt(), []
    for options in (SMALL, {"max_context": 256, "prefill_chunk": 128}):
        with open_runner(fast_kind, small_multimodal, **options) as runner:
            if runner.loaded_model.media:  # its positions must not outlast it in the slot
                logits_along(runner, prompt, checkpoints.CONTINUATION, 128, media)
            results.append(logits_along(runner, checkpoints.PROMPT, checkpoints.CONTINUATION, 128))
    assert np.array_equal(*results)


def test_the_plan_holds_the_tower_only_with_the_flag():
    card, options = Card.nominal(24 << 30), {"weights": "groupwise-int", "max_context": 4096}
    text, fewer, most = (
        plan_for(card, "qwen3.8-27b", **options, **more)
        for more in ({}, {"vision": True, "max_media_tokens": 4096}, {"vision": True})
    )
    assert not any(each.path.parent.name == "vision" for each in text.programs)
    assert most.weights_bytes - text.weights_bytes == pytest.approx(295_711_648, rel=0.01)  # as in the published files
    added = [plan.allocations["workspace"] - text.allocations["workspace"] for plan in (fewer, most)]
    assert added[0] < 32 << 20 < added[1] < 320 << 20  # of some 900 MiB that the largest image uses


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "has no vision tower; drop --vision"),
        ({"patch_size": 14}, "patch_size in config.json is 14"),
        ({"num_heads": 3}, "heads of 64 or 72"),
        ({"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ({"depth": 3}, "blocks.2.norm1.weight is missing"),
    ],
)
def test_a_tower_that_cannot_run_is_refused(small_multimodal, tmp_path, change, message):
    path = shutil.copytree(small_multimodal, tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"vision_config": change and config["vision_config"] | change}))
    plan_for(None, path.parent)
    with pytest.raises(NinferError, match=message):
        plan_for(None, path.parent, vision=True)


def test_a_model_that_cannot_see_refuses_the_flag(small_llama):
    with pytest.raises(NinferError, match="reads only text; drop --vision"):
        plan_for(None, small_llama, vision=True)


@pytest.mark.parametrize("kind", ["cuda", "cuda_portable"], indirect=True)
def test_at_the_published_size(kind):
    pytest.importorskip("torch")
    from full_tower import Reference, download, our_tower

    reference = Reference()
    with our_tower(kind, reference) as (device, encode):
        for shape in [(1, 1024, 1024, 3), (1, 1248, 1888, 3), (10, 224, 352, 3)]:
            pixels = multimodal.PUBLISHED.cut(multimodal.noise(0, *shape))
            assert relative_error(download(device, encode(pixels)), reference.embeddings(pixels)) < 0.02, shape
