"""An NVIDIA GPU through CuPy: one allocation, one stream, kernels from NVRTC, and CUDA graphs."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import attrs
import cupy
import numpy as np
from cupy.cuda import Event, Stream, runtime

from ninfer import system
from ninfer.devices import driver
from ninfer.devices.card import DEPENDENT_LAUNCH_CAPABILITY, Card
from ninfer.devices.compiler import compile_cubin, in_parallel
from ninfer.devices.cublaslt import CublasLt
from ninfer.devices.cuda_copier import CudaCopier
from ninfer.devices.device import ON_HOST, Argument, Device, GroupScales, Work, aligned, c_arguments
from ninfer.devices.named_cards import rates_of
from ninfer.devices.pinned import PinnedRing
from ninfer.devices.program import Program
from ninfer.devices.tensor import Tensor
from ninfer.errors import DeviceError, PinError

OLDEST_CAPABILITY = 80  # bfloat16 tensor cores and cp.async

log = logging.getLogger("ninfer")

_PROBE_BYTES = 256 << 20  # of one timed memset; more than any L2 cache holds
_PROBE_TRIES = 3  # the best counts, since the desktop's own work may interrupt one
# Memory is taken to be paged if it is written this many times slower than the rest, or no faster than PCIe 5.0 x16.
_PAGED_SLOWDOWN, _BUS_BYTES_PER_SECOND = 4, 64e9


def describe_card(index: int) -> Card:
    try:
        with cupy.cuda.Device(index) as gpu:
            attributes, capability = gpu.attributes, int(gpu.compute_capability)
            name = runtime.getDeviceProperties(index)["name"].decode()
            free, total = runtime.memGetInfo()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"GPU {index} cannot be used ({error}); check nvidia-smi, or use --device cpu") from None
    if capability < OLDEST_CAPABILITY:
        raise DeviceError(f"the {name} is too old: ninfer needs an RTX 30 series, an A100 or newer; use --device cpu")
    card = Card(
        name=name,
        capability=capability,
        multiprocessors=attributes["MultiProcessorCount"],
        shared_bytes=attributes["MaxSharedMemoryPerBlockOptin"],
        installed_bytes=total,
        memory_bytes=free,
        dependent_launch=capability >= DEPENDENT_LAUNCH_CAPABILITY,
        rates=rates_of(name, attributes["MultiProcessorCount"]),
        wddm=system.uses_wddm() and not attributes.get("TccDriver"),
    )
    card = card.beside_others(free)
    if (budget := _within_budget(index, card, free)) < free:
        return attrs.evolve(card.beside_others(budget), others_bytes=card.others_bytes)
    return card


def free_bytes(index: int, card: Card) -> int:
    """Returns what could be allocated just now, with no reserve."""
    with cupy.cuda.Device(index):
        return _within_budget(index, card, runtime.memGetInfo()[0])


def _within_budget(index: int, card: Card, free: int) -> int:
    """WDDM gives each process a budget, which may be less than is free. It grants more, and pages that out to RAM."""
    budget = system.free_video_bytes(driver.luid(index)) if card.wddm else None
    return free if budget is None else min(free, budget)


class CudaDevice(Device):
    card: Card
    copier: CudaCopier

    def __init__(self, index: int, card: Card) -> None:
        super().__init__(card)
        self._index = index
        self.attach_thread()
        self._stream = Stream(non_blocking=True)
        self.copier = CudaCopier(index, self._stream_after_barrier)
        self._uploads = PinnedRing(self._stream, self.copier, 32 << 20)
        self._downloads = PinnedRing(self._stream, self.copier, 1 << 20)
        self._blas = CublasLt(self._stream.ptr)
        self._memory = Tensor(0, (0,), np.dtype(np.uint8))
        self._used = 0
        self._modules: dict[Program, cupy.RawModule] = {}
        self._kernels: dict[tuple[Program, str], tuple[cupy.RawKernel, int]] = {}
        self._captured: list[Work] | None = None  # during a capture: its graphs so far, and the work between them
        self._dependent_launch, self._graphs = card.dependent_launch, True  # each until a capture fails with it
        self._may_overlap = False  # for PDL: the last work on the stream is our kernel, and no barrier followed it

    def attach_thread(self) -> None:
        runtime.setDevice(self._index)
        runtime.free(0)  # makes the context current, which the driver's own calls rely on

    def reserve(self, total_bytes: int, scratch_bytes: Mapping[str, int]) -> None:
        try:
            self._memory = Tensor(runtime.malloc(total_bytes), (total_bytes,), np.dtype(np.uint8))
        except runtime.CUDARuntimeError:
            raise DeviceError(
                f"the {self.card.name} no longer has {total_bytes / 2**30:.2f} GiB free; "
                "close other programs that use it, or lower --max-context"
            ) from None
        self.zero(self._memory)
        if self.card.wddm and (paged := self._paged_bytes()):
            # If all of it is slow, the whole allocation was moved, and that does not tell how much would stay.
            too_much = paged + _PROBE_BYTES if paged < total_bytes - _PROBE_BYTES else total_bytes // 8
            log.warning(
                "Windows has paged %.1f GiB of the engine's GPU memory out to RAM, which makes it many times slower; "
                "close other programs that use the %s, or start again with --gpu-memory %dMiB",
                *(paged / 2**30, self.card.name, (total_bytes + self.card.context_bytes - too_much) >> 20),
            )
        super().reserve(total_bytes, scratch_bytes)

    def _paged_bytes(self) -> int:
        """Times a memset of each piece of the allocation. A piece that WDDM has put in RAM is written over the bus."""
        starts = range(0, self._memory.nbytes - _PROBE_BYTES + 1, _PROBE_BYTES)
        pieces = [self._memory.view((_PROBE_BYTES,), offset=start) for start in starts]
        timers = [[self.timed(functools.partial(self.zero, each)) for each in pieces] for _ in range(_PROBE_TRIES)]
        seconds = [min(timer() for timer in tries) for tries in zip(*timers, strict=True)]
        limit = min(_PAGED_SLOWDOWN * min(seconds, default=0), _PROBE_BYTES / _BUS_BYTES_PER_SECOND)
        return _PROBE_BYTES * sum(each > limit for each in seconds)

    def _take(self, purpose: str, nbytes: int) -> Tensor:
        if purpose == ON_HOST:
            return self._take_pinned(nbytes)
        if self._used + nbytes > self._memory.nbytes:
            raise DeviceError(f"{nbytes} bytes of {purpose} were asked for that the plan does not name")
        tensor = self._memory.view((nbytes,), offset=self._used)
        self._used += aligned(nbytes)
        return tensor

    def _take_pinned(self, nbytes: int) -> Tensor:
        """Kernels read this memory in place (zero-copy), so pageable RAM cannot stand in for it."""
        try:
            block = self.copier.allocate(nbytes)
        except MemoryError:
            raise PinError(
                f"{nbytes / 2**30:.2f} GiB of RAM cannot be pinned; free some, or drop --embedding-on-host"
            ) from None
        block[:] = 0
        return Tensor(block.ctypes.data, (nbytes,), np.dtype(np.uint8))

    def upload(self, tensor: Tensor, array: np.ndarray) -> None:
        assert array.nbytes == tensor.nbytes
        self.barrier()
        self._uploads.upload(tensor, array)

    def download(self, tensor: Tensor) -> np.ndarray:
        self.barrier()
        array = np.empty(tensor.shape, tensor.dtype)
        runtime.memcpyAsync(array.ctypes.data, tensor.address, tensor.nbytes, runtime.memcpyDefault, self._stream.ptr)
        self._stream.synchronize()
        return array

    def download_later(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        self.barrier()
        return self._downloads.download_later(tensor)

    def zero(self, tensor: Tensor) -> None:
        self.barrier()
        runtime.memsetAsync(tensor.address, 0, tensor.nbytes, self._stream.ptr)

    def memory_in_use(self) -> int:
        with cupy.cuda.Device(self._index):
            free, total = runtime.memGetInfo()
        return total - free - self.card.others_bytes

    def compile(self, programs: Iterable[Program], progress: Callable[[int, int], None] | None = None) -> None:
        in_parallel(self._cubin, programs, progress)

    def _cubin(self, program: Program) -> Path:
        return compile_cubin(program, self.card.real_capability or self.card.capability, self.card.usable_capability)

    def launch(
        self, program: Program, kernel: str, grid: tuple[int, ...], threads: int, *arguments: Argument, shared: int = 0
    ) -> None:
        function, static_bytes = self._kernels.get((program, kernel)) or self._load(program, kernel)
        self.card.require_shared(kernel, static_bytes + shared)
        dependent = self._dependent_launch and self._may_overlap
        driver.launch(function.kernel.ptr, grid, threads, shared, self._stream.ptr, c_arguments(arguments), dependent)
        self._may_overlap = True

    def _load(self, program: Program, name: str) -> tuple[cupy.RawKernel, int]:
        """Returns the kernel and its static shared memory, which only the compiler knows, and so no dry run."""
        if program not in self._modules:
            self._modules[program] = cupy.RawModule(path=system.path_for_c(self._cubin(program)))
        kernel = self._modules[program].get_function(name)
        kernel.max_dynamic_shared_size_bytes = self.card.shared_bytes - kernel.shared_size_bytes
        # Kernels can share a multiprocessor only if they split its memory between cache and shared in one way.
        kernel.preferred_shared_memory_carveout = 100
        self._kernels[program, name] = kernel, kernel.shared_size_bytes
        return self._kernels[program, name]

    def barrier(self) -> None:
        self._may_overlap = False

    def _stream_after_barrier(self) -> Stream:
        self.barrier()
        return self._stream

    def gemm(self, x: Tensor, weights: Tensor, out: Tensor, workspace: Tensor) -> None:
        self.barrier()
        self._blas.gemm(x, weights, out, workspace)

    def gemm_columns(
        self, x: Tensor, weights: Tensor, out: Tensor, first: int, workspace: Tensor, scales: GroupScales | None = None
    ) -> None:
        self.barrier()
        self._blas.gemm_columns(x, weights, out, first, workspace, scales)

    def warm_up(self, work: Work) -> None:
        work()

    def capture(self, work: Work) -> Work:
        """Some drivers fail a capture with PDL in it, or every capture. Going without either changes no bit."""
        while self._graphs:
            try:
                return self._capture(work)
            except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError, DeviceError) as error:
                self._stream.synchronize()  # this raises if the GPU is lost, which no retry would mend
                dropped = "dependent launch" if self._dependent_launch else "graphs"
                self._dependent_launch, self._graphs = False, self._dependent_launch
                log.warning(
                    "a CUDA graph cannot be captured (%s), so ninfer goes on without %s, which is slower; "
                    "a newer NVIDIA driver may help",
                    *(error, dropped),
                )
        return work

    def _capture(self, work: Work) -> Work:
        self._begin_graph()
        self._captured = steps = []
        try:
            work()
        finally:
            is_open, self._captured = self._captured is not None, None
            if is_open:  # a graph break that fails has ended its capture
                steps.append(self._end_graph())

        def replay() -> None:
            self.barrier()
            for step in steps:
                step()

        return replay

    def graph_break(self, work: Work) -> None:
        if self._captured is None:
            work()
        else:
            steps, self._captured = self._captured, None
            steps += [self._end_graph(), work]
            self._begin_graph()
            self._captured = steps

    def _begin_graph(self) -> None:
        self.barrier()
        self._stream.begin_capture()

    def _end_graph(self) -> Work:
        graph = self._stream.end_capture()
        self.barrier()
        graph.upload(self._stream)
        return functools.partial(graph.launch, self._stream)

    def timed(self, work: Work) -> Callable[[], float]:
        self.barrier()
        start = self._stream.record(Event())
        work()
        self.barrier()
        end = self._stream.record(Event())

        def seconds() -> float:
            end.synchronize()
            return cupy.cuda.get_elapsed_time(start, end) / 1000

        return seconds

    def close(self) -> None:
        super().close()
        with contextlib.suppress(runtime.CUDARuntimeError, DeviceError):  # a lost GPU has nothing to give back
            self.attach_thread()
            self._stream.synchronize()
            self.copier.close()
            runtime.free(self._memory.address)
            self._uploads.close()
            self._downloads.close()
            self._blas.close()
