"""Reads still images with Pillow. It takes the first frame of an animation."""

import contextlib
import io
import re
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import MAX_TEXT_CHUNK
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH, TiffImageFile

from ninfer.chat.media.processor import MediaLayout, MediaProcessor
from ninfer.errors import MediaError, MediaLimitError

MAX_PIXELS = 1 << 26
DECODE_SECONDS = 20.0

# Pillow has dozens more, one of which runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_BYTES_A_PIXEL = 20  # the most memory that decoding takes: WebP has five copies alive at once
_READ_BYTES = 4096  # few, since a JPEG's scan of a few bytes may take a pass over the whole image
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
# Chunks in which Pillow finds an orientation, up to their content. The group is there if that is compressed.
_PNG_ORIENTATION = re.compile(
    rb"eXIf|(?:tEXt|zTXt)(?:exif|Raw profile type exif)\0(\0)?"
    rb"|iTXtXML:com\.adobe\.xmp\0(?:\0|(\x01))\0[^\0]*\0[^\0]*\0"
)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Our own limit is lower than the one that Pillow warns at, and a file's flawed metadata is no news for the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageFile:
    """A still image. Opening it reads only the headers."""

    def __init__(self, data: bytes, processor: MediaProcessor) -> None:
        self._data = data = _without_png_metadata(data)
        with self._open() as image:
            width, height = image.size
            pixels = width * height
            if isinstance(image, TiffImageFile):  # Pillow turns it by itself, and decodes whole tiles, however large
                orientation = 1
                pixels = max(pixels, int(image.tag_v2.get(TILEWIDTH, 0)) * int(image.tag_v2.get(TILELENGTH, 0)))
            else:
                orientation = _orientation(image, data)
        if pixels > MAX_PIXELS:
            raise too_many_pixels(MAX_PIXELS)
        self._turn = _TURNS.get(orientation)
        self.working_bytes = _BYTES_A_PIXEL * pixels
        self.layout: MediaLayout = processor.image_layout(*((width, height) if orientation > 4 else (height, width)))

    def decode(self) -> np.ndarray:
        """Returns uint8 [1, height, width, RGB], at the layout's size."""
        with self._open() as stored:
            if isinstance(stored, JpegImageFile):
                stored.decodermaxblock = _READ_BYTES
            image = as_rgb(stored)
            return resized(image if self._turn is None else image.transpose(self._turn), self.layout)[None]

    @contextlib.contextmanager
    def _open(self) -> Iterator[Image.Image]:
        Image.init()
        file = io.BufferedReader(_TimedFile(self._data), _READ_BYTES)
        try:
            with Image.open(file, formats=[each for each in _FORMATS if each in Image.OPEN]) as image:
                yield image
        except MediaError:
            raise
        except Image.DecompressionBombError:
            raise too_many_pixels(MAX_PIXELS) from None
        except UnidentifiedImageError:
            raise MediaError("is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF image; convert it to one") from None
        except Exception as error:  # Pillow's decoders raise whatever they meet
            raise MediaError(f"is a damaged image ({error!s:.100}); send a whole copy") from None


class _TimedFile(io.BytesIO):
    """Pillow has no time limit, but it reads as it goes. Some headers are read byte by byte, so buffer this."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._deadline = time.monotonic() + DECODE_SECONDS

    def readinto(self, buffer: Any) -> int:
        if time.monotonic() > self._deadline:
            raise too_slow(DECODE_SECONDS)
        return super().readinto(buffer)


def resized(image: Image.Image, layout: MediaLayout) -> np.ndarray:
    return np.asarray(image.resize((layout.width, layout.height), Image.Resampling.BICUBIC))


def too_many_pixels(most: int) -> MediaLimitError:
    return MediaLimitError(f"has more than {most:,} pixels; scale it down")


def too_slow(seconds: float) -> MediaLimitError:
    return MediaLimitError(f"takes over {seconds:g} s to decode; send a smaller file")


def _without_png_metadata(data: bytes) -> bytes:
    """Leaves out all chunks but the picture's and its orientation's. Pillow refuses large or flawed ones."""
    if not data.startswith(_PNG_SIGNATURE):
        return data
    view, kept, seen = memoryview(data), io.BytesIO(), set[bytes]()
    start, deadline = kept.write(_PNG_SIGNATURE), time.monotonic() + DECODE_SECONDS
    while start < len(data) and b"IEND" not in seen:
        if time.monotonic() > deadline:
            raise too_slow(DECODE_SECONDS)
        chunk, name = view[start : start + 12 + int.from_bytes(view[start : start + 4])], data[start + 4 : start + 8]
        if name in _PNG_PICTURE_CHUNKS or (name not in seen and _holds_orientation(chunk)):
            kept.write(chunk)
            seen.add(name)
        start += len(chunk)
    return data if kept.tell() == len(data) else kept.getvalue()


def _holds_orientation(chunk: memoryview) -> bool:
    """Whether a PNG chunk may hold an orientation, and is sound and small enough for Pillow."""
    body = chunk[4:-4]
    if not (head := _PNG_ORIENTATION.match(body)) or zlib.crc32(body) != int.from_bytes(chunk[-4:]):
        return False
    try:
        text = zlib.decompressobj().decompress(body[head.end() :], MAX_TEXT_CHUNK) if head.lastindex else body
    except zlib.error:
        return False
    return head[0] == b"eXIf" or len(text) < MAX_TEXT_CHUNK


def _orientation(image: Image.Image, data: bytes) -> int:
    # A PNG may have its EXIF after the pixels, and Pillow's method for it would decode them to get there.
    if image.format == "PNG" and (start := data.rfind(b"eXIf")) > 0:
        end = start + 4 + int.from_bytes(data[start - 4 : start], "big")
        if zlib.crc32(data[start:end]).to_bytes(4, "big") == data[end : end + 4]:
            image.info["exif"] = data[start + 4 : end]
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows such a file as it is stored
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def as_rgb(image: Image.Image) -> Image.Image:
    """Converts an image to RGB. Transparent pixels become white."""
    if image.mode.startswith(("I", "F")):
        return _from_deep_grey(image).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer, ground = image if image.mode == "RGBA" else image.convert("RGBA"), Image.new("RGB", image.size, "white")
    ground.paste(layer, mask=layer)
    return ground


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """Scales deep greyscale to 8 bits. Pillow would clip it at 255, which leaves a 16-bit image nearly all white."""
    values = np.asarray(image)
    levels = values.astype(np.float32)
    # Floats and 32-bit integers have no stated white.
    white = 65535 if image.mode.startswith("I;16") else levels.max(initial=1, where=np.isfinite(levels))
    np.nan_to_num(levels, copy=False).clip(0, white, out=levels)
    levels *= np.float32(255 / white)
    grey = levels.round(out=levels).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
