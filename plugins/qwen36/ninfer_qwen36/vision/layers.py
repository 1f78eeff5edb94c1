"""The ViT's per-patch ops: pixel scaling, position embedding, LayerNorm, bias and GELU. layers.cu has the kernels."""

import math
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np

from ninfer.plugin import Batch, Matrix, Projection, Tensor, Weights, ceil_div, linear, program
from ninfer_qwen36.vision.config import FRAMES, PATCH, PATCH_VALUES, TowerConfig
from ninfer_qwen36.vision.workspace import PRODUCT, SPARE, Slab, Workspace

_EPSILON = 1e-6
_PLAIN, _GELU, _APPROXIMATE_GELU = range(3)  # Activation in layers.cu


class Product(NamedTuple):
    """A matmul's result, to which the next op has yet to add the bias."""

    projection: Projection  # it has a single split
    bias: Tensor  # float32

    def values(self) -> np.ndarray:
        return self.projection.values()[:, : self.bias.shape[0]] + self.bias.array


@attrs.frozen
class Dense:
    matrix: Matrix
    bias: Tensor

    @classmethod
    def bind(cls, weights: Weights, name: str, role: str, rows: int, columns: int) -> "Dense":
        matrix = weights.matrix({role: weights.tensor(f"{name}.weight", rows, columns)}, quantize_activations=False)
        return cls(matrix, weights.array(weights.tensor(f"{name}.bias", rows)))

    def __call__(self, batch: Batch, x: Tensor, into_spare: bool = False) -> Product:
        return Product(linear(batch, x, self.matrix, SPARE if into_spare else PRODUCT), self.bias)


@attrs.frozen
class LayerNorm:
    gain: Tensor
    bias: Tensor

    @classmethod
    def bind(cls, weights: Weights, name: str, features: int) -> "LayerNorm":
        gain, bias = weights.tensor(f"{name}.weight", features, typical=1.0), weights.tensor(f"{name}.bias", features)
        return cls(weights.array(gain), weights.array(bias))


class RowOps:
    def __init__(self, config: TowerConfig) -> None:
        self._side = config.grid_side
        source = Path(__file__).with_suffix(".cu")
        self._program = program(source, HIDDEN=config.hidden, GRID_SIDE=config.grid_side, EPSILON=_EPSILON)

    def normalise(self, batch: Batch, patches: np.ndarray, colours: Tensor) -> Tensor:
        """Uploads uint8 [patches, 3 colours x frames x 256], and returns [patches, PATCH_VALUES] in PRODUCT."""
        device = batch.device
        staged, out = device.scratch(SPARE, patches.shape, np.uint8), batch.activations(PRODUCT, PATCH_VALUES)
        device.upload(staged, patches)
        frames = FRAMES * patches.shape[1] // PATCH_VALUES
        if device.card:
            device.launch(self._program, "normalise", (batch.tokens,), PATCH_VALUES // 8, staged, frames, colours, out)
        else:
            device.compute(_normalise, staged, frames, colours, out)
        return out

    def place(self, space: Workspace, slab: Slab, table: Tensor) -> None:
        """Sets the slab's residual stream to the learnt position embeddings, interpolated bilinearly to its picture."""
        if space.device.card:
            arguments = table, slab.first, space.height, space.width, slab.stream
            space.device.launch(self._program, "place", (slab.batch.tokens,), 128, *arguments)
        else:
            space.device.compute(self._place, space, slab, table)

    def add_and_norm(self, slab: Slab, update: Product, norm: LayerNorm) -> None:
        """A fused add and LayerNorm: adds `update` to the slab's residual stream, and writes the norm to its rows."""
        device, count = slab.batch.device, slab.batch.tokens
        if device.card:
            arguments = slab.stream, update.projection.tensor, update.bias, norm.gain, norm.bias, slab.rows
            device.launch(self._program, "add_and_norm", (count // 4,), 128, *arguments)
        else:
            device.compute(_add_and_norm, slab, update, norm)

    def gelu(self, batch: Batch, product: Product, approximate: bool) -> Tensor:
        """Adds the bias and applies GELU in place. The product must be in PRODUCT."""
        return self._finish(batch, product, _APPROXIMATE_GELU if approximate else _GELU)

    def add_bias(self, batch: Batch, product: Product) -> Tensor:
        """Adds the bias to a product in SPARE, and returns the result in PRODUCT."""
        return self._finish(batch, product, _PLAIN)

    def _finish(self, batch: Batch, product: Product, activation: int) -> Tensor:
        device, source, columns = batch.device, product.projection.tensor, product.bias.shape[0]
        out = batch.activations(PRODUCT, columns)
        if device.card:
            arguments = source, source.shape[2], product.bias, batch.tokens, columns, activation, out
            grid = ceil_div(columns, 256), ceil_div(batch.tokens, 32)
            device.launch(self._program, "finish", grid, 256, *arguments)
        else:
            device.compute(_finish, product, activation, out)
        return out

    def _place(self, space: Workspace, slab: Slab, table: Tensor) -> None:
        side = self._side
        cells = table.array.astype(np.float32).reshape(side, side, -1)

        def taps(places: np.ndarray, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
            before, rest = np.divmod(places * (side - 1), length - 1)
            weight = (rest / (length - 1)).astype(np.float32)[:, None]
            return [(before, 1 - weight), (np.minimum(before + 1, side - 1), weight)]

        rows, columns = space.places(slab)
        slab.stream.array[:] = sum(
            cells[row, column] * (row_weight * column_weight)
            for row, row_weight in taps(rows, space.height)
            for column, column_weight in taps(columns, space.width)
        )


def _normalise(staged: Tensor, frames: int, colours: Tensor, out: Tensor) -> None:
    factors, offsets = colours.array.T[:, :, None, None]
    out.array.reshape(-1, 3, FRAMES, PATCH**2)[:] = staged.array.reshape(-1, 3, frames, PATCH**2) * factors + offsets


def _add_and_norm(slab: Slab, update: Product, norm: LayerNorm) -> None:
    stream = slab.stream.array
    stream += update.values()
    centred = stream - stream.mean(axis=1, keepdims=True)
    spread = np.sqrt(np.mean(centred * centred, axis=1, keepdims=True) + np.float32(_EPSILON))
    slab.rows.array[:] = centred / spread * norm.gain.array + norm.bias.array


def _finish(product: Product, activation: int, out: Tensor) -> None:
    x = product.values()
    if activation == _APPROXIMATE_GELU:
        x *= 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    elif activation == _GELU:
        x *= 0.5 + 0.5 * _erf(x / math.sqrt(2))
    out.array[:] = x


def _erf(x: np.ndarray) -> np.ndarray:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    terms = np.array([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], np.float32)
    return np.sign(x) * (1 - np.polyval(terms, 1 / (1 + 0.3275911 * np.abs(x))) * np.exp(-x * x))
