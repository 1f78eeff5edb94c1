"""The interface of a model family's image and video preprocessor, which its template plugin provides."""

from typing import Protocol, runtime_checkable

import attrs
import numpy as np

from ninfer.checkpoint import Checkpoint


@attrs.frozen(kw_only=True)
class MediaLayout:
    """A file's size in pixels and tokens. It follows from the headers, so it is known before anything is decoded."""

    height: int  # the image, or each frame, is resized to this
    width: int
    frames: tuple[int, ...]  # the frames to sample, counted at a steady rate; they may repeat
    pictures: int  # each fills one run of `picture_tokens` placeholders
    picture_tokens: int
    placeholder: str  # a control token
    written: str  # what the chat template writes for the file
    markup: str  # what replaces that, with each run as one placeholder

    @property
    def tokens(self) -> int:
        return self.pictures * self.picture_tokens

    @property
    def nbytes(self) -> int:
        """The size of its decoded pixels."""
        return len(self.frames) * self.height * self.width * 3


class MediaProcessor(Protocol):
    """A thread-safe preprocessor. It raises ValueError, worded for the user, for a shape that the model cannot take."""

    def image_layout(self, height: int, width: int) -> MediaLayout: ...

    def video_layout(self, height: int, width: int, frames: int, rate: float) -> MediaLayout:
        """`rate` is in frames a second."""

    def cut(self, frames: np.ndarray) -> np.ndarray:
        """Cuts a layout's frames, uint8 [frames, height, width, RGB], into the pixels of a Clip of all its pictures."""


@runtime_checkable
class MultimodalTemplate(Protocol):
    """A Template that --vision works with."""

    def media_processor(self, checkpoint: Checkpoint, max_tokens: int) -> MediaProcessor:
        """Returns a preprocessor whose layouts have at most `max_tokens`."""
