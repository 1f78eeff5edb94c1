"""DFlash2's dynamic convolution along the draft block. It is causal, with two taps that depend on the token."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ninfer.plugin import Batch, Projection, Tensor, Weights, ceil_div, linear, program

_SOURCE = Path(__file__).with_suffix(".cu")
_GROUP = 16  # a token changes a tap by the same amount for this many channels


class BlockConvolution:
    def __init__(self, weights: Weights, prefix: str, hidden: int) -> None:
        self._base = weights.array(weights.tensor(f"{prefix}.base_kernel", 2, 2, hidden))  # [side, tap, channel]
        changes = weights.tensor(f"{prefix}.kernel_projection.weight", 4 * hidden // _GROUP, hidden)
        self._changes = weights.matrix({"dflash.taps": changes}, as_stored=["dflash.taps"])  # rows: side, tap, group

    def around(self, branch: Callable[[Batch, Tensor], Projection], block: Batch, x: Tensor) -> Projection:
        """Convolves the branch's input, on side 0, and its output, on side 1."""
        changes = linear(block, x, self._changes, "dflash taps")
        before = self._convolve(block, Projection.of(x), changes, 0)
        return Projection.of(self._convolve(block, branch(block, before), changes, 1))

    def _convolve(self, block: Batch, x: Projection, changes: Projection, side: int) -> Tensor:
        device, hidden = block.device, self._base.shape[2]
        out = block.activations("dflash convolved", hidden)
        if device.card:
            kernel = program(_SOURCE, Input=x.cpp_type, Changes=changes.cpp_type, CHANNELS=hidden, GROUP=_GROUP)
            arguments = x.tensor, changes.tensor, self._base, side, block.width, out
            device.launch(kernel, "convolve_block", (ceil_div(hidden, 512), block.tokens), 128, *arguments)
        else:
            device.compute(self._reference, block, x, changes, side, out)
        return out

    def _reference(self, block: Batch, x: Projection, changes: Projection, side: int, out: Tensor) -> None:
        shape = block.sequences, block.width
        values = x.values().reshape(*shape, -1)
        taps = self._base.array[side] + changes.values().reshape(*shape, 2, 2, -1)[:, :, side].repeat(_GROUP, axis=3)
        earlier = np.pad(values, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        out.array[:] = (taps[:, :, 0] * values + taps[:, :, 1] * earlier).reshape(out.shape)
