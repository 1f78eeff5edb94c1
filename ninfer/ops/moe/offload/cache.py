"""The cache of MoE experts on the GPU. Its tables live there, and the host only ranks what to evict next."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.device import Device, Work
from ninfer.devices.program import program
from ninfer.devices.tensor import Tensor
from ninfer.messages import ExpertTraffic
from ninfer.ops.batch import Batch
from ninfer.ops.moe.layer import Experts
from ninfer.ops.moe.offload.arena import STREAM_BUFFERS, Arena, LayerShape
from ninfer.ops.moe.offload.counts import SavedCounts
from ninfer.ops.moe.offload.policy import EMPTY, VICTIM, EvictionPolicy
from ninfer.ops.moe.offload.store import ExpertStore
from ninfer.ops.moe.offload.streaming import ExpertStream, StreamedLayer
from ninfer.weights.cuda_matrix import CudaMatrix
from ninfer.weights.matrix import Matrix

log = logging.getLogger("ninfer")

EXPERT_CACHE = "expert cache"  # its line in the plan
ForcedRouting = float | Literal["uniform"] | None

_KERNELS = program(Path(__file__).with_suffix(".cu"))
_COUNTERS = np.dtype([("traffic", "u8", 4), ("forced_hit_rate", "f4")], align=True)
_FETCH_BLOCKS = 64  # with 16 KiB in flight each, which is several times what PCIe 5 needs
_ROUNDS_A_RANKING, _ROUNDS_A_SAVE = 8, 8192


class ExpertCache:
    """Layers are added while the model binds. Then come `allocate`, `load` for each part, and `start`.

    Where an expert lies changes only the address that the matmuls read, and so no bit of their result.
    """

    def __init__(self, device: Device, per_layer: int, model: str | None) -> None:
        """It has room for `per_layer` experts of each layer. Counts are kept between runs under the name `model`."""
        self.per_layer = per_layer
        self.layers: list[LayerShape] = []
        self.store = ExpertStore(device, self.layers)
        self.traffic = ExpertTraffic()  # since `start`, as of the last round that was read
        self._device = device
        self._indices: dict[Experts, int] = {}
        self._saved = SavedCounts(model, self.layers)
        self._policy: EvictionPolicy | None = None  # until `start`
        self._wants_stream = False
        self._stream: ExpertStream | None = None
        self._snapshot: Callable[[], np.ndarray] | None = None  # of `_tables`, on its way to the host
        self._rounds = self._observed_rounds = self._streamed_bytes = 0

    def add(self, gate_up: Matrix, down: Matrix, count: int, in_drafter: bool) -> Experts:
        experts = Experts(gate_up, down, count, self)
        self._indices[experts] = len(self.layers)
        self.layers.append(LayerShape(count, CudaMatrix.of(gate_up).stride + CudaMatrix.of(down).stride, in_drafter))
        return experts

    def allocate(self) -> None:
        """Only the arena's size depends on `per_layer`, so the plan can try other numbers by arithmetic."""
        device, self.arena = self._device, Arena.of(self.layers, self.per_layer)
        *self._first_experts, total = itertools.accumulate((layer.count for layer in self.layers), initial=0)
        self._memory = device.allocate(EXPERT_CACHE, (self.arena.nbytes,), np.uint8)
        self._tables = device.allocate(EXPERT_CACHE, (2, total), np.int32)  # each expert's slot, and its uses
        self._owners = device.allocate(EXPERT_CACHE, (total,), np.int32)[: self.arena.slots]
        victims = device.allocate(EXPERT_CACHE, (total + len(self.layers),), VICTIM)
        self._victims = victims[: self.arena.slots + len(self.arena.pools)]
        self._counters = device.allocate(EXPERT_CACHE, (1,), _COUNTERS)
        self._streamed_addresses = device.allocate(EXPERT_CACHE, (total,), np.uint64)
        device.upload(self._tables[0], np.full(total, EMPTY, np.int32))  # for the passes that warm up before `start`

    def load(self, experts: Experts, matrix: Matrix, role: str, fill: Callable[[Matrix], None]) -> None:
        """Has `fill` write one part of a layer's matrix, staged in the arena. After its last part it goes to RAM."""
        staged = attrs.evolve(CudaMatrix.of(matrix), data=self._memory[: matrix.data.nbytes])
        if role == next(iter(matrix.parts)):
            self._device.zero(staged.data)  # as a newly allocated matrix is
        fill(staged)
        if role == list(matrix.parts)[-1]:
            offset = 0 if matrix is experts.gate_up else CudaMatrix.of(experts.gate_up).stride
            self.store.receive(self._indices[experts], staged, offset)

    def start(self) -> None:
        """Fills the slots with the experts that earlier runs used most. A dry run has loaded none, and skips that."""
        if not self.store.rows:
            return
        self._policy = EvictionPolicy(self.layers, self.arena, self._saved.read())
        slot_of = self._policy.first_slots(self._reserved_bytes)
        rows = (row for index in range(len(self.layers)) for row in self.store.rows[index])
        pieces = [
            (self._memory.address + int(self._policy.slot_offsets[slot]), row.ctypes.data, row.nbytes)
            for slot, row in zip(slot_of, rows, strict=True)
            if slot != EMPTY
        ]
        self._device.copier.copy_aside(pieces).wait()
        self._place(slot_of)
        self._device.upload(self._victims, self._policy.victims(slot_of, self._reserved_bytes))
        self._device.zero(self._counters)

    def warn_if_unpinned(self, empty_round: Work) -> None:
        """Says how much slower the model runs if its RAM could not be pinned, by timing a round and a layer's copy."""
        if self.store.pinned:
            return
        device, rows = self._device, self.store.rows[0]
        host_seconds = device.timed(empty_round)()
        piece = self._memory.address, rows.ctypes.data, rows.nbytes
        copy_seconds = device.timed(lambda: device.copier.copy_aside([piece]).join())()
        log.warning(
            "the experts' %.1f GiB of RAM could not be pinned, so the host must wait for every layer. Expect the model "
            "to be several times slower: here that limits it to %.0f rounds a second, and experts arrive at %.1f GB/s, "
            "where pinned RAM gives about 24 on PCIe 4. Free some RAM, give WSL2 more, or use a smaller file",
            *(self.store.nbytes / 2**30, 1 / max(host_seconds, 1e-6), rows.nbytes / max(copy_seconds, 1e-6) / 1e9),
        )

    def locate(self, experts: Experts, batch: Batch, choices: Tensor) -> Tensor:
        """Returns uint64 [experts] with the address of each chosen one. A round first admits those that it misses."""
        device, index = self._device, self._indices[experts]
        layer, first_expert = self.layers[index], self._first_experts[index]
        if batch.bulk and self._wants_stream:
            self._stream = self._stream or self._open_stream()
            if self._stream.take(index):
                return self._streamed_addresses[first_expert : first_expert + layer.count]
        pool = self.arena.pools[number := self.arena.pool_of(layer)]
        addresses = device.scratch("expert addresses", (layer.count,), np.uint64)
        copies = device.scratch("expert copies", (1 + layer.count, 2), np.uint64)
        device.launch(
            _KERNELS,
            "locate_experts",
            (1,),
            32 * ceil_div(layer.count, 32),
            *(choices, choices.nbytes // 4, choices.shape[1], first_expert, layer.count, layer.expert_bytes),
            *(self.store.tensor(index), self._memory[pool.offset :], pool.first_slot, int(not batch.prefill)),
            *(self._tables[0], self._tables[1], self._owners, self._victims[pool.first_slot + number :]),
            *(self._counters, addresses, copies),
        )
        if not self.store.pinned:
            self._fetch_on_host(self.store.rows[index], addresses, copies)
        elif not batch.prefill:
            device.launch(_KERNELS, "fetch_experts", (_FETCH_BLOCKS,), 256, copies, layer.expert_bytes)
        return addresses

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        """Streams the model's experts for one long chunk. Rounds that run while it is open admit none.

        Opening the stream waits for the device, so that is put off until the first layer needs its experts.
        """
        self._wants_stream = self._policy is not None and self.store.pinned
        try:
            yield
        finally:
            self._wants_stream = False
            if self._stream and self._policy:
                stream, self._stream = self._stream, None
                stream.close()
                self._streamed_bytes += stream.nbytes
                self._device.upload(self._victims, self._policy.victims(self._streamed_slot_of, 0))

    def after_round(self) -> Callable[[], ExpertTraffic]:
        """Call it once a round is queued. The result waits for that round, and gives the traffic since the last one."""
        self._rounds += 1
        if self._snapshot and self._policy:  # it followed the round before, so it has arrived
            slot_of, self._snapshot = self._observe(self._snapshot(), self._rounds - 1), None
            self._device.upload(self._victims, self._policy.victims(slot_of, self._reserved_bytes))
        elif self._rounds - self._observed_rounds >= _ROUNDS_A_RANKING and not self._stream:
            self._snapshot = self._device.download_later(self._tables)
        if self._rounds % _ROUNDS_A_SAVE == 0:
            self.save()
        counters, streamed_bytes = self._device.download_later(self._counters), self._streamed_bytes

        def traffic() -> ExpertTraffic:
            reads, misses, round_bytes, prefill_bytes = counters()["traffic"][0].tolist()
            before = self.traffic
            self.traffic = ExpertTraffic(reads, misses, round_bytes, prefill_bytes + streamed_bytes)
            return self.traffic - before

        return traffic

    def force_routing(self, forced: ForcedRouting) -> None:
        """Has rounds route at random, uniformly or with this hit rate, or with None as the model does.

        It is for benchmarks, whose prompts are random too, so this run's counts are not kept.
        """
        value = 0.0 if forced is None else -1.0 if forced == "uniform" else 1 + forced
        field = self._counters.view((1,), np.float32, _COUNTERS["traffic"].itemsize)
        self._device.upload(field, np.array([value], np.float32))
        self._saved = SavedCounts(None, self.layers)

    def save(self) -> None:
        """Keeps the counts for the next start. It does not touch the device."""
        if self._policy and self._observed_rounds:
            self._saved.write(self._policy.totals)

    @property
    def _reserved_bytes(self) -> int:
        """Kernels cannot read RAM that is not pinned, so experts that get no slot then pass through these bytes."""
        return 0 if self.store.pinned else self.arena.largest_layer_bytes

    def _open_stream(self) -> ExpertStream:
        """The two buffers are the arena's first slots. Experts that they held come back when a round misses them."""
        device, policy = self._device, self._policy
        assert policy
        self._snapshot = None
        self._streamed_slot_of = slot_of = self._observe(device.download(self._tables), self._rounds)
        cached = np.flatnonzero(slot_of != EMPTY)
        offsets = np.full(len(slot_of), -1)  # into the arena
        offsets[cached] = policy.slot_offsets[slot_of[cached]]
        slot_of[offsets < STREAM_BUFFERS * self.arena.buffer_bytes] = EMPTY
        layers: list[StreamedLayer] = []
        for index, (layer, first) in enumerate(zip(self.layers, self._first_experts, strict=True)):
            if not layer.in_drafter:
                missing = slot_of[first : first + layer.count] == EMPTY
                buffer = len(layers) % STREAM_BUFFERS * self.arena.buffer_bytes
                offsets[first : first + layer.count][missing] = buffer + np.flatnonzero(missing) * layer.expert_bytes
                layers.append(StreamedLayer(index, self.store.rows[index], missing, self._memory.address + buffer))
        self._place(slot_of)
        device.zero(self._victims)
        device.upload(self._streamed_addresses, self._memory.address + offsets)
        return ExpertStream(device.copier, layers)

    def _observe(self, tables: np.ndarray, rounds: int) -> np.ndarray:
        """Gives the policy a copy of the tables from after so many rounds. Returns each expert's slot."""
        assert self._policy
        self._policy.observe(tables[1].view(np.uint32), rounds - self._observed_rounds)
        self._observed_rounds = rounds
        return tables[0]

    def _place(self, slot_of: np.ndarray) -> None:
        assert self._policy
        self._device.upload(self._tables[0], slot_of)
        self._device.upload(self._owners, self._policy.owners(slot_of))

    def _fetch_on_host(self, rows: np.ndarray, addresses: Tensor, copies: Tensor) -> None:
        """Does the work of `fetch_experts` where the RAM is not pinned. It waits for the device, so no graph has it."""
        device, arena, size = self._device, self._memory.address, rows.shape[1]
        located, listed = device.download(addresses).view(np.int64), device.download(copies).tolist()
        pieces = [(target, source, size) for source, target in listed[1 : 1 + listed[0][0]]]
        in_ram = np.flatnonzero(located == rows.ctypes.data + size * np.arange(len(rows)))
        pieces += [(arena + size * expert, rows[expert].ctypes.data, size) for expert in in_ram.tolist()]
        located[in_ram] = arena + size * in_ram
        device.upload(addresses, located)
        device.copier.copy_aside(pieces).join()
