"""The model runner: fills slots, runs prefill chunks and decode rounds, and swaps sequences out and in."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.device import Work
from ninfer.devices.tensor import Tensor
from ninfer.devices.workspace import Scratch
from ninfer.engine.passes import Round, ShortChunk, chunk_of, dry_run_media, prefill, short_widths
from ninfer.engine.pool import page_runs
from ninfer.engine.widths import Widths
from ninfer.errors import CheckpointError
from ninfer.messages import Constraint, ExpertTraffic, Job, Media
from ninfer.modeling.build import LoadedModel
from ninfer.modeling.media import runs_of_chunk
from ninfer.ops.batch import NARROW_PREFILL_WIDTHS, SHORT_PREFILL, Batch, Watcher
from ninfer.ops.copies import copy_pieces
from ninfer.ops.sampling.prompt_ranking import rank_prompt, ranking_buffers
from ninfer.ops.slots import IN_PROMPT, PAGE_TOKENS, SLOT, SPAN, STATE
from ninfer.options import Options
from ninfer.sampling import MAX_STOP_TOKENS


@attrs.frozen
class RoundResult:
    reports: np.ndarray  # REPORT [sequences]
    rankings: np.ndarray | None  # RANKING [sequences, width]
    device_seconds: float
    experts: ExpertTraffic | None = None  # if experts lie in RAM


@attrs.frozen
class SavedSequence:
    """A preempted sequence's memory, swapped out to the host."""

    fixed: list[np.ndarray]
    paged: list[np.ndarray]


class ModelRunner:
    """Nothing here waits for the device, except `save`, `losses`, `prefill_and_rank`, media and some results.

    Work runs in order, so a slot or page may be given to another sequence while rounds that use it are in flight.
    """

    def __init__(self, loaded_model: LoadedModel, options: Options) -> None:
        self.loaded_model = loaded_model
        self._device, self._table, self._options = loaded_model.device, loaded_model.table, options
        slots = options.max_concurrency
        self._members = self._device.allocate(STATE, (slots,), np.int32)
        self._member_slots: Sequence[int] | None = None
        self._to_fold = Batch(self._device, self._table, self._device.allocate(STATE, (1,), SPAN), 1)
        self._fold: Work = self._run_folds
        # Batches are padded to few sizes and widths, since each pair of them is a CUDA graph.
        self._sizes = sorted({min(2**power, slots) for power in range(6)})
        self.widths = Widths.of(loaded_model.drafters, loaded_model.usual_drafts, options.draft_tokens)
        self._rounds = {
            (size, width): Round(loaded_model, self._members[:size], width, self.widths.drafts_after(width))
            for size in self._sizes
            for width in self.widths.for_batch(size)
        }
        self._longest_chunk = min(options.chunk_tokens, self._table.max_context - 1)
        self._short_chunks = [
            ShortChunk(loaded_model, width) for width in short_widths(loaded_model, self._longest_chunk)
        ]

    def prepare(self) -> None:
        """Warms up every shape of pass and captures the CUDA graphs, so that no request waits for that."""
        longest, cache = self._longest_chunk, self.loaded_model.expert_cache
        # Where the experts' RAM is not pinned, each layer waits for the host.
        as_graphs = not self._options.no_cuda_graph and (cache is None or cache.store.pinned)
        # Short chunks prepare themselves below, but not the head that scoring adds to them.
        shorter = (*NARROW_PREFILL_WIDTHS, SHORT_PREFILL) if self.loaded_model.losses else (SHORT_PREFILL,)
        for count in (longest, *(min(longest, width) for width in shorter)):
            scored = count if self.loaded_model.losses else 0
            self._device.warm_up(functools.partial(prefill, self.loaded_model, 0, 0, count, scored))
        self._device.warm_up(functools.partial(self._dry_run_ranking, longest))
        if self.loaded_model.media:
            self._device.warm_up(functools.partial(dry_run_media, self.loaded_model, longest))
        for chunk in self._short_chunks:
            chunk.prepare(as_graph=as_graphs)
        if self._device.card:
            byte = self._members.address
            self._device.warm_up(functools.partial(copy_pieces, self._device, np.array([(byte, byte + 1, 1)])))
        self._set_members([])
        for each in self._rounds.values():
            each.prepare(as_graphs=as_graphs)
        if self.loaded_model.memory.folds and not self._options.no_prefix_reuse:
            self._device.warm_up(self._run_folds)
            self._fold = self._run_folds if self._options.no_cuda_graph else self._device.capture(self._run_folds)
        if cache:
            cache.start()
            cache.warn_if_unpinned(next(iter(self._rounds.values())).verify)

    # Slots

    def admit(self, slot: int, job: Job, limit: int, prepared: Sequence[Any]) -> None:
        """Sets a slot up as it will be after the prefill. `prepared` has each drafter's own data."""
        device, table, sampling = self._device, self._table, job.sampling
        tokens = np.concatenate([job.prompt.array, np.array(job.forced, np.int32)])[:limit]
        record = np.zeros((), SLOT)
        record["known"], record["filled"], record["limit"] = len(tokens), len(tokens), limit
        record["length"] = len(job.prompt) - 1
        for name in ("seed", "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"):
            record[name] = getattr(sampling, name)
        record["repetition_penalty"] = 0 if sampling.repetition_penalty == 1 else sampling.repetition_penalty
        record["top_k"] = min(sampling.top_k or 0, self.loaded_model.token_limit)
        record["forced_acceptance"] = -1 if job.forced_acceptance is None else job.forced_acceptance
        record["top_logprobs"] = -1 if job.top_logprobs is None else job.top_logprobs
        record["stop_tokens"] = [*job.stop_tokens, *[-1] * (MAX_STOP_TOKENS - len(job.stop_tokens))]
        record["biased"], record["masked"] = bool(sampling.logit_bias), job.constraint is not None
        device.upload(table.slots[slot], record)
        device.upload(table.history[slot][: len(tokens)], tokens)
        if record["repetition_penalty"]:
            counts = np.zeros(table.counts.shape[1], np.int32)
            counts[tokens[: len(job.prompt)]] = IN_PROMPT
            device.upload(table.counts[slot], counts)
        else:
            device.zero(table.counts[slot])
        if sampling.logit_bias:
            biases = np.zeros(table.biases.shape[1], np.float32)
            np.add.at(biases, *map(list, zip(*sampling.logit_bias, strict=True)))
            device.upload(table.biases[slot], biases)
        for drafter, data in zip(self.loaded_model.drafters, prepared, strict=True):
            drafter.admit(slot, data)
        self.set_positions(slot, job)

    def set_positions(self, slot: int, job: Job) -> None:
        """Uploads the slot's M-RoPE offsets. Call it again after `restore`: preemption does not save them."""
        if self.loaded_model.media:
            self.loaded_model.media.admit(slot, job.media)

    def map_pages(self, slot: int, pages: Sequence[int], first: int) -> None:
        """Enters `pages[first:]` in the slot's page table."""
        self._device.upload(self._table.pages[slot][first : len(pages)], np.array(pages[first:], np.int32))

    def resume(self, slot: int, tokens: int, forced: Sequence[int], limit: int) -> None:
        """Resumes a slot that froze with this many tokens, and has it output `forced` next."""
        known = tokens + len(forced)
        if forced:
            self._device.upload(self._table.history[slot][tokens:known], np.array(forced, np.int32))
        first_fields = np.array([known, known, limit, 0], np.int32)  # known, filled, limit, frozen
        self._device.upload(self._table.slots[slot].view(first_fields.shape, np.int32), first_fields)

    def replace_stop(self, slot: int, position: int, token: int, stop_token: int) -> None:
        """Overwrites the stop token at which a slot froze, and has the penalties forget it."""
        self._device.upload(self._table.history[slot][position : position + 1], np.array([token], np.int32))
        below_the_flag = self._table.counts[slot][stop_token : stop_token + 1].view((3,), np.uint8)  # see IN_PROMPT
        self._device.upload(below_the_flag, np.zeros(3, np.uint8))

    def fold(self, slot: int, consumed: int, pending: int) -> None:
        """Folds the `pending` tokens that an ended slot's last round accepted into its recurrent state."""
        self._device.upload(self._to_fold.spans, np.array([(slot, consumed, 1, pending)], SPAN))
        self._fold()

    def save(self, slot: int, pages: Sequence[int]) -> SavedSequence:
        download, memory, runs = self._device.download, self.loaded_model.memory, page_runs(pages)
        paged = [np.concatenate([download(pool[run.start : run.stop]) for run in runs]) for pool in memory.paged]
        return SavedSequence([download(state[slot]) for state in memory.fixed], paged)

    def restore(self, slot: int, pages: Sequence[int], saved: SavedSequence) -> None:
        """Swaps a sequence back in. Any slot will do, and `pages` must be at least as many as were saved."""
        upload, memory = self._device.upload, self.loaded_model.memory
        for state, values in zip(memory.fixed, saved.fixed, strict=True):
            upload(state[slot], values)
        for pool, values in zip(memory.paged, saved.paged, strict=True):
            done = 0
            for run in page_runs(pages[: len(values)]):
                upload(pool[run.start : run.stop], values[done : done + len(run)])
                done += len(run)

    # Passes

    def encode_media(self, slot: int, start: int, count: int, media: Sequence[Media]) -> Iterator[None]:
        """Runs the vision encoder for a chunk, in steps. Rounds may run between the steps, but no other chunk may."""
        if self.loaded_model.media and runs_of_chunk(media, start, count):
            yield from self.loaded_model.media.encode(
                chunk_of(self.loaded_model, slot, start, count), slot, start, media
            )

    def prefill(
        self,
        slot: int,
        start: int,
        count: int,
        media: Sequence[Media] = (),
        interleaved_rounds: Sequence[Work] = (),
        prompt: np.ndarray | None = None,
    ) -> Callable[[], float]:
        """Queues a prefill chunk, and returns a function that waits for it.

        `media` are the whole prompt's. Any that are not encoded yet are encoded here, which waits for the device.
        `interleaved_rounds` are called between the layers of a long chunk, and may run rounds of other slots.
        Give the `prompt` if another chunk is in flight, so that the host's part of this one overlaps that.
        """
        if not runs_of_chunk(media, start, count) and (short := self._short_chunk_for(count)):
            return self._device.timed(lambda: short.run(slot, start, count, interleaved_rounds))
        return self._device.timed(
            lambda: prefill(self.loaded_model, slot, start, count, 0, media, interleaved_rounds, prompt=prompt)
        )

    def prefill_and_rank(
        self, slot: int, start: int, count: int, job: Job, interleaved_rounds: Sequence[Work]
    ) -> np.ndarray:
        """Runs a chunk as `prefill` does, and waits for it. Returns RANKING [count], of the token after each."""
        rankings: list[Tensor] = []

        def rank(batch: Batch, hidden: Tensor) -> None:
            rankings.append(self._rank_prompt(batch, hidden, slot, job.prompt_logprobs or 0))

        prefill(self.loaded_model, slot, start, count, 0, job.media, interleaved_rounds, rank)
        return self._device.download(rankings[0])

    def prefill_without_graphs(self, slot: int, start: int, count: int) -> None:
        """Launches the kernels of a text `prefill` one by one, for tools that watch each of them."""
        if short := self._short_chunk_for(count):
            short.run(slot, start, count, use_graph=False)
        else:
            prefill(self.loaded_model, slot, start, count)

    def losses(self, tokens: Sequence[int], first: int, watch: Watcher | None = None) -> np.ndarray:
        """Returns the negative log-probability of each of `tokens[first:]`, given those before it.

        It takes slot 0 and the first pages for itself. `watch` sees the head's matmuls in the order of the scored
        tokens. A plan that was made for scoring is faster, and shows it every other matmul too.
        """
        assert 0 < first < len(tokens)
        if max(tokens) >= self.loaded_model.token_limit:
            raise CheckpointError(f"the tokenizer gives the id {max(tokens)}, which the model lacks; use its own")
        self.map_pages(0, range(ceil_div(len(tokens), PAGE_TOKENS)), 0)
        self._device.upload(self._table.history[0][: len(tokens)], np.array(tokens, np.int32))
        inputs, chunk = len(tokens) - 1, self._options.chunk_tokens
        losses, ranked = self.loaded_model.losses, []

        def rank(scored: int, batch: Batch, hidden: Tensor) -> None:
            last = attrs.evolve(batch, width=scored, watch=watch)
            ranked.append(-self._device.download(self._rank_prompt(last, hidden[-scored:], 0, 0))["logprob"])

        for start in range(0, inputs, chunk):
            count = min(chunk, inputs - start)
            scored = max(0, start + count - max(start, first - 1))
            if losses:
                prefill(self.loaded_model, 0, start, count, scored, watch=watch)
            else:
                prefill(
                    self.loaded_model, 0, start, count, read_hidden=functools.partial(rank, scored) if scored else None
                )
        return self._device.download(losses[first - 1 : inputs]) if losses else np.concatenate(ranked)

    def round_of(self, sequences: int, width: int) -> Round:
        """`width` is one of `widths.for_batch(sequences)`."""
        return self._rounds[next(size for size in self._sizes if size >= sequences), width]

    def round_for(self, drafts: Sequence[int]) -> Round:
        """Returns a round that holds these drafts and makes the usual number, for tools that skip the width policy."""
        return self.round_of(len(drafts), self.widths.holding(len(drafts), max(*drafts, self.widths.usual_drafts)))

    def start_round(self, shape: Round, slots: Sequence[int]) -> Callable[[], float]:
        """Queues a round's first half. Pass the result to `end_round`."""
        self._set_members(slots)
        return self._device.timed(shape.verify)

    def mask(self, shape: Round, sequence: int, constraint: Constraint, drafts: Sequence[int]) -> None:
        """Uploads one sequence's grammar masks, one for each draft position. Call it between a round's halves."""
        drafts = drafts[: shape.batch.width - 1]
        masks = np.full((len(drafts) + 1, shape.masks.shape[2]), 0xFFFFFFFF, np.uint32)
        constraint.fill_masks(drafts, masks)
        self._device.upload(shape.masks[sequence][: len(masks)], masks)

    def end_round(self, shape: Round, started: Callable[[], float], ranked: bool) -> Callable[[], RoundResult]:
        """Queues a round's second half, and returns a function that waits for the result."""
        ended = self._device.timed(shape.sample_and_draft)
        cache = self.loaded_model.expert_cache
        traffic = cache.after_round() if cache else lambda: None
        reports = self._device.download_later(shape.reports)
        rankings = self._device.download_later(_by_sequence(shape)) if ranked else lambda: None
        return lambda: RoundResult(reports(), rankings(), started() + ended(), traffic())

    def _rank_prompt(self, batch: Batch, hidden: Tensor, slot: int, alternatives: int) -> Tensor:
        loaded_model = self.loaded_model
        history = self._table.history[slot]
        return rank_prompt(batch, hidden, loaded_model.model.head, history, loaded_model.token_limit, alternatives)

    def _dry_run_ranking(self, longest: int) -> None:
        """Uses the kernels and the workspace that `prefill_and_rank` adds, on whatever the last pass has left."""
        ranking_buffers(self._device, longest)
        batch = chunk_of(self.loaded_model, 0, 0, min(longest, SHORT_PREFILL))
        self._rank_prompt(batch, batch.activations(Scratch.NORMED, self.loaded_model.model.head.columns), 0, 0)

    def _short_chunk_for(self, count: int) -> ShortChunk | None:
        return next((chunk for chunk in self._short_chunks if count <= chunk.width), None)

    def _run_folds(self) -> None:
        for fold in self.loaded_model.memory.folds:
            fold(self._to_fold)

    def _set_members(self, slots: Sequence[int]) -> None:
        if slots != self._member_slots:
            padding = [-1] * (self._members.shape[0] - len(slots))
            self._device.upload(self._members, np.array([*slots, *padding], np.int32))
            self._member_slots = slots


def _by_sequence(shape: Round) -> Tensor:
    return shape.rankings.view((shape.batch.sequences, shape.batch.width))
