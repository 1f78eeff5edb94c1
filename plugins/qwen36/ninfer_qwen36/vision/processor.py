"""Resizes images and video, samples frames and writes their placeholders, as transformers' Qwen3VLProcessor does."""

import math

import numpy as np

from ninfer.plugin import Checkpoint, MediaLayout
from ninfer_qwen36.vision.config import FRAMES, MERGE, PATCH, TOKEN_SIDE, Preprocessing

IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
_MAX_ASPECT = 200
_FRAMES_A_SECOND, _MIN_FRAMES, _MAX_FRAMES = 2, 4, 768


class QwenProcessor:
    def __init__(self, checkpoint: Checkpoint, max_tokens: int) -> None:
        self._image, self._video = (Preprocessing.read(checkpoint, video) for video in (False, True))
        self._max_tokens = max_tokens

    def image_layout(self, height: int, width: int) -> MediaLayout:
        rows, columns = _grid(height, width, 1, self._image, self._max_tokens)
        return _layout(IMAGE, rows, columns, [0], [""])

    def video_layout(self, height: int, width: int, frames: int, rate: float) -> MediaLayout:
        most = min(_MAX_FRAMES, FRAMES * self._max_tokens, frames)
        count = min(max(int(frames / rate * _FRAMES_A_SECOND), _MIN_FRAMES), most)
        taken = np.linspace(0, frames - 1, count).round().astype(int).tolist()
        taken += taken[-1:] * (-count % FRAMES)
        stamps = [
            f"<{(first / rate + second / rate) / 2:.1f} seconds>"
            for first, second in zip(taken[::2], taken[1::2], strict=True)
        ]
        if min(height, width) < TOKEN_SIDE:
            scale = max(TOKEN_SIDE / height, TOKEN_SIDE / width)
            height, width = int(height * scale), int(width * scale)
        rows, columns = _grid(height, width, len(taken), self._video, self._max_tokens // len(stamps))
        return _layout(VIDEO, rows, columns, taken, stamps)

    def cut(self, frames: np.ndarray) -> np.ndarray:
        count, height, width, _ = frames.shape
        depth, rows, columns = min(count, FRAMES), height // TOKEN_SIDE, width // TOKEN_SIDE
        axes = frames.reshape(count // depth, depth, rows, MERGE, PATCH, columns, MERGE, PATCH, 3)
        # The axes become: picture, token's row and column, patch's row and column, colour, frame, pixel's row, column.
        return axes.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(count // depth, rows, columns, -1)


def _grid(height: int, width: int, frames: int, limits: Preprocessing, max_tokens: int) -> tuple[int, int]:
    """Returns a picture's rows and columns of tokens: near its own size, or scaled until all frames fit the limits."""
    if max(height, width) > _MAX_ASPECT * min(height, width):
        raise ValueError(f"one side is over {_MAX_ASPECT} times the other; crop it, or cut it into several")
    max_pixels = min(limits.max_pixels, frames * max_tokens * TOKEN_SIDE**2)
    rows, columns = round(height / TOKEN_SIDE), round(width / TOKEN_SIDE)
    pixels = frames * rows * columns * TOKEN_SIDE**2
    if pixels > max_pixels:
        shrink = math.sqrt(frames * height * width / max_pixels)
        rows, columns = (max(1, math.floor(side / shrink / TOKEN_SIDE)) for side in (height, width))
    elif pixels < limits.min_pixels:
        growth = math.sqrt(limits.min_pixels / (frames * height * width))
        rows, columns = (math.ceil(side * growth / TOKEN_SIDE) for side in (height, width))
    # Rounding a side up can exceed the limit on tokens, and the workspace has no room for more.
    rows = min(rows, max(max_tokens // columns, math.isqrt(max_tokens)))
    return rows, min(columns, max_tokens // rows)


def _layout(placeholder: str, rows: int, columns: int, frames: list[int], stamps: list[str]) -> MediaLayout:
    written = f"<|vision_start|>{placeholder}<|vision_end|>"
    return MediaLayout(
        height=rows * TOKEN_SIDE,
        width=columns * TOKEN_SIDE,
        frames=tuple(frames),
        pictures=len(stamps),
        picture_tokens=rows * columns,
        placeholder=placeholder,
        written=written,
        markup="".join(stamp + written for stamp in stamps),
    )
