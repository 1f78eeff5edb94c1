"""Writes expected_vision.npz. Needs torchvision; run `python -m support.make_expected_vision` in tests/."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor
from transformers.models.qwen2_vl import image_processing_qwen2_vl
from transformers.models.qwen3_vl import video_processing_qwen3_vl
from transformers.video_utils import VideoMetadata

from support import checkpoints, multimodal

SETTINGS = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
IMAGES = Qwen2VLImageProcessor(size={"shortest_edge": 65536, "longest_edge": 16777216}, **SETTINGS)
VIDEOS = Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824}, **SETTINGS)


@torch.no_grad()
def outputs():
    with tempfile.TemporaryDirectory() as folder:
        location = multimodal.write_model(Path(folder, "model"))
        model, report = AutoModelForImageTextToText.from_pretrained(
            location, dtype=torch.float32, output_loading_info=True
        )
    assert not report["missing_keys"]
    options = {"do_resize": False, "return_tensors": "pt"}
    inputs = dict(IMAGES([multimodal.FRAMES[name][0] for name in ("wide", "tall")], **options))
    inputs |= VIDEOS([multimodal.FRAMES["video"]], do_sample_frames=False, **options)
    prompt, _ = multimodal.mixed_prompt()
    ids = torch.tensor([prompt + checkpoints.CONTINUATION[:-1]])
    kinds = (ids == multimodal.IMAGE).int() + 2 * (ids == multimodal.VIDEO).int()
    images = model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    wide, tall = images.split((inputs["image_grid_thw"].prod(1) // 4).tolist())
    video = model.model.visual(inputs["pixel_values_videos"], inputs["video_grid_thw"]).pooler_output
    positions, _ = model.model.get_rope_index(ids, kinds, inputs["image_grid_thw"], inputs["video_grid_thw"])
    logits = model(ids, mm_token_type_ids=kinds, **inputs).logits[0, len(prompt) - 1 :]
    found = {"wide": wide, "tall": tall, "video": video, "positions": positions[:, 0].T.short(), "logits": logits}
    return {name: values.numpy() for name, values in found.items()}


def sizes():
    """Rows of (height, width, resized height, resized width), for video with its frames, rate and sums to check."""
    rng, images, videos = np.random.default_rng(0), [], []
    while len(images) < 400:
        height, width = np.exp(rng.uniform(0, 9.2, 2)).astype(int).tolist()
        if rng.random() < 0.2:  # where rounding ties
            height, width = 16 * (height // 16 + 1), 16 * (width // 16 + 1)
        if max(height, width) > 190 * min(height, width):
            continue
        images.append((height, width, *image_processing_qwen2_vl.smart_resize(height, width, 32, 65536, 16777216)))
        frames, rate = 2 + int(np.exp(rng.uniform(0, 11))), rng.choice([0.5, 2, 10, 24000 / 1001, 25, 30000 / 1001, 60])
        taken = VIDEOS.sample_frames(VideoMetadata(total_num_frames=frames, fps=rate))
        resized = video_processing_qwen3_vl.smart_resize(len(taken), height, width, 2, 32, 4096, 25165824)
        stamps = [float(f"{each:.1f}") for each in Qwen3VLProcessor._calculate_timestamps(None, taken, rate)]
        videos.append((height, width, *resized, frames, rate, len(stamps), taken.sum(), sum(stamps)))
    return {"image sizes": np.array(images), "video sizes": np.array(videos)}


if __name__ == "__main__":
    np.savez_compressed(multimodal.EXPECTED, **outputs(), **sizes())
