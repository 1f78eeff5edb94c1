"""The two kinds of forward pass: a prefill chunk, and a round, which is one decode-and-verify step."""

import bisect
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.device import Work
from ninfer.devices.tensor import Tensor
from ninfer.messages import Media
from ninfer.modeling.build import LoadedModel
from ninfer.modeling.drafter import Features
from ninfer.ops.batch import NARROW_PREFILL_WIDTHS, Batch, Watcher
from ninfer.ops.embedding import embed
from ninfer.ops.linear.fused.wide_tiling import fused_prefill_widths
from ninfer.ops.linear.op import linear
from ninfer.ops.media_embeddings import with_media
from ninfer.ops.norm.step import Columns
from ninfer.ops.projection import Projection
from ninfer.ops.sampling.losses import token_losses
from ninfer.ops.sampling.op import score
from ninfer.ops.slots import SPAN
from ninfer.ops.verify.op import REPORT, accept, begin_round, end_round

HiddenReader = Callable[[Batch, Tensor], None]

_NORMS_A_LAYER = 2  # a model with another number still works, but its interleaved rounds are less evenly spaced


def _forward(loaded_model: LoadedModel, batch: Batch) -> Features:
    batch.device.release_scratch()
    layers = next(iter(loaded_model.drafters)).taps if loaded_model.drafters else ()
    features = loaded_model.model.embedding.columns
    tapped = batch.activations("tapped", len(layers) * features) if layers else None
    taps = {layer: Columns(tapped, index * features) for index, layer in enumerate(layers) if tapped}
    return Features(loaded_model.model.forward(batch, taps), tapped)


def _consume(loaded_model: LoadedModel, batch: Batch, read_hidden: HiddenReader | None = None) -> Features:
    features = _forward(loaded_model, batch)
    if read_hidden:
        read_hidden(batch, features.hidden)
    for drafter in loaded_model.drafters:
        drafter.observe(batch, features)
    return features


def chunk_of(loaded_model: LoadedModel, slot: int, start: int, count: int) -> Batch:
    device, in_int8 = loaded_model.device, loaded_model.weights.prefills_in_int8
    spans = device.scratch("spans", (1,), SPAN)
    batch = Batch(device, loaded_model.table, spans, count, prefill=True, in_int8=in_int8, end=start + count)
    device.upload(batch.spans, np.array([(slot, start, count, 0)], SPAN))
    return batch


def prefill(
    loaded_model: LoadedModel,
    slot: int,
    start: int,
    count: int,
    scored: int = 0,
    media: Sequence[Media] = (),
    interleaved_rounds: Sequence[Work] = (),
    read_hidden: HiddenReader | None = None,
    watch: Watcher | None = None,
    prompt: np.ndarray | None = None,
) -> None:
    """Consumes `count` tokens of a slot's history. A prompt needs no logits: the first round takes its last token.

    For the last `scored` of them, the loss of the token that follows each goes into `loaded_model.losses`.
    `media` are those of the whole prompt. `interleaved_rounds` may run rounds of other slots, and are spread evenly
    between the layers. `read_hidden` gets the model's final hidden states, before a drafter overwrites them.
    `watch` sees every matmul. `prompt` is as in `Batch`.
    """
    batch = attrs.evolve(chunk_of(loaded_model, slot, start, count), watch=watch, prompt=prompt)
    if interleaved_rounds:
        batch = attrs.evolve(batch, before_norm=_spread(interleaved_rounds, _NORMS_A_LAYER * loaded_model.layers))
    if loaded_model.media and media:
        batch = attrs.evolve(batch, media_embeddings=loaded_model.media.media_embeddings(batch, slot, start, media))
    cache = loaded_model.expert_cache
    with cache.streaming() if cache and batch.bulk else contextlib.nullcontext():
        features = _consume(loaded_model, batch, read_hidden)
    if scored:
        assert loaded_model.losses
        end = start + count
        targets = loaded_model.table.history[slot][end - scored + 1 : end + 1]
        out = loaded_model.losses[end - scored : end]
        token_losses(batch, features.hidden[count - scored :], loaded_model.model.head, targets, out)


def _spread(interleaved_rounds: Sequence[Work], calls: int) -> Work:
    """Returns a callback that, over about `calls` calls, runs the rounds at even intervals."""
    due, counter = collections.defaultdict(list), itertools.count()
    for number, interleaved_round in enumerate(interleaved_rounds, start=1):
        due[number * calls // (len(interleaved_rounds) + 1)].append(interleaved_round)

    def call() -> None:
        for interleaved_round in due[next(counter)]:
            interleaved_round()

    return call


def dry_run_media(loaded_model: LoadedModel, longest_chunk: int) -> None:
    """Uses every kernel and all the workspace that media add to a prefill."""
    assert loaded_model.media
    batch = chunk_of(loaded_model, 0, 0, longest_chunk)
    batch = attrs.evolve(batch, media_embeddings=loaded_model.media.dry_run(batch))
    with_media(batch, embed(batch, loaded_model.model.embedding))


def short_widths(loaded_model: LoadedModel, longest_chunk: int) -> list[int]:
    """Returns the padded lengths of the prefill chunks that a GPU replays as CUDA graphs.

    Longer chunks are faster through cuBLAS, although it needs the weights dequantised. Routed experts never go there,
    so a model that has them gains too little from 8 bits to give up its graphs.
    """
    if not (card := loaded_model.device.card):
        return []
    lowbit = bool(loaded_model.weights.prefill_activations) and not loaded_model.weights.routed_experts
    widths = [*NARROW_PREFILL_WIDTHS, *fused_prefill_widths(card, lowbit)]
    return widths[: bisect.bisect_left(widths, longest_chunk) + 1]


class ShortChunk:
    """A prefill of up to `width` tokens of text, as a CUDA graph: launching its kernels takes longer than they do."""

    def __init__(self, loaded_model: LoadedModel, width: int) -> None:
        self.width = width
        self._loaded_model = loaded_model
        spans = loaded_model.device.scratch("spans", (1,), SPAN)
        self._batch = Batch(loaded_model.device, loaded_model.table, spans, width, prefill=True, padded=True)
        self._work: Work = self._consume

    def prepare(self, as_graph: bool) -> None:
        device = self._loaded_model.device
        self._batch = attrs.evolve(self._batch, in_int8=self._loaded_model.weights.prefills_in_int8)
        device.warm_up(functools.partial(self.run, 0, 0, 1))
        self._work = device.capture(self._consume) if as_graph else self._consume

    def run(
        self, slot: int, start: int, count: int, interleaved_rounds: Sequence[Work] = (), use_graph: bool = True
    ) -> None:
        """With `interleaved_rounds`, as in `prefill`, the same kernels are launched one by one."""
        self._loaded_model.device.upload(self._batch.spans, np.array([(slot, start, count, 0)], SPAN))
        if use_graph and not interleaved_rounds:
            self._work()
        else:
            before_norm = _spread(interleaved_rounds, _NORMS_A_LAYER * self._loaded_model.layers)
            _consume(self._loaded_model, attrs.evolve(self._batch, before_norm=before_norm))

    def _consume(self) -> None:
        _consume(self._loaded_model, self._batch)


class Round:
    """A decode round of one shape, as two CUDA graphs. The host may upload grammar masks while the first one runs."""

    logits: Projection
    rankings: Tensor

    def __init__(self, loaded_model: LoadedModel, members: Tensor, width: int, drafts: int) -> None:
        """`members` is int32 [sequences]: the round's slots, and -1 for padding. It asks each drafter for `drafts`."""
        device = loaded_model.device
        self._loaded_model = loaded_model
        self._members, self._drafts = members, drafts
        # With several slots, a round may run in the middle of another slot's chunk.
        self._own_scratch = functools.partial(
            device.separate_scratch, "round " if loaded_model.memory.slots > 1 else ""
        )
        with self._own_scratch():
            self.batch = Batch(device, loaded_model.table, device.scratch("spans", members.shape, SPAN), width)
            self.reports = device.scratch("reports", members.shape, REPORT)
            words = ceil_div(loaded_model.table.counts.shape[1], 32)
            self.masks = device.scratch("token masks", (self.batch.sequences, width, words), np.uint32)
        self.verify: Work = self._verify
        self.sample_and_draft: Work = self._sample_and_draft

    def prepare(self, as_graphs: bool) -> None:
        """Warms up and captures both halves. All members must be padding meanwhile."""
        device = self._loaded_model.device
        device.warm_up(self._verify)
        self.verify = device.capture(self._verify) if as_graphs else self._verify
        device.warm_up(self._sample_and_draft)
        self.sample_and_draft = device.capture(self._sample_and_draft) if as_graphs else self._sample_and_draft

    def run_without_graphs(self) -> None:
        """Runs both halves eagerly, for tools that watch each kernel."""
        self._verify()
        self._sample_and_draft()

    def _verify(self) -> None:
        """Runs the target over each slot's anchor and drafts."""
        with self._own_scratch():
            begin_round(self.batch, self._members)
            self._features = _forward(self._loaded_model, self.batch)
            self.logits = linear(self.batch, self._features.hidden, self._loaded_model.model.head, "logits")

    def _sample_and_draft(self) -> None:
        """Samples every position, accepts the drafts that equal the samples, and drafts again."""
        with self._own_scratch():
            self.batch.device.release_scratch()
            masks = self.masks.view((self.batch.tokens, self.masks.shape[2]))
            scores = score(self.batch, self.logits, self._loaded_model.token_limit, masks=masks)
            accept(self.batch, scores.sample(), self.reports)
            self.rankings = scores.rank()
            for drafter, most in self._loaded_model.drafters.items():
                drafter.draft(attrs.evolve(self.batch, wanted_drafts=min(self._drafts, most)), self._features)
            end_round(self.batch, self.reports)
