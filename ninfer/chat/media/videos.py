"""Reads video with PyAV."""

import contextlib
import io
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.stream import VideoStream
from PIL import Image

from ninfer.chat.media.images import as_rgb, resized, too_many_pixels, too_slow
from ninfer.chat.media.processor import MediaLayout, MediaProcessor
from ninfer.errors import MediaError, MediaLimitError

MAX_FRAME_PIXELS = 4096 * 4096
MAX_FRAMES = 1 << 17
MAX_PIXELS = 1 << 36  # of all frames, since each must be decoded on the way to those that are taken
DECODE_SECONDS = 120.0

# FFmpeg also reads playlists, which would have it open the paths and URLs that they name.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,flv,ogg,gif,apng", "protocol_whitelist": "none"}
_CODEC_OPTIONS = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # holds also where the headers understate a frame
# Before version 19, which dropped this argument, PyAV refuses a file with a tag that is not UTF-8.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_DECODER_THREADS = 4
_BYTES_A_PIXEL = 48  # memory to decode, for each pixel of a frame: reference frames, each thread's, ours in RGB
_USUAL_RATE = 24.0  # for a file that gives no times, and the least for one whose rate varies
_LONGEST_GAP_SECONDS = 10.0  # between the frames of one MPEG-TS recording


class VideoFile:
    """A video. Opening it reads the headers and timestamps, and decodes the first frame, which tells the rotation.

    A video of variable frame rate counts as one of a steady rate, whose frames are those on show at each moment.
    """

    def __init__(self, data: bytes, processor: MediaProcessor) -> None:
        self._data = data
        with self._open() as (container, stream):
            pixels = stream.codec_context.width * stream.codec_context.height
            if pixels > MAX_FRAME_PIXELS:
                raise too_many_pixels(MAX_FRAME_PIXELS)
            self._read_times(container, stream, min(MAX_FRAMES, MAX_PIXELS // max(pixels, 1)))
        with self._open() as (container, stream):
            first = next(_frames(container, stream), None)
        if first is None:
            raise _damaged("no frame of it can be decoded")
        self._quarter_turns, self._mirrored = _orientation(first)
        height, width = (first.width, first.height) if self._quarter_turns % 2 else (first.height, first.width)
        self.working_bytes = _BYTES_A_PIXEL * height * width
        self.layout: MediaLayout = processor.video_layout(height, width, self._frames, self._rate)

    def decode(self) -> np.ndarray:
        """Returns the layout's frames at its size, as uint8 [frames, height, width, RGB]."""
        layout = self.layout
        wanted = np.array(layout.frames)
        if self._times is not None:
            wanted = np.searchsorted(self._times, self._times[0] + (wanted + 0.5) * self._step) - 1
        out, done = np.empty((len(wanted), layout.height, layout.width, 3), np.uint8), 0
        with self._open() as (container, stream):
            stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", _DECODER_THREADS
            for index, frame in enumerate(_frames(container, stream)):
                if self._times is not None and frame.pts is not None:  # a frame that cannot be shown leaves a gap
                    index = int(np.searchsorted(self._times, frame.pts))
                if (reached := int(np.searchsorted(wanted, index, "right"))) > done:
                    out[done:reached], done = self._pixels(frame), reached
                if done == len(wanted):
                    return out
        raise _damaged("its last frames cannot be decoded")

    def _pixels(self, frame: av.VideoFrame) -> np.ndarray:
        has_alpha = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
        image = as_rgb(Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24")))
        if self._quarter_turns:
            image = image.rotate(90 * self._quarter_turns, expand=True)
        return resized(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self._mirrored else image, self.layout)

    def _read_times(self, container: InputContainer, stream: VideoStream, most: int) -> None:
        packets = (packet for packet in container.demux(stream) if packet.size)
        found = [(each.pts, each.dts, each.is_discard, each.is_corrupt) for each in itertools.islice(packets, most + 1)]
        if len(found) > most:
            raise MediaLimitError(f"has more than {most:,} frames, the most at its size; cut it or scale it down")
        shown = [pts for pts, _, discarded, _ in found if not discarded]
        if not shown or found[-1][3]:
            raise _damaged("it is cut short")
        self._frames, self._rate = len(shown), float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        self._times: np.ndarray | None = None  # rising, in the stream's own unit
        # AVI gives the order of decoding in place of times.
        if None in shown or len(set(shown)) == 1 or not stream.time_base or container.format.name == "avi":
            return
        unit = float(stream.time_base)
        if container.format.name == "mpegts":  # its clock starts anew where two recordings are joined
            gaps = np.diff([dts for _, dts, _, _ in found if dts is not None]) * unit
            if ((gaps < 0) | (gaps > _LONGEST_GAP_SECONDS)).any():
                return
        self._times = np.sort(np.array(shown, np.float64))
        elapsed = self._times - self._times[0]
        # The declared rate is exact where the times are rounded, but is sometimes only nominal.
        for rate in (self._rate, (len(shown) - 1) / (elapsed[-1] * unit)):
            if np.abs(elapsed * unit * rate - np.arange(len(shown))).max() < 0.5:
                break
        else:
            self._frames = max(len(shown), min(MAX_FRAMES, math.ceil(elapsed[-1] * unit * _USUAL_RATE) + 1))
            rate = (self._frames - 1) / (elapsed[-1] * unit)
        self._rate, self._step = rate, 1 / (rate * unit)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        try:
            file = io.BytesIO(self._data)
            container = av.open(
                file, "r", options=_CODEC_OPTIONS, container_options=_CONTAINER_OPTIONS, **_LENIENT_TAGS
            )
        except Exception:  # FFmpeg's, or those of the file object when FFmpeg seeks out of it
            raise MediaError("is not a whole MP4, MOV, WebM, MKV, AVI or GIF video; convert it to MP4") from None
        try:
            with container:
                stream = container.streams.best("video")
                if not isinstance(stream, VideoStream) or stream.codec_context is None:
                    raise MediaError("has no video track that can be decoded; convert it to H.264 in MP4")
                stream.codec_context.options = dict(_CODEC_OPTIONS)
                yield container, stream
        except MediaError:
            raise
        except Exception as error:
            raise _damaged(getattr(error, "strerror", None) or error) from None


def _frames(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    """The time is checked for each packet, since a damaged stream may go on and on without giving a frame."""
    deadline = time.monotonic() + DECODE_SECONDS
    for packet in container.demux(stream):
        if time.monotonic() > deadline:
            raise too_slow(DECODE_SECONDS)
        yield from stream.decode(packet)


def _orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Returns how a player shows a frame: quarter turns anticlockwise, and whether it is then mirrored."""
    mirrored = False
    with contextlib.suppress(KeyError, ValueError):  # it has no matrix, or has side data that PyAV does not know
        # frame.side_data would keep the frame alive in a cycle.
        matrix = SideDataContainer(frame)["DISPLAYMATRIX"]  # type: ignore[call-arg]
        (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
        mirrored = a * d < b * c
    return round((180 - frame.rotation if mirrored else frame.rotation) / 90) % 4, mirrored


def _damaged(cause: object) -> MediaError:
    return MediaError(f"is a damaged video ({cause!s:.100}); send a whole copy")
