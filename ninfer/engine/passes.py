"""The two kinds of pass over the model: a chunk of a prompt, and a round."""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from ninfer.devices.device import Work
from ninfer.devices.tensor import Tensor
from ninfer.messages import Media
from ninfer.modeling.build import Resident
from ninfer.modeling.drafter import Features
from ninfer.ops.batch import Batch
from ninfer.ops.linear.op import embed, linear
from ninfer.ops.linear.wide_tiling import fused_prefill_widths
from ninfer.ops.media_embeddings import with_media
from ninfer.ops.norm.op import Columns
from ninfer.ops.projection import Projection
from ninfer.ops.sampling.losses import token_losses
from ninfer.ops.sampling.op import score
from ninfer.ops.slots import SPAN
from ninfer.ops.verify.op import REPORT, accept, begin_round, end_round

HiddenReader = Callable[[Batch, Tensor], None]

_NORMS_A_LAYER = 2  # with another number, a chunk's parts are only less even


def _forward(resident: Resident, batch: Batch) -> Features:
    layers = next(iter(resident.drafters)).taps if resident.drafters else ()
    features = resident.model.embedding.columns
    tapped = batch.activations("tapped", len(layers) * features) if layers else None
    taps = {layer: Columns(tapped, index * features) for index, layer in enumerate(layers) if tapped}
    return Features(resident.model.forward(batch, taps), tapped)


def _consume(resident: Resident, batch: Batch, read_hidden: HiddenReader | None = None) -> Features:
    features = _forward(resident, batch)
    if read_hidden:
        read_hidden(batch, features.hidden)
    for drafter in resident.drafters:
        drafter.observe(batch, features)
    return features


def chunk_of(resident: Resident, slot: int, start: int, count: int) -> Batch:
    device = resident.device
    batch = Batch(device, resident.table, device.scratch("spans", (1,), SPAN), count, prefill=True, end=start + count)
    device.upload(batch.spans, np.array([(slot, start, count, 0)], SPAN))
    return batch


def prefill(
    resident: Resident,
    slot: int,
    start: int,
    count: int,
    scored: int = 0,
    media: Sequence[Media] = (),
    interludes: Sequence[Work] = (),
    read_hidden: HiddenReader | None = None,
) -> None:
    """Consumes `count` tokens of a slot's history. A prompt needs no logits: the first round takes its last token.

    For the last `scored` of them, the loss of the token that follows each goes into `resident.losses`.
    `media` are those of the whole prompt. `interludes` may run rounds of other slots, and cut the pass into even parts.
    `read_hidden` gets the model's final hidden states, before a drafter overwrites them.
    """
    batch = chunk_of(resident, slot, start, count)
    if interludes:
        batch = attrs.evolve(batch, before_norm=_spread(interludes, _NORMS_A_LAYER * resident.layers))
    if resident.media and media:
        batch = attrs.evolve(batch, inlay=resident.media.inlay(batch, slot, start, media))
    features = _consume(resident, batch, read_hidden)
    if scored:
        assert resident.losses
        end = start + count
        targets, out = resident.table.history[slot][end - scored + 1 : end + 1], resident.losses[end - scored : end]
        token_losses(batch, features.hidden[count - scored :], resident.model.head, targets, out)


def _spread(interludes: Sequence[Work], calls: int) -> Work:
    """Of about so many calls of the result, some run the next of the interludes."""
    due, counter = collections.defaultdict(list), itertools.count()
    for number, interlude in enumerate(interludes, start=1):
        due[number * calls // (len(interludes) + 1)].append(interlude)

    def call() -> None:
        for interlude in due[next(counter)]:
            interlude()

    return call


def rehearse_media(resident: Resident, longest_chunk: int) -> None:
    """Uses every kernel and all the workspace that media add to a prefill."""
    assert resident.media
    batch = chunk_of(resident, 0, 0, longest_chunk)
    batch = attrs.evolve(batch, inlay=resident.media.rehearse(batch))
    with_media(batch, embed(batch, resident.model.embedding))


def short_widths(resident: Resident, longest_chunk: int) -> list[int]:
    """Those of a GPU's short chunks. Longer ones are faster through cuBLAS, though it needs the weights dequantised."""
    if not (card := resident.device.card):
        return []
    narrowing = resident.weights.narrowing
    widths = [8, 32, *fused_prefill_widths(card, narrow=bool(narrowing and narrowing.description))]
    return widths[: bisect.bisect_left(widths, longest_chunk) + 1]


class ShortChunk:
    """A prefill of up to `width` tokens of text, as a CUDA graph: launching its kernels takes longer than they do."""

    def __init__(self, resident: Resident, width: int) -> None:
        self.width = width
        self._resident = resident
        spans = resident.device.scratch("spans", (1,), SPAN)
        self._batch = Batch(resident.device, resident.table, spans, width, prefill=True, padded=True)
        self._work: Work = self._consume

    def prepare(self, as_graph: bool) -> None:
        device = self._resident.device
        device.warm_up(functools.partial(self.run, 0, 0, 1))
        self._work = device.capture(self._consume) if as_graph else self._consume

    def run(self, slot: int, start: int, count: int, interludes: Sequence[Work] = (), use_graph: bool = True) -> None:
        """With `interludes`, as in `prefill`, the same kernels are launched one by one."""
        self._resident.device.upload(self._batch.spans, np.array([(slot, start, count, 0)], SPAN))
        if use_graph and not interludes:
            self._work()
        else:
            before_norm = _spread(interludes, _NORMS_A_LAYER * self._resident.layers)
            _consume(self._resident, attrs.evolve(self._batch, before_norm=before_norm))

    def _consume(self) -> None:
        _consume(self._resident, self._batch)


class Round:
    """A round of one shape, in two halves. The host may act between them while the first one runs."""

    logits: Projection
    rankings: Tensor

    def __init__(self, resident: Resident, members: Tensor, width: int, drafts: int) -> None:
        """`members` is int32 [sequences]: the round's slots, and -1 for padding. It asks each drafter for `drafts`."""
        device = resident.device
        self._resident = resident
        self._members, self._drafts = members, drafts
        # With several slots, a round may run in the middle of another slot's chunk.
        self._own_scratch = functools.partial(device.separate_scratch, "round " if resident.memory.slots > 1 else "")
        with self._own_scratch():
            self.batch = Batch(device, resident.table, device.scratch("spans", members.shape, SPAN), width)
            self.reports = device.scratch("reports", members.shape, REPORT)
            words = -(-resident.table.counts.shape[1] // 32)
            self.masks = device.scratch("token masks", (self.batch.sequences, width, words), np.uint32)
        self.verify: Work = self._verify
        self.settle: Work = self._settle

    def prepare(self, as_graphs: bool) -> None:
        """To be called while all members are padding."""
        device = self._resident.device
        device.warm_up(self._verify)
        self.verify = device.capture(self._verify) if as_graphs else self._verify
        device.warm_up(self._settle)
        self.settle = device.capture(self._settle) if as_graphs else self._settle

    def run_without_graphs(self) -> None:
        """Both halves, for tools that watch each kernel."""
        self._verify()
        self._settle()

    def _verify(self) -> None:
        """Runs the target over each slot's anchor and drafts."""
        with self._own_scratch():
            begin_round(self.batch, self._members)
            self._features = _forward(self._resident, self.batch)
            self.logits = linear(self.batch, self._features.hidden, self._resident.model.head, "logits")

    def _settle(self) -> None:
        """Samples every position, keeps the drafts that agree, and drafts again."""
        with self._own_scratch():
            masks = self.masks.view((self.batch.tokens, self.masks.shape[2]))
            scores = score(self.batch, self.logits, self._resident.token_limit, masks=masks)
            accept(self.batch, scores.sample(), self.reports)
            self.rankings = scores.rank()
            for drafter, most in self._resident.drafters.items():
                drafter.draft(attrs.evolve(self.batch, wanted_drafts=min(self._drafts, most)), self._features)
            end_round(self.batch, self.reports)
