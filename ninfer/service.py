"""Joins the input processor and the engine for every front end. It plans first, so refusals come before loading."""

import logging
from collections.abc import Callable

from ninfer.chat.input_processor import InputProcessor, PreparedRequest
from ninfer.chat.media.reader import MediaReader
from ninfer.chat.stream import Stream
from ninfer.engine.runtime import EngineThread
from ninfer.errors import EngineStoppedError
from ninfer.options import Options
from ninfer.plan import find_card, launch, resolve
from ninfer.plan.advice import require_fit
from ninfer.registry import Registry

log = logging.getLogger(__name__)


class Service:
    """Plans on creation, loads on `start`. From then on any thread may prepare and submit requests."""

    def __init__(self, options: Options, registry: Registry) -> None:
        self.plan = resolve(options, find_card(options), registry)
        require_fit(self.plan)
        template = registry.templates[self.plan.architecture.name]
        media = MediaReader(self.plan.checkpoint, template, options)
        self.input_processor = InputProcessor(
            self.plan.checkpoint, template, self.plan.max_context, options.chat_template, media
        )
        self._runtime: EngineThread | None = None

    def start(self, progress: Callable[[str, int, int], None] | None = None) -> None:
        if self.plan.card is None and self.plan.options.device is None:
            log.warning("no usable GPU was found, so the model runs on the CPU, which is much slower")
        self._runtime = launch.start(self.plan, self.input_processor.tokenizer, progress)
        self.plan = self.plan.as_loaded(self._runtime.loaded_model)

    @property
    def runtime(self) -> EngineThread:
        """The engine, between `start` and `close`."""
        if (runtime := self._runtime) is None:
            raise EngineStoppedError("the engine is closed; open a new one")
        return runtime

    def submit(self, request: PreparedRequest) -> Stream:
        return Stream(self.runtime.submit(request.job), request)

    def memory_in_use(self) -> int | None:
        """Returns the bytes of GPU memory in use, or None on the CPU."""
        return self.runtime.memory_in_use()

    def close(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            runtime.close()
