"""The continuous batching step: admit requests, queue a decode round, read the previous one, queue a prefill chunk."""

import functools
import logging
import time
from collections.abc import Callable, Iterator

from ninfer.engine.cache.context import ContextCache
from ninfer.engine.cache.opening import CacheSetup
from ninfer.engine.passes import Round
from ninfer.engine.pool import Pool
from ninfer.engine.request import Request, Resume
from ninfer.engine.runner import ModelRunner, RoundResult
from ninfer.engine.scheduler import Scheduler
from ninfer.engine.width_policy import Choice, WidthPolicy
from ninfer.errors import DeviceError, GenerationError, NinferError, QueueTimeoutError
from ninfer.messages import Failed, Finished, Prefilled, PromptRanked
from ninfer.options import Options

log = logging.getLogger("ninfer")

_ENCODING_SECONDS = 0.05  # a step runs the vision encoder this long, then commands and a round get their turn


class EngineCore:
    """Overlap scheduling: it queues each round before reading the previous one, so the device never waits for the host.

    Only one thread may use it.
    """

    def __init__(self, runner: ModelRunner, options: Options, cache: CacheSetup) -> None:
        memory = runner.loaded_model.memory
        pool = Pool(memory.pages)
        tiers, disk_tier = cache.open_tiers(runner.loaded_model, pool)
        self.scheduler = Scheduler[Request](memory.slots, pool, tiers.make_room, memory.max_width, options.chunk_tokens)
        self.cache = ContextCache(self.scheduler, tiers, disk_tier, options.max_spare_checkpoints)
        self.preemptions = 0
        self.rounds = 0  # counts those that gave some request a token
        self._found_no_room: Request | None = None  # it is not tried again until some request stops running
        self._all_wait_for_disk = False  # the last step found only requests that wait for the disk
        self._runner = runner
        self._policy = WidthPolicy(runner.widths)
        self._timeout_seconds = options.pending_timeout_ms / 1000
        self._round_in_flight: tuple[list[Request], Choice, Callable[[], RoundResult]] | None = None
        self._chunk_in_flight: tuple[Request, int, Callable[[], float]] | None = None
        self._encoding: tuple[Request, Iterator[None]] | None = None  # its steps use the prefill's scratch buffers

    @property
    def idle(self) -> bool:
        """Whether a step would do nothing until a request comes, the disk answers or time passes."""
        may_start = self.scheduler.waiting and not self._all_wait_for_disk
        return not (self.scheduler.running or may_start or self._round_in_flight or self._chunk_in_flight)

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)
        self._guarded(request, self.cache.share_prefill, self.scheduler.running)

    def cancel(self, request: Request) -> None:
        self._guarded(request, self.cache.before_cancel)
        self._end(request, request.finished("cancelled"))

    def fail_all(self, error: NinferError) -> None:
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            self._end(request, Failed(error))

    def detach(self) -> Callable[[], None]:
        """Moves the prefix cache off the device, and lets go of the runner. Returns what frees the cache's RAM.

        It must be idle. Until `attach` it takes no request, and its steps only look after the context store.
        """
        tiers, disk_tier = self.cache.tiers, self.cache.disk_tier
        if not tiers.offload_all() and disk_tier:
            disk_tier.flush()
        tiers.empty_gpu()
        del self._runner
        return tiers.page_copier.detach()

    def attach(self, runner: ModelRunner) -> None:
        """Goes on with a runner that was loaded from the same plan."""
        self._runner = runner
        self.cache.tiers.page_copier.attach(runner.loaded_model.memory, runner.loaded_model.device.copier)

    def step(self) -> None:
        if self.cache.disk_tier:
            self.cache.disk_tier.poll()
        self._make_room()
        self._admit()
        self._expire()
        nothing_else_runs = all(request.sequence.is_loading for request in self.scheduler.running)
        for request in self.scheduler.running:
            self.cache.finish_load(request, at_once=nothing_else_runs)
        self._queue_round()
        self._queue_chunk()
        self.cache.write_back()

    def _admit(self) -> None:
        """Admits requests first come, first served, but skips those that wait for a cached prefix."""
        for request in list(self.scheduler.waiting):
            if self.scheduler.free_slots and request is not self._found_no_room:
                self._guarded(request, self._try_to_start)
            if not self.scheduler.free_slots or request is self._found_no_room:
                break
        self._all_wait_for_disk = not self.scheduler.running

    def _try_to_start(self, request: Request) -> None:
        if not request.saved and self.cache.waits_for_prefix(request):
            return
        if self.scheduler.admit(request) if request.saved else self.cache.admit(request):
            self._install(request)
        else:
            self._found_no_room = request

    def _expire(self) -> None:
        deadline = time.perf_counter() - self._timeout_seconds
        for request in [each for each in self.scheduler.waiting if not each.started_at and each.arrived_at < deadline]:
            message = f"no slot came free in {self._timeout_seconds:g} s; try again, or raise --pending-timeout-ms"
            self._end(request, Failed(QueueTimeoutError(message)))

    def _make_room(self) -> None:
        if not self.scheduler.can_grow():
            self._read_round()  # it may end a request, and a preempted one must have nothing in flight
        while not self.scheduler.can_grow():
            self._guarded(self.scheduler.running[-1], self._preempt)
        self._grow()

    def _grow(self) -> None:
        for request in self.scheduler.running:
            if added := self.scheduler.grow(request):
                sequence = request.sequence
                self._runner.map_pages(sequence.slot, sequence.pages, len(sequence.pages) - added)

    def _preempt(self, youngest: Request) -> None:
        log.debug("KV pages ran out; preempting a request of %d tokens", youngest.length)
        self.cache.finish_load(youngest, at_once=True)
        youngest.saved = self._runner.save(youngest.sequence.slot, youngest.sequence.pages)
        self._stop_encoding(youngest)
        self.scheduler.preempt_youngest()
        self.cache.release(youngest)
        self._found_no_room = None
        self.preemptions += 1

    def _install(self, request: Request) -> None:
        slot, pages = request.sequence.slot, request.sequence.pages
        self._runner.map_pages(slot, pages, 0)
        if request.saved:
            self._runner.restore(slot, pages, request.saved)
            self._runner.set_positions(slot, request.job)
            request.saved = None
        else:
            request.start()
            self._runner.admit(slot, request.job, request.next_freeze, request.prepared)
            for other in self.scheduler.waiting:
                if not other.saved:
                    self.cache.share_prefill(other, [request])

    def _queue_round(self, mid_chunk: Request | None = None) -> None:
        requests = self.scheduler.next_round(mid_chunk)
        if not requests:
            self._read_round()
            return
        choice = self._policy.choose(requests)
        shape = self._runner.round_of(len(requests), choice.width)
        started = self._runner.start_round(shape, [request.sequence.slot for request in requests])
        self._read_round()  # its report has the drafts that this round is verifying
        for index, request in enumerate(requests):
            if not request.ended and request.job.constraint:
                self._guarded(request, self._mask, shape, index)
        ranked = any(request.job.top_logprobs is not None for request in requests)
        self._round_in_flight = requests, choice, self._runner.end_round(shape, started, ranked)

    def _mask(self, request: Request, shape: Round, index: int) -> None:
        assert request.job.constraint
        self._runner.mask(shape, index, request.job.constraint, request.drafts)

    def _read_round(self) -> None:
        if not self._round_in_flight:
            return
        (requests, choice, collect), self._round_in_flight = self._round_in_flight, None
        result = collect()
        self._policy.learn(choice, result.reports, result.device_seconds)
        self.rounds += any(result.reports[index]["emitted"] for index, each in enumerate(requests) if not each.ended)
        for index, request in enumerate(requests):
            if not request.ended and result.reports[index]["verified"]:
                self._guarded(request, self._advance, result, index)

    def _advance(self, request: Request, result: RoundResult, index: int) -> None:
        report = result.reports[index]
        rankings = None if result.rankings is None else result.rankings[index]
        request.record(report, rankings, result.device_seconds, result.experts)
        if report["failed"]:
            self.cache.invalidate(request)
            raise GenerationError(
                "the model's logits were not finite, or left no token to choose; if that recurs, "
                "check the weights and the request's logit bias"
            )
        if not report["frozen"]:
            return
        if not isinstance(outcome := request.after_freeze(), Resume):
            if self.cache.wants_end_of(request):
                self._runner.fold(request.sequence.slot, request.length - 1, int(report["emitted"]))
                self.cache.take(request, request.keys_with_output)
            self._end(request, request.finished(outcome))
            return
        if outcome.anchor is not None:
            stop_token = int(report["tokens"][report["emitted"] - 1])
            self._runner.replace_stop(request.sequence.slot, request.length - 1, outcome.anchor, stop_token)
        self._runner.resume(request.sequence.slot, request.length, outcome.forced, request.next_freeze)

    def _queue_chunk(self) -> None:
        if self._has_media_ready() and (chunk := self.scheduler.next_chunk()):
            request, start, count = chunk
            self._guarded(request, self._prefill, start, count)
        else:
            self._read_chunk()

    def _has_media_ready(self) -> bool:
        """Encodes the next chunk's pictures for a while, and returns whether that chunk can run."""
        chunk = self.scheduler.peek_chunk()
        if not self._encoding and chunk and chunk[0].job.media:
            request, start, count = chunk
            self._encoding = request, self._runner.encode_media(request.sequence.slot, start, count, request.job.media)
        if not self._encoding:
            return True
        request, steps = self._encoding
        self._guarded(request, self._encode, steps)
        # Another prompt may have taken the turn meanwhile, and have pictures of its own.
        return not (self._encoding or request.ended) and chunk is not None and chunk[0] is request

    def _encode(self, request: Request, steps: Iterator[None]) -> None:
        deadline = time.perf_counter() + _ENCODING_SECONDS
        if all(time.perf_counter() < deadline for _ in steps):
            self._encoding = None

    def _stop_encoding(self, request: Request) -> None:
        if self._encoding and self._encoding[0] is request:
            self._encoding = None

    def _prefill(self, request: Request, start: int, count: int) -> None:
        # Decode rounds run between the chunk's layers. The last one that is due runs after it, in the next step.
        owed = self.scheduler.rounds_owed - 1 if self.scheduler.decoding(request) else 0
        slot = request.sequence.slot
        interleaved_rounds = [functools.partial(self._queue_round_within, request)] * owed
        if request.job.prompt_logprobs is not None:
            rankings = self._runner.prefill_and_rank(slot, start, count, request.job, interleaved_rounds)
            self._read_chunk()
            request.send(PromptRanked(rankings))
            request.send(Prefilled(start + count))
            return
        prompt = request.job.prompt.array if self._chunk_in_flight else None
        wait = self._runner.prefill(slot, start, count, request.job.media, interleaved_rounds, prompt)
        self.cache.after_chunk(request)
        self._read_chunk()  # waiting for the one before keeps the queue short, so that a cancel takes effect soon
        self._chunk_in_flight = request, start + count, wait

    def _queue_round_within(self, prefilling: Request) -> None:
        """Queues a round inside a prefill chunk, unless pages are short: nothing can be preempted mid-chunk."""
        try:
            if self.scheduler.decoding(prefilling) and self.scheduler.can_grow():
                self._read_chunk()  # its request is told of it before any token
                self._grow()
                self._queue_round(prefilling)
        except DeviceError:
            raise
        except Exception as error:  # this fails the engine, as between chunks, and not the one request
            raise DeviceError(f"a round failed: {error!r}") from error

    def _read_chunk(self) -> None:
        if not self._chunk_in_flight:
            return
        (request, done, wait), self._chunk_in_flight = self._chunk_in_flight, None
        wait()
        if not request.ended:
            request.send(Prefilled(done))

    def _guarded(self, request: Request, action: Callable[..., None], *arguments: object) -> None:
        """Isolates faults: one in a request's own work fails that request alone, and a DeviceError fails them all."""
        try:
            action(request, *arguments)
        except DeviceError:
            raise
        except GenerationError as error:
            self._end(request, Failed(error))
        except BaseException as error:  # a panic in a Rust library is no Exception, and no signal reaches this thread
            log.debug("a request failed", exc_info=True)
            self._end(request, Failed(GenerationError(f"the request failed: {error!r}")))

    def _end(self, request: Request, last: Finished | Failed) -> None:
        if not request.ended:
            request.ended, request.saved = True, None
            self._stop_encoding(request)
            self.scheduler.remove(request)
            self.cache.release(request)
            self._found_no_room = None
            request.send(last)
