"""A synthetic long context, made without its prefill. Decoding reads as many bytes from it as from a real one."""

from collections.abc import Callable, Sequence
from typing import Any

from ninfer.engine.cache.page_copier import OnGpu, PageCopier
from ninfer.engine.runner import ModelRunner
from ninfer.engine.scheduler import pages_for
from ninfer.ops.slots import PAGE_TOKENS


class SkippingRunner:
    """Wraps a ModelRunner. While `skipping`, it runs only a prompt's first chunk, whose KV rows serve for the rest."""

    def __init__(self, runner: ModelRunner) -> None:
        self.skipping = False
        self._runner = runner
        self._page_copier = PageCopier(runner.loaded_model.memory, runner.loaded_model.device.copier, ram_pages=0)
        self._pages: dict[int, list[int]] = {}  # by slot

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def map_pages(self, slot: int, pages: Sequence[int], first: int) -> None:
        self._pages[slot] = list(pages)
        self._runner.map_pages(slot, pages, first)

    def prefill(self, slot: int, start: int, count: int, *more: Any) -> Callable[[], float]:
        if not (self.skipping and start):
            return self._runner.prefill(slot, start, count, *more)
        pages = self._pages[slot]
        target = pages[start // PAGE_TOKENS : pages_for(start + count)]
        return self._runner.loaded_model.device.timed(
            lambda: self._page_copier.copy(OnGpu(target), OnGpu(pages[: len(target)]))
        )
