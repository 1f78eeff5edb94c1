"""Images and video in a messages file."""

import json
import re

import pytest


@pytest.mark.parametrize("kind", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("drafter", [[], ["--spec", "mtp"]], ids=["plain", "mtp"])
@pytest.mark.parametrize("name", ["image_square", "image_wide", "image_tall", "image_two", "video_mp4", "video_gif"])
def test_the_goldens(ninfer, kind, name, drafter, tiny_dense, golden, test_data, tmp_path, monkeypatch):
    if name.startswith("video"):
        pytest.importorskip("av")
    case, path = golden[name], tmp_path / "messages.json"
    path.write_text(json.dumps(case["messages"]))
    monkeypatch.chdir(test_data / "models/golden")  # which the media's paths are relative to
    flags = ["--vision", "--greedy", "--print-token-ids", "--max-context", 256, "--max-media-tokens", 256, *drafter]
    flags += ["--no-thinking"] * ("enable_thinking" in case["template_kwargs"])
    result = ninfer(tiny_dense, "--messages", path, "--device", "cpu" if kind == "cpu" else 0, *flags)
    assert result.status == 0
    assert " ".join(map(str, case["output_ids"])) in re.sub(r"[^\d]+", " ", result.stderr)


def test_without_the_flag_media_are_refused_by_its_name(ninfer, small_multimodal, tmp_path):
    (tmp_path / "messages.json").write_text('[{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]')
    assert ninfer(small_multimodal, "--messages", tmp_path / "messages.json").error.endswith("started with --vision")
