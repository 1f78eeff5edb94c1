"""A small random vision-language model, and media for it.

expected_vision.npz holds what transformers makes of them. After a change here, run make_expected_vision.py.
"""

import base64
import io
import json
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from ninfer.engine.passes import chunk_of
from ninfer.messages import Clip, Media, Picture
from ninfer.noise import mix
from ninfer.plugin import Preset
from ninfer_qwen36.vision.processor import QwenProcessor
from support import checkpoints

EXPECTED = Path(__file__).with_name("expected_vision.npz")
START, END, IMAGE, VIDEO = range(263, 267)
PUBLISHED = QwenProcessor(Preset("with the published sizes", {}), 16384)

_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}"
)


def write_model(folder):
    """Writes `checkpoints.qwen` with a tower of two heads of 72. It scales no image up past two tokens a side."""
    text, tensors, template = checkpoints.qwen()
    hidden, width, merged = 144, 208, 576
    matrices = {"merger.linear_fc1": (merged, merged), "merger.linear_fc2": (text["hidden_size"], merged)}
    matrices |= {"merger.norm": (hidden,), "patch_embed.proj": (hidden, 1536)}
    for block in ("blocks.0", "blocks.1"):
        matrices |= {f"{block}.attn.qkv": (3 * hidden, hidden), f"{block}.attn.proj": (hidden, hidden)}
        matrices |= {f"{block}.mlp.linear_fc1": (width, hidden), f"{block}.mlp.linear_fc2": (hidden, width)}
        matrices |= {f"{block}.norm1": (hidden,), f"{block}.norm2": (hidden,)}
    tower = checkpoints._random({f"{name}.weight": shape for name, shape in matrices.items()}, norm_gain=1.0)
    tower |= checkpoints._random({f"{name}.bias": shape[:1] for name, shape in matrices.items()}, norm_gain=0.0)
    tower["pos_embed.weight"] = checkpoints._random({"positions": (49, hidden)}, 0.0)["positions"] * 8
    tower["patch_embed.proj.weight"] = tower["patch_embed.proj.weight"].reshape(hidden, 3, 2, 16, 16)
    tensors = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    tensors |= {f"model.visual.{name}": values for name, values in tower.items()}
    text["rope_parameters"]["mrope_section"] = [13, 10, 9]
    vision = {"depth": 2, "hidden_size": hidden, "intermediate_size": width, "num_heads": 2}
    vision |= {"num_position_embeddings": 49, "out_hidden_size": text["hidden_size"]}
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    config |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
    checkpoints.write(folder, config, tensors, template.replace("{{ m.content }}", _CONTENT))
    names = {START: "vision_start", END: "vision_end", IMAGE: "image_pad", VIDEO: "video_pad"}
    added = {token: {"content": f"<|{name}|>", "special": True} for token, name in names.items()}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "added_tokens_decoder": added})
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"shortest_edge": 4096}}))
    return folder


def noise(seed, *shape):
    return (mix(seed, np.arange(np.prod(shape), dtype=np.uint64)) % 256).astype(np.uint8).reshape(shape)


# uint8 [frames, height, width, RGB]. The video's pictures have 36 patches, so they start within groups of 8.
FRAMES = {"wide": noise(1, 1, 160, 288, 3), "video": noise(2, 6, 96, 96, 3), "tall": noise(3, 1, 96, 32, 3)}


def pictures_of(frames, digest):
    clip = Clip(digest, PUBLISHED.cut(frames))
    return [Picture(clip, number) for number in range(len(clip.pixels))]


def mixed_prompt():
    """Returns (token ids, media) for all FRAMES, with text around them."""
    prompt, media = checkpoints.PROMPT[:20], []
    for name, frames in FRAMES.items():
        for picture in pictures_of(frames, name.encode()):
            prompt += [*checkpoints.PROMPT[len(prompt) : len(prompt) + 7], START]
            tokens = picture.clip.pixels.shape[1] * picture.clip.pixels.shape[2]
            media.append(Media(len(prompt), tokens, f"{name} {picture.number}".encode(), picture))
            prompt += [*[VIDEO if name == "video" else IMAGE] * tokens, END]
    return prompt + checkpoints.PROMPT[-5:], tuple(media)


def encode(loaded_model, pixels):
    """Returns the picture's embeddings as float32 [tokens, features]."""
    pieces = loaded_model.media.encoder.encode(chunk_of(loaded_model, 0, 0, 1), pixels)
    return np.concatenate([loaded_model.device.download(piece) for piece in pieces]).astype(np.float32)


def image_file(pixels, kind="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


def video_file(frames, kind="mp4", codec="libx264", rate=10, milliseconds=None, rotation=0, mirrored=False, **options):
    """`milliseconds` gives each frame a time of its own."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=kind, options=options) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        if milliseconds is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            if milliseconds is not None:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
