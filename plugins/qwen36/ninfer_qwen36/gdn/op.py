"""The core of Gated DeltaNet: a short convolution, the delta rule, and a gated norm.

Each value head has a state S [value, key]. With unit-length k and q (q also over sqrt(128)), one token does

    u = beta (v - decay S k)        S <- decay S + u k^T        o = S q

A round cannot know yet which of its tokens will be kept. So it leaves the state alone and writes a record
(k, u, decay) for each, and the next round starts by folding in the records of the tokens that were kept.
"""

from pathlib import Path

import numpy as np

from ninfer.plugin import BF16, Batch, LiveSpan, Norm, Program, Projection, SequenceMemory, Tensor, program, silu

HERE = Path(__file__).parent
HEAD = 128  # dimensions of a key and of a value
TAPS = 4

# As in gdn_prefill.cu.
_CHUNK = 32
_SOLVED_BYTES = 2 * _CHUNK * (_CHUNK + 8) * 2 + 2 * _CHUNK * 4
_SCAN_SHARED_BYTES = 3 * (_SOLVED_BYTES + _CHUNK * (2 * (2 * HEAD + 16) + HEAD + 16))

_RECORD = np.dtype([("key", "f4", HEAD), ("delta", "f4", HEAD), ("decay", "f4"), ("padding", "f4", 3)])


class DeltaRule:
    """Its input is a projection with the parts gdn.query, .key and .value, side by side, and .z, .a and .b."""

    def __init__(
        self, memory: SequenceMemory, *, key_heads: int, taps: Tensor, rates: Tensor, biases: Tensor, norm: Norm
    ) -> None:
        self.key_heads, self.value_heads = key_heads, rates.shape[0]
        self.taps = taps  # [channels, TAPS]; the last meets the newest token
        self.rates, self.biases = rates, biases  # [value heads]: decay = exp(rate x softplus(a + bias))
        self.norm = norm
        self.state = memory.state((self.value_heads, HEAD, HEAD), np.float32)
        # Two rings, indexed by position. Each is long enough that a round never writes what it must still read,
        # and what a rejected draft wrote is overwritten before it is read. So nothing is ever rolled back.
        self.inputs = memory.ring(TAPS - 1, (taps.shape[0],), np.float32)  # of the convolution
        self.records = memory.state((2 * memory.max_width, self.value_heads), _RECORD, cached=False)
        memory.folds.append(self.fold)

    def __call__(self, batch: Batch, projected: Projection) -> Tensor:
        """[tokens, value heads x HEAD]. A prefill batch must find no records pending."""
        device = batch.device
        out = batch.activations("attended", self.value_heads * HEAD)
        if device.native:
            self._call(batch, projected, out)
        elif not device.card:
            device.compute(self._define, batch, projected, out)
        elif batch.prefill:
            self._launch_prefill(batch, projected, out)
        else:
            card = device.card
            alone = not card.dependent_launch and batch.sequences * self.value_heads <= card.multiprocessors
            device.launch(
                self._program(
                    "gdn_round.cu", projected, WIDTH=batch.width, ALONE=alone, RECORD_RING=self.records.shape[1]
                ),
                "delta_round",
                (self.value_heads, batch.sequences),
                512,
                *(projected.tensor, batch.spans, self.taps, self.rates, self.biases, self.norm.gain, self.norm.epsilon),
                *(self.inputs, self.records, self.state, out),
            )
        return out

    def _call(self, batch: Batch, projected: Projection, out: Tensor) -> None:
        device, kernels, channels = batch.device, program(HERE / "gdn.c"), self.taps.shape[0]
        convolved = batch.activations("gdn convolved", channels)
        heads = self.key_heads, self.value_heads
        inputs = batch.spans, batch.width, *heads, projected.tensor, projected.pitch, convolved
        ring = self.inputs, self.inputs.shape[1]
        device.call(kernels, "convolve", batch.sequences * channels // HEAD, *inputs, self.taps, *ring)
        device.call(
            kernels,
            "recur",
            batch.sequences * self.value_heads,
            *inputs,
            *(projected.parts[f"gdn.{part}"].start for part in "zab"),
            *(self.rates, self.biases, self.norm.gain, float(self.norm.epsilon)),
            *(self.records, self.records.shape[1], self.state, int(batch.prefill), out),
        )

    def fold(self, batch: Batch) -> None:
        """Takes the pending records of a sequence that has ended into its state."""
        if batch.device.native:
            arguments = batch.spans, self.value_heads, self.records, self.records.shape[1], self.state
            batch.device.call(program(HERE / "gdn.c"), "fold_records", self.value_heads, *arguments)
            return
        if not batch.device.card:
            batch.device.compute(self._define_fold, batch)
            return
        heads = {"KEY_HEADS": self.key_heads, "VALUE_HEADS": self.value_heads}
        kernel = program(
            HERE / "gdn_fold.cu", **heads, INPUT_RING=self.inputs.shape[1], RECORD_RING=self.records.shape[1]
        )
        batch.device.launch(kernel, "fold_records", (self.value_heads,), 512, batch.spans, self.records, self.state)

    def _launch_prefill(self, batch: Batch, projected: Projection, out: Tensor) -> None:
        device, tokens, heads = batch.device, batch.tokens, self.value_heads
        kernels, channels, chunks = self._program("gdn_prefill.cu", projected), self.taps.shape[0], -(-tokens // _CHUNK)
        qkv = device.scratch("gdn convolved", (tokens, channels), BF16)
        solved = device.scratch("gdn solved", (heads, chunks, _SOLVED_BYTES), np.uint8)
        outputs = device.scratch("attention sums", (tokens, heads * HEAD), np.float32)  # idle in this layer
        source, spans = projected.tensor, batch.spans
        device.launch(kernels, "convolve", (channels // HEAD, chunks), 128, source, spans, self.taps, self.inputs, qkv)
        device.launch(
            kernels, "solve", (heads, -(-chunks // 4)), 128, source, spans, qkv, self.rates, self.biases, solved
        )
        device.launch(
            kernels, "scan", (2, heads), 128, spans, qkv, solved, self.state, outputs, shared=_SCAN_SHARED_BYTES
        )
        arguments = source, tokens, outputs, self.norm.gain, self.norm.epsilon, out
        device.launch(kernels, "gate_outputs", (-(-tokens * heads // 8),), 256, *arguments)

    def _program(self, name: str, projected: Projection, **constants: int) -> Program:
        return program(
            HERE / name,
            Input=projected.cpp_type,
            KEY_HEADS=self.key_heads,
            VALUE_HEADS=self.value_heads,
            Z_COLUMN=projected.parts["gdn.z"].start,
            A_COLUMN=projected.parts["gdn.a"].start,
            B_COLUMN=projected.parts["gdn.b"].start,
            INPUT_RING=self.inputs.shape[1],
            **constants,
        )

    # The definition

    def _define(self, batch: Batch, projected: Projection, out: Tensor) -> None:
        shape = batch.tokens, self.value_heads, HEAD
        decays = np.exp(self.rates.array * np.logaddexp(np.float32(0), projected.values("gdn.a") + self.biases.array))
        betas = 1 / (1 + np.exp(-projected.values("gdn.b")))
        raw, outputs = projected.values()[:, : self.taps.shape[0]], np.zeros(shape, np.float32)
        for span in batch.live_spans():
            state, records = self._folded_state(span), self.records.array[span.slot]
            if not batch.prefill:
                state = state.copy()
            for index, (query, key, value) in enumerate(zip(*self._convolve(span, raw[span.rows]), strict=True)):
                row, record = span.rows.start + index, records[(span.start + index) % len(records)]
                record["key"], record["decay"] = key, decays[row]
                record["delta"] = betas[row, :, None] * (value - decays[row, :, None] * _times(state, key))
                _fold(state, record)
                outputs[row] = _times(state, query)
        out.array[:] = self.norm.apply(outputs).reshape(out.shape) * silu(projected.values("gdn.z"))

    def _define_fold(self, batch: Batch) -> None:
        for span in batch.live_spans():
            self._folded_state(span)

    def _folded_state(self, span: LiveSpan) -> np.ndarray:
        state, records = self.state.array[span.slot], self.records.array[span.slot]
        if span.start == 0:
            state[:] = 0
        for position in range(span.start - span.pending, span.start):
            _fold(state, records[position % len(records)])
        return state

    def _convolve(self, span: LiveSpan, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Queries, keys and values, each [tokens, value heads, HEAD]."""
        ring, positions = self.inputs.array[span.slot], np.arange(span.start - TAPS + 1, span.start + span.size)
        earlier = positions[: TAPS - 1]
        window = np.concatenate([np.where(earlier[:, None] >= 0, ring[earlier % len(ring)], np.float32(0)), raw])
        ring[positions[-len(ring) :] % len(ring)] = window[-len(ring) :]
        mixed = silu(np.sum([window[tap : tap + span.size] * self.taps.array[:, tap] for tap in range(TAPS)], axis=0))
        queries, keys, values = np.split(
            mixed.reshape(span.size, -1, HEAD), [self.key_heads, 2 * self.key_heads], axis=1
        )
        group = self.value_heads // self.key_heads
        return _unit(queries).repeat(group, axis=1) * np.float32(HEAD**-0.5), _unit(keys).repeat(group, axis=1), values


def _unit(heads: np.ndarray) -> np.ndarray:
    return heads / np.sqrt(np.sum(heads * heads, axis=-1, keepdims=True) + np.float32(1e-6))


def _times(state: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (state @ vectors[:, :, None])[:, :, 0]


def _fold(state: np.ndarray, record: np.ndarray) -> None:
    state *= record["decay"][:, None, None]
    state += np.einsum("hv,hk->hvk", record["delta"], record["key"])
