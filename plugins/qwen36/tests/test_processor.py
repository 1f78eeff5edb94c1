"""Sizes, frames, timestamps and patches against transformers' processors."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import multimodal

from ninfer.chat.media.images import ImageFile, resized
from ninfer.plugin import CheckpointError, Preset
from ninfer_qwen36.vision.config import Preprocessing
from ninfer_qwen36.vision.processor import QwenProcessor

EXPECTED = np.load(multimodal.EXPECTED)


def test_image_sizes():
    for height, width, *expected in EXPECTED["image sizes"].tolist():
        layout = multimodal.PUBLISHED.image_layout(height, width)
        assert [layout.height, layout.width] == expected, (height, width)


def test_video_sizes_frames_and_timestamps():
    for *sizes, frames, rate, pictures, sum_of_frames, sum_of_seconds in EXPECTED["video sizes"].tolist():
        layout = multimodal.PUBLISHED.video_layout(int(sizes[0]), int(sizes[1]), int(frames), rate)
        if sizes[2] * sizes[3] * pictures <= 16384 * 1024:  # a long sliver passes transformers' own limit, and not ours
            assert [layout.height, layout.width, layout.pictures] == [*sizes[2:], pictures], (sizes, frames, rate)
        assert sum(set(layout.frames)) == sum_of_frames
        assert sum(map(float, re.findall(r"<([\d.]+) seconds>", layout.markup))) == pytest.approx(
            sum_of_seconds, abs=1e-6
        )


@pytest.mark.parametrize("limit", [256, 300, 1000])
def test_nothing_passes_the_limit_on_tokens(limit):
    processor = QwenProcessor(Preset("any", {}), limit)
    for height, width, _, _, frames, rate, *_ in EXPECTED["video sizes"].tolist():
        size = int(height), int(width)
        for layout in (processor.image_layout(*size), processor.video_layout(*size, int(frames), rate)):
            assert 0 < layout.tokens <= limit
            assert layout.tokens == layout.pictures * layout.height * layout.width // 1024


@pytest.mark.parametrize(("height", "width"), [(256, 256), (1, 1), (90, 150), (420, 47), (17, 3000), (767, 1023)])
def test_patches_of_any_shape(height, width):
    pytest.importorskip("torchvision", reason="transformers' processors need it")
    from support.make_expected_vision import IMAGES, VIDEOS

    def largest_difference(pixels, expected):
        ours = pixels.reshape(len(expected), 3, -1, 256) / 127.5 - 1
        return np.abs(ours - expected.numpy().reshape(-1, 3, 2, 256)).max() * 127.5

    frames = multimodal.noise(height, 5, height, width, 3)
    ours = multimodal.PUBLISHED.cut(ImageFile(multimodal.image_file(frames[0]), multimodal.PUBLISHED).decode())
    # Pillow and torchvision round their filters' taps differently.
    assert largest_difference(ours, IMAGES(Image.fromarray(frames[0]), return_tensors="pt")["pixel_values"]) < 2.01
    layout = multimodal.PUBLISHED.video_layout(height, width, 5, 2.0)
    ours = multimodal.PUBLISHED.cut(
        np.stack([resized(Image.fromarray(frames[index]), layout) for index in layout.frames])
    )
    theirs = VIDEOS([frames], do_sample_frames=False, input_data_format="channels_last", return_tensors="pt")
    assert largest_difference(ours, theirs["pixel_values_videos"]) < 2.01


def preprocessing(config):
    files = {"preprocessor_config.json": json.dumps(config).encode()}
    return Preprocessing.read(SimpleNamespace(location="model", resource=files.get), video=False)


def test_older_limits_on_pixels_overrule_size():
    found = preprocessing({"size": {"shortest_edge": 4096, "longest_edge": 1e6}, "min_pixels": 8192, "max_pixels": 0})
    assert found == Preprocessing(min_pixels=8192, max_pixels=1_000_000, means=(0.5,) * 3, spreads=(0.5,) * 3)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"size": {"shortest_edge": 0}}, "size.shortest_edge must be a number of pixels, not 0"),
        ({"image_mean": "123"}, "image_mean must be a list of three numbers, not '123'"),
        ({"image_std": [1, 0, 1]}, "image_std[1] must be a positive number, not 0"),
    ],
)
def test_a_bad_preprocessor_config_is_refused_by_key(config, cause):
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        preprocessing(config)
