"""How a model family wants its images and video, as a template plugin presents it."""

from typing import Protocol, runtime_checkable

import attrs
import numpy as np

from ninfer.checkpoint import Checkpoint


@attrs.frozen(kw_only=True)
class MediaLayout:
    """What a file becomes. It follows from the file's headers, so it is known before anything is decoded."""

    height: int  # to which the image, or each frame, is resized
    width: int
    frames: tuple[int, ...]  # the ones to take, counted at a steady rate; they may repeat
    pictures: int  # each of which fills one run of `picture_tokens` placeholders
    picture_tokens: int
    placeholder: str  # a control token
    written: str  # what the chat template writes for the file
    markup: str  # what replaces that, with each run as one placeholder

    @property
    def tokens(self) -> int:
        return self.pictures * self.picture_tokens

    @property
    def nbytes(self) -> int:
        """Of its pixels."""
        return len(self.frames) * self.height * self.width * 3


class MediaProcessor(Protocol):
    """Any thread may use it. It raises ValueError, with words for the user, for a shape that the model cannot take."""

    def image_layout(self, height: int, width: int) -> MediaLayout: ...

    def video_layout(self, height: int, width: int, frames: int, rate: float) -> MediaLayout:
        """`rate` is in frames a second."""

    def cut(self, frames: np.ndarray) -> np.ndarray:
        """From a layout's frames, uint8 [frames, height, width, RGB], to the pixels of a Clip of all its pictures."""


@runtime_checkable
class MultimodalTemplate(Protocol):
    """A Template that --vision works with."""

    def media_processor(self, checkpoint: Checkpoint, max_tokens: int) -> MediaProcessor:
        """Its layouts have at most `max_tokens`."""
