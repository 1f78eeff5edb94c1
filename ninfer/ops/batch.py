"""Batch metadata: the tokens that one forward pass works on."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from ninfer.devices.device import Device, Work
from ninfer.devices.tensor import Tensor
from ninfer.ops.deferred_norm import MatmulInput
from ninfer.ops.projection import Projection
from ninfer.ops.slots import SPAN, SlotTable
from ninfer.weights.matrix import Matrix

# A prefill of up to this many tokens always uses the decode kernels for its matmuls and attention.
SHORT_PREFILL = 64
# Shorter ones are padded to one of these widths, which have kernels of their own.
NARROW_PREFILL_WIDTHS = (8, 32)


class LiveSpan(NamedTuple):
    sequence: int  # its place in the batch
    slot: int
    start: int
    size: int  # live tokens
    pending: int
    rows: slice  # of the batch's tensors


class MediaEmbeddings(NamedTuple):
    """The embeddings of media in a chunk of a prompt, and in the token after it, which a drafter may read."""

    sources: Tensor  # int32 [tokens + 1]: the row that replaces each token's embedding, or -1
    rows: Tensor  # activations [tokens + 1, features]


class Matmul(NamedTuple):
    """A matmul that has just been queued, as a batch's watcher sees it. Its tensors last until the watcher returns."""

    matrix: Matrix
    x: MatmulInput
    product: Projection | None = None  # only `linear` has one
    experts: int = 1  # that the matrix stacks
    routes: np.ndarray | None = None  # [rows of x, k]: the experts that each row goes to


Watcher = Callable[[Matmul], None]


@attrs.frozen
class Batch:
    """A batch is `sequences` rows of `width` tokens. Activations are [sequences x width, features].

    Only the device knows which slots the rows belong to and how many tokens of each are live, so one CUDA
    graph serves every round of that shape. A prefill batch is one sequence; unless padded, all its tokens are live.
    A barrier follows whatever writes the spans, so with PDL a kernel may read them and the page table before it waits.
    """

    device: Device
    table: SlotTable
    spans: Tensor  # SPAN [sequences]
    width: int
    prefill: bool = False
    padded: bool = False  # it is a short prefill chunk, padded to the width of its CUDA graph
    in_int8: bool = False  # the prefill's matmuls are in INT8, so other ops may round their operands to that too
    end: int | None = None  # the position after its last token, if the host knows it
    prompt: np.ndarray | None = None  # its sequence's tokens, if the device is still busy with an earlier chunk
    media_embeddings: MediaEmbeddings | None = None
    before_norm: Work | None = None  # chunked prefill: lets the engine run decode rounds in the middle of a long chunk
    wanted_drafts: int = 0  # in `Drafter.draft`: how many the next round is likely to verify
    watch: Watcher | None = None  # while a text is scored: for calibration, and for the head's logits

    @property
    def sequences(self) -> int:
        return self.spans.shape[0]

    @property
    def tokens(self) -> int:
        return self.sequences * self.width

    @property
    def bulk(self) -> bool:
        """Whether it is a prefill chunk whose matmuls go to cuBLASLt, each after dequantising its weights."""
        return self.long_prefill and not self.padded

    @property
    def long_prefill(self) -> bool:
        return self.prefill and self.width > SHORT_PREFILL

    def activations(self, name: str, features: int) -> Tensor:
        """Returns the scratch buffer `name`, with a row for each token."""
        return self.device.scratch(name, (self.tokens, features), self.device.activation_dtype)

    def loose_rows(self, count: int) -> "Batch":
        """Returns a batch for `linear` over rows that are no tokens of a sequence, such as the patches of an image."""
        return _LooseRows(self.device, self.table, self.spans[:1], count, prefill=True)

    def with_rows(self, each: int) -> "Batch":
        """Returns a batch for `linear` over activations that have `each` consecutive rows for every token."""
        wider = attrs.evolve(self, width=each * self.width)
        if self.device.card:
            return wider
        spans = self.device.scratch("spans of rows", self.spans.shape, SPAN)  # the CPU multiplies only live rows
        self.device.compute(_multiply_counts, self.spans, each, spans)
        return attrs.evolve(wider, spans=spans)

    def live_spans(self) -> Iterator[LiveSpan]:
        """Yields the sequences that have live tokens. Only reference implementations can use it."""
        for sequence, (slot, start, count, pending) in enumerate(self.spans.array.tolist()):
            if count:
                first = sequence * self.width
                yield LiveSpan(sequence, slot, start, count, pending, slice(first, first + count))


class _LooseRows(Batch):
    @property
    def bulk(self) -> bool:
        """These rows go to cuBLASLt however few they are, so that their matmuls need no kernels of their own."""
        return True


def _multiply_counts(spans: Tensor, factor: int, out: Tensor) -> None:
    out.array[:] = spans.array
    out.array["count"] *= factor
