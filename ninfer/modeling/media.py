"""Multimodal input on the engine's thread: M-RoPE positions at admission, and embeddings when a chunk needs them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from ninfer.devices.device import Device
from ninfer.devices.tensor import Tensor
from ninfer.lru import LruCache
from ninfer.messages import Clip, Media, Picture
from ninfer.modeling.binder import Weights
from ninfer.ops.batch import Batch, MediaEmbeddings
from ninfer.ops.slots import RotaryShifts


class Encoder(Protocol):
    """A vision encoder, which turns pixels into the embeddings of tokens."""

    def encode(self, batch: Batch, pixels: np.ndarray) -> Iterator[Tensor]:
        """Yields a Clip's embeddings [tokens, features] in pieces. Each is valid until the next is asked for.

        It runs before the chunk `batch` does, so it may use any scratch buffer of a prefill. Only between pieces can
        it be cancelled, or other requests' rounds run, so yield one of no tokens after each step of a long computation.
        """

    def sample(self) -> np.ndarray:
        """Returns pixels whose encoding uses every kernel and the most workspace. The plan is made from them."""

    def positions(self, media: Sequence[Media]) -> np.ndarray:
        """Returns M-RoPE positions, int32 [tokens, 3], up to the token after the last run. Later ones rise by one."""


@runtime_checkable
class MultimodalArchitecture(Protocol):
    """An Architecture that --vision works with. Its model, and drafters that embed a prompt, call `with_media`."""

    def build_encoder(self, weights: Weights, max_tokens: int) -> Encoder:
        """Builds the vision encoder, for clips of up to `max_tokens`."""


class MediaFeed:
    """The encoder cache. Embeddings stay on the host, which has room for many, and a chunk uploads its own rows."""

    def __init__(self, device: Device, encoder: Encoder, shifts: RotaryShifts, features: int, cache_bytes: int) -> None:
        self.encoder = encoder
        self._device, self._shifts, self._features = device, shifts, features
        self._cache = LruCache[np.ndarray](cache_bytes)
        self._held: dict[int, dict[bytes, np.ndarray]] = {}  # by slot and digest: clips that its next chunk needs

    def admit(self, slot: int, media: Sequence[Media]) -> None:
        """Uploads a sequence's M-RoPE offsets. Call it whenever one enters a slot, also after preemption."""
        self._held.pop(slot, None)
        positions = self.encoder.positions(media) if media else np.zeros((1, 3), np.int32)
        shifts = positions - np.arange(len(positions), dtype=np.int32)[:, None]
        self._device.upload(self._shifts.rows[slot][: len(shifts)], shifts)
        self._device.upload(self._shifts.last_rows[slot], np.array(len(shifts) - 1, np.int32))

    def encode(self, batch: Batch, slot: int, start: int, media: Sequence[Media]) -> Iterator[None]:
        """Gets the embeddings for the chunk `batch`, which begins at `start`, in steps that wait for the device.

        No other chunk may run before the last step, unless the rest are dropped.
        """
        held = self._held.setdefault(slot, {})
        for run in runs_of_chunk(media, start, batch.tokens):
            clip: Clip = run.payload.clip
            if clip.digest not in held:
                cached = self._cache.get(clip.digest)
                held[clip.digest] = (yield from self._encode_clip(batch, clip)) if cached is None else cached

    def media_embeddings(self, batch: Batch, slot: int, start: int, media: Sequence[Media]) -> MediaEmbeddings | None:
        """Uploads the chunk's embeddings. Whatever `encode` has not done yet is done here, and waited for."""
        end, filled = start + batch.tokens + 1, 0
        if not (wanted := runs_of_chunk(media, start, batch.tokens)):
            return None
        for _ in self.encode(batch, slot, start, media):
            pass
        media_embeddings = self._media_embeddings_for(batch)
        sources, held = np.full(end - start, -1, np.int32), self._held.pop(slot)
        for run in wanted:
            first, stop = max(start, run.start), min(end, run.start + run.tokens)
            picture: Picture = run.payload
            rows = held[picture.clip.digest][picture.number, first - run.start : stop - run.start]
            self._device.upload(media_embeddings.rows[filled : filled + len(rows)], rows)
            sources[first - start : stop - start] = np.arange(filled, filled := filled + len(rows))
        if stop == end or picture.number + 1 < len(picture.clip.pixels):
            self._held[slot] = {picture.clip.digest: held[picture.clip.digest]}
        self._device.upload(media_embeddings.sources, sources)
        return media_embeddings

    def dry_run(self, batch: Batch) -> MediaEmbeddings:
        """Runs all that `media_embeddings` could for such a chunk. The result replaces no token's embedding."""
        for _ in self.encoder.encode(batch, self.encoder.sample()):
            pass
        media_embeddings = self._media_embeddings_for(batch)
        self._device.upload(media_embeddings.sources, np.full(media_embeddings.sources.shape, -1, np.int32))
        return media_embeddings

    def _media_embeddings_for(self, batch: Batch) -> MediaEmbeddings:
        device, count = self._device, batch.tokens + 1
        rows = device.scratch("media embeddings", (count, self._features), device.activation_dtype)
        return MediaEmbeddings(device.scratch("media sources", (count,), np.int32), rows)

    def _encode_clip(self, batch: Batch, clip: Clip) -> Generator[None, None, np.ndarray]:
        """Returns [pictures, tokens, features]."""
        device, pieces = self._device, []
        wait: Callable[[], float] | None = None
        for piece in self.encoder.encode(batch, clip.pixels):
            if piece.shape[0]:
                pieces.append(device.download(piece))
            else:  # waiting for the step before this one keeps the device busy, and its queue short
                if wait:
                    wait()
                wait = device.timed(lambda: None)
            yield
        embeddings = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        embeddings = embeddings.reshape(len(clip.pixels), -1, self._features)
        self._cache.put(clip.digest, embeddings)
        return embeddings


def runs_of_chunk(media: Sequence[Media], start: int, count: int) -> list[Media]:
    """Returns the media that lie in a chunk or on the token after it, which a drafter may read."""
    return [run for run in media if run.start <= start + count and start < run.start + run.tokens]
