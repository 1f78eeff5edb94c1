"""An NVIDIA GPU through CuPy: one allocation, one stream, kernels from NVRTC, and CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping

import attrs
import cupy
import numpy as np
from cupy.cuda import Event, Stream, runtime

from ninfer.devices import driver
from ninfer.devices.card import Card
from ninfer.devices.compiler import compile_cubin, in_parallel
from ninfer.devices.cublaslt import CublasLt
from ninfer.devices.cuda_copier import CudaCopier
from ninfer.devices.device import ON_HOST, Argument, Device, GroupScales, Work, aligned, c_arguments
from ninfer.devices.pinned import PinnedRing, allocate_mapped
from ninfer.devices.program import Program
from ninfer.devices.tensor import Tensor
from ninfer.errors import DeviceError

OLDEST_CAPABILITY = 80  # bfloat16 tensor cores and cp.async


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
        dependent_launch=capability >= 90,
    )
    # Asking has already cost us a context, which the plan counts again.
    return attrs.evolve(card, memory_bytes=min(total, free + card.context_bytes))


class CudaDevice(Device):
    card: Card
    copier: CudaCopier

    def __init__(self, index: int, card: Card) -> None:
        super().__init__(card)
        self._index = index
        self.attach_thread()
        self._stream = Stream(non_blocking=True)
        self._uploads = PinnedRing(self._stream, 32 << 20)
        self._downloads = PinnedRing(self._stream, 1 << 20)
        self._blas = CublasLt(self._stream.ptr)
        self.copier = CudaCopier(index, self._stream_after_barrier)
        self._memory = Tensor(0, (0,), np.dtype(np.uint8))
        self._used = 0
        self._on_host: list[Tensor] = []
        self._modules: dict[Program, cupy.RawModule] = {}
        self._kernels: dict[tuple[Program, str], cupy.RawKernel] = {}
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
        super().reserve(total_bytes, scratch_bytes)

    def _take(self, purpose: str, nbytes: int) -> Tensor:
        if purpose == ON_HOST:
            self._on_host.append(allocate_mapped(nbytes))
            return self._on_host[-1]
        if self._used + nbytes > self._memory.nbytes:
            raise DeviceError(f"{nbytes} bytes of {purpose} were asked for that the plan does not name")
        tensor = self._memory.view((nbytes,), offset=self._used)
        self._used += aligned(nbytes)
        return tensor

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
        others = total - self.card.memory_bytes
        return total - free - others

    def compile(self, programs: Iterable[Program], progress: Callable[[int, int], None] | None = None) -> None:
        in_parallel(functools.partial(compile_cubin, capability=self.card.capability), programs, progress)

    def launch(
        self, program: Program, kernel: str, grid: tuple[int, ...], threads: int, *arguments: Argument, shared: int = 0
    ) -> None:
        function = self._kernels.get((program, kernel)) or self._load(program, kernel)
        dependent = self.card.dependent_launch and self._may_overlap
        driver.launch(function.kernel.ptr, grid, threads, shared, self._stream.ptr, c_arguments(arguments), dependent)
        self._may_overlap = True

    def _load(self, program: Program, name: str) -> cupy.RawKernel:
        if program not in self._modules:
            self._modules[program] = cupy.RawModule(path=str(compile_cubin(program, self.card.capability)))
        kernel = self._kernels[program, name] = self._modules[program].get_function(name)
        kernel.max_dynamic_shared_size_bytes = self.card.shared_bytes - kernel.shared_size_bytes
        # Kernels can share a multiprocessor only if they split its memory between cache and shared in one way.
        kernel.preferred_shared_memory_carveout = 100
        return kernel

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
        self.barrier()
        self._stream.begin_capture()
        try:
            work()
        finally:
            graph = self._stream.end_capture()
            self.barrier()
        graph.upload(self._stream)

        def replay() -> None:
            self.barrier()
            graph.launch(self._stream)

        return replay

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
            while self._on_host:
                runtime.freeHost(self._on_host.pop().address)
            self._uploads.close()
            self._downloads.close()
            self._blas.close()
