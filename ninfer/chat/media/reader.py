"""Turns a conversation's attachments into a job's media. It checks all limits from headers before it decodes any."""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import attrs
import numpy as np

from ninfer import system
from ninfer.chat.conversation import MEDIA_NAMES, Attachment, Conversation, Notice
from ninfer.chat.media.processor import MediaLayout, MediaProcessor, MultimodalTemplate
from ninfer.chat.media.sources import Sources
from ninfer.chat.media.store import Decoded, MediaStore
from ninfer.chat.template import Template
from ninfer.checkpoint import Checkpoint
from ninfer.errors import MediaError, MediaLimitError, OptionError, PromptError, VisionDisabledError
from ninfer.messages import Clip, Media, Picture
from ninfer.options import Options

log = logging.getLogger(__name__)

MAX_ATTACHMENTS = 1024
MAX_TOKENS = 1 << 20  # of all media in a prompt; past that they are not even counted
_CLIP_TOKENS = 2048  # a video's pictures are encoded this many at a time, which fills a GPU and delays others little

# What the model and the log are told of an attachment that is left out.
_NO_VISION = "vision is off"
_NO_HEARING = "audio cannot be read"
_UNREADABLE = "it is damaged or can no longer be fetched"
_TOO_LARGE = "it is too large"
_TOO_MANY = "the conversation has too many"


class _File(Protocol):
    layout: MediaLayout
    working_bytes: int

    def decode(self) -> np.ndarray: ...


@attrs.frozen(eq=False)
class Item:
    """An attachment whose size in tokens is known."""

    where: str
    digest: bytes
    content: Decoded | _File
    optional: bool = False  # copied from its attachment

    @property
    def layout(self) -> MediaLayout:
        return self.content.layout


class UndecodableError(MediaError):
    """Optional attachments had good headers, and failed to decode. Give `read_headers` the `digests` to drop them."""

    def __init__(self, digests: Collection[bytes]) -> None:
        super().__init__("an image or a video cannot be decoded")
        self.digests = digests


class MediaReader:
    """Fetches, measures and decodes attachments. It is thread-safe. Without --vision it can show none."""

    def __init__(self, checkpoint: Checkpoint, template: Template, options: Options | None) -> None:
        self._processor: MediaProcessor | None = None
        if not (options and options.vision):
            return
        if not isinstance(template, MultimodalTemplate):
            raise OptionError(f"{template.name} models read only text; drop --vision")
        self._processor = template.media_processor(checkpoint, options.max_media_tokens)
        for module, library, kind in (("PIL", "Pillow", "images"), ("av", "PyAV", "video")):
            if not importlib.util.find_spec(module):
                log.warning("%s will be refused, since %s is missing; pip install 'ninfer[vision]'", kind, library)
        self._allow_private = options.allow_private_media
        self._store = MediaStore((options.media_cache_mib << 20) // 2, options.media_live_mib << 20)
        self._threads = options.media_preprocess_threads or min(16, system.logical_cores())
        self._decoders = threading.Semaphore(self._threads)

    def read_headers(
        self, conversation: Conversation, undecodable: Collection[bytes] = ()
    ) -> tuple[Conversation, list[Item]]:
        """Gets each attachment and reads its headers. A notice replaces an optional one that cannot be shown.

        Required attachments go first and then the newest, so a request's limits leave out the oldest.
        """
        attachments = conversation.attachments
        if not attachments:
            return conversation, []
        required = [each for each in attachments if not each.optional]
        if sound := next((each for each in required if each.kind == "audio"), None):
            raise MediaError(f"{sound.where} is a sound, which no model here can hear; send a transcript instead")
        if required and not self._processor:
            raise VisionDisabledError(
                f"{required[0].where} is of type {required[0].kind}, which needs ninfer to be started with --vision"
            )
        if len(required) > MAX_ATTACHMENTS:
            raise MediaLimitError(
                f"the request has {len(required):,} images and videos; send at most {MAX_ATTACHMENTS:,}"
            )
        order = sorted(range(len(attachments)), key=lambda at: len(attachments) - at if attachments[at].optional else 0)
        opened = dict(zip(order, self._open_all([attachments[at] for at in order], undecodable), strict=True))
        found = [opened[at] for at in range(len(attachments))]
        outcomes = iter(found)

        def shown(attachment: Attachment) -> Attachment | Notice:
            if isinstance(reason := next(outcomes), str):
                return Notice.instead_of(MEDIA_NAMES[attachment.kind], reason, attachment.where)
            return attachment

        messages = tuple(message.map_attachments(shown) for message in conversation.messages)
        return attrs.evolve(conversation, messages=messages), [each for each in found if isinstance(each, Item)]

    def decode(
        self, items: Sequence[Item], token_ids: Sequence[int], control_ids: Mapping[str, int]
    ) -> tuple[Media, ...]:
        """Decodes the items, and pairs each picture with its run of placeholders in a prompt from `expand`."""
        if not items:
            return ()
        starts = _run_starts(items, token_ids, control_ids)
        distinct = {item.digest: item for item in items}  # the last of equals, which is required if any is
        with ThreadPoolExecutor(self._threads) as pool:  # a failure cancels those that have not begun
            decoded = zip(distinct, pool.map(self._try_decode, distinct.values()), strict=True)
            pixels = {digest: each for digest, each in decoded if each is not None}
        if failed := distinct.keys() - pixels.keys():
            raise UndecodableError(failed)
        return tuple(
            Media(next(starts), item.layout.picture_tokens, _digest(picture.clip.digest, picture.number), picture)
            for item in items
            for picture in _pictures(item, pixels[item.digest])
        )

    def _open_all(self, attachments: Sequence[Attachment], undecodable: Collection[bytes]) -> list[Item | str]:
        """Returns for each attachment its item, or the reason why it is left out."""
        if not (processor := self._processor):
            return [_NO_HEARING if each.kind == "audio" else _NO_VISION for each in attachments]
        sources = Sources(self._allow_private)

        @functools.cache
        def read(attachment: Attachment) -> Item | str:
            if attachment.kind == "audio":
                return _NO_HEARING
            try:
                with _naming(attachment.where):
                    if attachment.source == "":
                        raise MediaError("has no data and no URL; send one of them, as files are not stored by id")
                    item = self._open(attachment, sources.read(attachment), processor)
            except MediaError as error:
                if not attachment.optional:
                    raise
                return _TOO_LARGE if isinstance(error, MediaLimitError) else _UNREADABLE
            if attachment.optional and item.digest in undecodable:
                return _UNREADABLE
            return attrs.evolve(item, optional=attachment.optional)

        found: list[Item | str] = []
        tokens = 0
        for attachment in attachments[:MAX_ATTACHMENTS]:
            if isinstance(item := read(attachment), Item) and (tokens := tokens + item.layout.tokens) > MAX_TOKENS:
                if attachment.optional:
                    break
                raise MediaLimitError(f"the request's images and videos come to over {MAX_TOKENS:,} tokens; send fewer")
            found.append(item)
        return found + [_TOO_MANY] * (len(attachments) - len(found))

    def _open(self, attachment: Attachment, data: bytes, processor: MediaProcessor) -> Item:
        digest = _digest(hashlib.sha256(data).digest(), attachment.kind)
        if decoded := self._store.get(digest):
            return Item(attachment.where, digest, decoded)
        try:
            if attachment.kind == "image":
                from ninfer.chat.media.images import ImageFile

                return Item(attachment.where, digest, ImageFile(data, processor))
            from ninfer.chat.media.videos import VideoFile

            with self._decoders:
                return Item(attachment.where, digest, VideoFile(data, processor))
        except ImportError as error:
            raise MediaError(f"cannot be read without {error.name}; pip install 'ninfer[vision]'") from None
        except ValueError as error:
            raise MediaLimitError(f"cannot be shown to the model: {error}") from None

    def _try_decode(self, item: Item) -> np.ndarray | None:
        try:
            return self._decode(item)
        except MediaError:
            if item.optional:
                return None
            raise

    def _decode(self, item: Item) -> np.ndarray:
        assert self._processor
        if isinstance(file := item.content, Decoded):
            return file.pixels
        with _naming(item.where), self._decoders, self._store.room_for(file.working_bytes + 2 * file.layout.nbytes):
            decoded = self._store.get(item.digest) or Decoded(file.layout, self._processor.cut(file.decode()))
            self._store.put(item.digest, decoded)
        return decoded.pixels


def expand(text: str, items: Sequence[Item]) -> str:
    """Expands the one placeholder that the template wrote for each item into all of that item's placeholders."""
    pieces, done = [], 0
    for item in items:
        layout = item.layout
        if (start := text.find(layout.written, done)) < 0:
            raise PromptError(f"{item.where} has no place in the chat template; leave it out, or use --chat-template")
        pieces += [
            text[done:start],
            layout.markup.replace(layout.placeholder, layout.placeholder * layout.picture_tokens),
        ]
        done = start + len(layout.written)
    return "".join([*pieces, text[done:]])


def _run_starts(items: Sequence[Item], token_ids: Sequence[int], control_ids: Mapping[str, int]) -> Iterator[int]:
    sizes = [item.layout.picture_tokens for item in items for _ in range(item.layout.pictures)]
    placeholders = [control_ids.get(item.layout.placeholder, -1) for item in items]
    found = np.flatnonzero(np.isin(token_ids, placeholders))
    if len(found) != sum(sizes):
        raise PromptError("the chat template or the tokenizer does not mark media as the model needs; use its own")
    return iter(found[np.cumsum(sizes) - sizes].tolist())


def _pictures(item: Item, pixels: np.ndarray) -> Iterator[Picture]:
    layout = item.layout
    whole, step = (
        _digest(item.digest, layout.height, layout.width, layout.frames),
        max(1, _CLIP_TOKENS // layout.picture_tokens),
    )
    for first in range(0, layout.pictures, step):
        clip = Clip(_digest(whole, first), pixels[first : first + step])
        yield from (Picture(clip, number) for number in range(len(clip.pixels)))


def _digest(*facts: object) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()


@contextlib.contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise type(error)(f"{where} {error}") from None
