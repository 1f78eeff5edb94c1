"""Memory that belongs to a sequence. Models and drafters declare it, and the engine can move all of it."""

from collections.abc import Callable

import attrs
import numpy as np
from numpy.typing import DTypeLike

from ninfer.devices.device import Device
from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.kv_codec import KvCache, KvCodec
from ninfer.ops.slots import PAGE_TOKENS, STATE

KV_PAGES = "KV cache"


@attrs.define
class SequenceMemory:
    """Two kinds: paged rows, which grow with the sequence and can be cut anywhere, and fixed state, which cannot.

    Neither is cleared between sequences. An op that keeps state starts afresh when its span starts at position 0.
    """

    device: Device
    slots: int
    pages: int
    max_context: int
    max_width: int  # the most tokens of one sequence in a round
    codec: KvCodec
    fixed: list[Tensor] = attrs.field(factory=list)  # each [slots, ...]
    paged: list[Tensor] = attrs.field(factory=list)  # each [pages, ...]
    cached: list[Tensor] = attrs.field(factory=list)  # those of `fixed` that a checkpoint holds
    # For ops that leave a round's kept tokens pending. Each brings its cached state up to the start of the batch's
    # one span. It runs between the halves of a round, so it may use no scratch buffer.
    folds: list[Callable[[Batch], None]] = attrs.field(factory=list)

    @property
    def page_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self.paged)

    @property
    def state_pages(self) -> int:
        """What a checkpoint takes beside its full pages: the cached state, and the page that is partly filled."""
        return 1 + -(-sum(state[0].nbytes for state in self.cached) // self.page_bytes) if self.paged else 0

    def state(self, shape: tuple[int, ...], dtype: DTypeLike, *, cached: bool = True) -> Tensor:
        """Fixed state: [slots, *shape]. If `cached`, it follows from the tokens alone and others may resume from it."""
        self.fixed.append(self.device.allocate(STATE, (self.slots, *shape), dtype))
        if cached:
            self.cached.append(self.fixed[-1])
        return self.fixed[-1]

    def kv_cache(self, heads: int, head_dim: int, window: int = 0, codec: KvCodec | None = None) -> KvCache:
        """One attention layer's cache, by default in the codec of --kv-dtype.

        With a window it is a fixed ring, for drafters. A chunk of a prompt may be stored there, but `Attention` refuses
        to attend with more tokens than the ring has room for. A model's sliding layers take a paged cache.
        """
        codec = codec or self.codec
        page = heads, KvCache.page_bytes(codec, head_dim)
        if not window:
            self.paged.append(self.device.allocate(KV_PAGES, (self.pages, *page), np.uint8))
            return KvCache(self.paged[-1], codec, head_dim)
        ring_pages = -(-min(window + self.max_width, self.max_context) // PAGE_TOKENS)
        ring = self.state((ring_pages, *page), np.uint8)
        return KvCache(ring.view((self.slots * ring_pages, *page)), codec, head_dim, ring_pages)
