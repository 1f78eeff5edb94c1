"""Runs EngineCore on a thread of its own. Any other thread may submit a job and read its updates."""

import contextlib
import logging
import math
import queue
import threading
from collections.abc import Callable, Iterator

import attrs

from ninfer.engine.cache.opening import CacheSetup
from ninfer.engine.loop import EngineCore
from ninfer.engine.meters import JobMeter, Occupancy, Totals
from ninfer.engine.pool import Pool
from ninfer.engine.request import Request
from ninfer.engine.runner import ModelRunner
from ninfer.errors import ContextLengthError, EngineStoppedError, OptionError, PromptError, QueueFullError
from ninfer.messages import Failed, Finished, Job, Update
from ninfer.options import Options
from ninfer.sampling import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS

log = logging.getLogger("ninfer")

_IDLE_SECONDS = 0.25  # between steps while nothing runs, if there is a context store to look after


class RequestHandle:
    """A submitted job. Its updates end with Finished or Failed."""

    def __init__(self, updates: "queue.SimpleQueue[Update]", cancel: Callable[[], None]) -> None:
        self._updates = updates
        self.cancel = cancel  # in any phase, from any thread; harmless after the end

    def next(self, timeout: float | None = None) -> Update | None:
        """Returns the next update, or None if nothing came within `timeout` seconds."""
        with contextlib.suppress(queue.Empty):
            return self._updates.get(timeout=timeout)
        return None

    def __iter__(self) -> Iterator[Update]:
        update = None
        while not isinstance(update, Finished | Failed):
            update = self._updates.get()
            yield update


class EngineThread:
    def __init__(self, runner: ModelRunner, options: Options, cache: CacheSetup) -> None:
        self.loaded_model = runner.loaded_model
        self._loop = EngineCore(runner, options, cache)
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._reuses_prefixes = bool(self.loaded_model.memory.paged) and not options.no_prefix_reuse
        if disk_tier := self._loop.cache.disk_tier:
            disk_tier.wake = self._wake
        self._capacity = options.max_concurrency + options.max_pending_requests
        self._totals = Totals()
        self._lock = threading.Lock()  # guards the two fields below
        self._held = 0  # counts the requests that run or wait
        self._stopped: EngineStoppedError | None = None
        self._thread = threading.Thread(target=self._run, name="ninfer engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> RequestHandle:
        """Refuses at once a job that cannot run, or for which the queue has no room."""
        self._check(job)
        updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        meter = JobMeter(self._totals, len(job.prompt))

        def send(update: Update) -> None:
            meter.count(update)
            if isinstance(update, Finished | Failed):
                with self._lock:
                    self._held -= 1
            updates.put(update)

        prepared = [drafter.prepare(job.prompt) for drafter in self.loaded_model.drafters]
        request = Request.of(job, self.loaded_model.table.max_context, prepared, send, self._reuses_prefixes)
        with self._lock:
            self.require_room()
            self._held += 1
            self._commands.put(lambda: self._loop.add(request))
        return RequestHandle(updates, lambda: self._commands.put(lambda: self._loop.cancel(request)))

    def require_room(self, on_their_way: int = 0) -> None:
        """Raises if the engine has stopped, or if the queue would be full after `on_their_way` more jobs."""
        if self._stopped:
            raise EngineStoppedError(*self._stopped.args)  # a new one, or its traceback would keep every caller's data
        if (held := self._held + on_their_way) >= self._capacity:
            raise QueueFullError(
                f"{held} requests are running or waiting; try again later, or raise --max-pending-requests"
            )

    @property
    def stopped(self) -> EngineStoppedError | None:
        """Why the engine runs no more requests, once it has failed or been closed."""
        return self._stopped

    def occupancy(self) -> Occupancy:
        """Reads without stopping the engine, so the figures may be a step apart."""
        scheduler, cache, page_bytes = self._loop.scheduler, self._loop.cache, self.loaded_model.memory.page_bytes
        ram, disk = cache.tiers.ram.pool, cache.disk_tier.disk.pool if cache.disk_tier else Pool(0)
        running, waiting = scheduler.running.copy(), scheduler.waiting.copy()
        prefilling = sum(bool(request.sequence.unprefilled) for request in running)
        preempted = sum(request.started_at is not None for request in waiting)
        return Occupancy(
            prefilling=prefilling,
            decoding=len(running) - prefilling,
            waiting=len(waiting) - preempted,
            preempted=preempted,
            used_pages=scheduler.pool.used - cache.tiers.gpu.evictable,
            cached_pages=cache.tiers.gpu.evictable,
            pages=scheduler.pool.size,
            ram_bytes=ram.used * page_bytes,
            ram_capacity_bytes=ram.size * page_bytes,
            disk_bytes=disk.used * page_bytes,
            disk_capacity_bytes=disk.size * page_bytes,
        )

    def totals(self) -> Totals:
        """Returns a copy of the counters."""
        return attrs.evolve(self._totals, rounds=self._loop.rounds, preemptions=self._loop.preemptions)

    def wait_until_idle(self) -> None:
        """Benchmarks need this, since a round is still in flight when the last request's end is reported."""
        answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        while not self._stopped:
            self._commands.put(lambda: answers.put(self._loop.idle))
            with contextlib.suppress(queue.Empty):
                if answers.get(timeout=_IDLE_SECONDS):
                    return
        raise EngineStoppedError(*self._stopped.args)

    def memory_in_use(self) -> int | None:
        return self.loaded_model.device.memory_in_use()

    def close(self) -> None:
        """Fails the requests that remain, writes the context store, and frees the device's memory."""
        self._stop(EngineStoppedError("the engine has been closed"))
        self._wake()
        self._thread.join()

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    def _check(self, job: Job) -> None:
        table = self.loaded_model.table
        if not job.prompt:
            raise PromptError("the prompt is empty")
        if len(job.prompt) >= table.max_context:
            raise ContextLengthError(len(job.prompt), table.max_context)
        if job.max_new is not None and job.max_new < 1:
            raise OptionError(f"--max-new takes an integer of at least 1, not {job.max_new}", "max_new")
        if len(job.stop_tokens) > MAX_STOP_TOKENS:
            raise OptionError(f"a request may have {MAX_STOP_TOKENS} stop tokens, not {len(job.stop_tokens)}")
        if not 0 <= (job.top_logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise OptionError(
                f"log-probabilities come with 0 to {MAX_TOP_LOGPROBS} alternatives, not {job.top_logprobs}"
            )
        if not all(math.isfinite(bias) for _, bias in job.sampling.logit_bias):
            raise OptionError("a logit bias must be a finite number")
        closing = job.thinking_budget.closing if job.thinking_budget else ()
        extremes = int(job.prompt.array.min()), int(job.prompt.array.max())
        ids = (*extremes, *job.forced, *closing, *job.stop_tokens, *(token for token, _ in job.sampling.logit_bias))
        rows = table.counts.shape[1]
        if (stray := min(ids) if min(ids) < 0 else max(ids)) not in range(rows):
            raise OptionError(f"the token id {stray} is not in this model's vocabulary of {rows}")

    def _stop(self, reason: EngineStoppedError) -> None:
        with self._lock:
            self._stopped = self._stopped or reason

    def _run(self) -> None:
        device, disk_tier = self.loaded_model.device, self._loop.cache.disk_tier
        try:
            device.attach_thread()
            while not self._stopped:
                if self._loop.idle:
                    with contextlib.suppress(queue.Empty):
                        self._commands.get(timeout=_IDLE_SECONDS if disk_tier else None)()
                self._take_commands()
                self._loop.step()
            self._fail_the_rest()
            if disk_tier:
                disk_tier.flush()
        except BaseException as error:  # whatever ends this thread, nobody may be left waiting for it
            log.debug("the engine failed", exc_info=True)
            self._stop(EngineStoppedError(f"the engine failed and must be started again: {error}"))
            self._fail_the_rest()
        if disk_tier:
            disk_tier.close()
        device.close()

    def _fail_the_rest(self) -> None:
        assert self._stopped
        self._take_commands()
        self._loop.fail_all(self._stopped)

    def _take_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()
