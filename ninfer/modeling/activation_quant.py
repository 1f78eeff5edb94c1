"""Activation quantisation (W8A8 and W4A4) in a long prefill: which matrices get it, and its check at start-up."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence

import attrs
import numpy as np

from ninfer.devices.device import Device
from ninfer.errors import DeviceError, OptionError
from ninfer.ops.linear.lowbit import cuda, reference
from ninfer.ops.linear.lowbit.check import run_sample
from ninfer.options import CALIBRATED, Options
from ninfer.weights.activation_formats import FP8, LOWBIT_FORMATS, LowbitFormat, LowbitRows
from ninfer.weights.cuda_matrix import CudaMatrix
from ninfer.weights.format import EMBEDDING, HEAD, TILE_ROWS
from ninfer.weights.matrix import WEIGHTS, Matrix, MatrixPart, NumpyMatrix
from ninfer.weights.tensors import as_packed

log = logging.getLogger("ninfer")

_FLAG = "--prefill-activations"
# The check's limit lies above the rounding of FP8 tensor cores, which accumulate in fewer bits than float32, and far
# below the error of any real fault.
_TOLERANCE = 0.02


@attrs.define
class ActivationQuant:
    """Implements --prefill-activations for one model."""

    format: LowbitFormat
    asked_for: bool  # so a card that computes it wrongly stops the start, where a default would give way to 16 bits
    only_calibrated: bool = False  # it takes only the matrices that the checkpoint was calibrated for
    longest_chunk: int = 0  # tokens
    _matrices: dict[Matrix, Sequence[MatrixPart]] = attrs.field(factory=dict)  # each with its 8 or 4-bit parts

    @classmethod
    def choose(cls, options: Options, device: Device, asked_for: bool, max_context: int) -> "ActivationQuant | None":
        """Returns the format that the options and the card call for, or None to keep 16 bits."""
        name, card = options.prefill_activations, device.card
        capability = card.usable_capability if card else 0
        capability = min(capability, 86) if options.portable_kernels else capability
        make = functools.partial(cls, longest_chunk=min(options.prefill_chunk or 0, max_context - 1))
        if name == CALIBRATED:
            return make(FP8, asked_for=False, only_calibrated=True) if capability in FP8.capabilities else None
        if name is None or name not in LOWBIT_FORMATS:
            return None
        wanted = LOWBIT_FORMATS[name]
        if device.native:
            raise OptionError(f"{_FLAG} {name} is for GPUs; drop it, or measure its cost with --device numpy")
        if card and card.usable_capability not in wanted.capabilities:
            others = " or ".join(each.name for each in LOWBIT_FORMATS.values() if capability in each.capabilities)
            raise OptionError(f"{_FLAG} {name} needs {wanted.cards}, and the {card.name} lacks it; use {others}")
        if card and capability not in wanted.capabilities:
            raise OptionError(f"{_FLAG} {name} conflicts with --portable-kernels; drop one of them, or use int8")
        return make(wanted, asked_for)

    @property
    def description(self) -> str | None:
        """The format in use, or None for 16 bits. Stored prefix caches hash these words, so they must not change."""
        if not self._matrices:
            return None
        return f"{self.format.name} where calibrated" if self.only_calibrated else self.format.name

    @property
    def in_int8(self) -> bool:
        """Whether a long prefill is in INT8 just now. Its attention scores and its routed experts then follow."""
        return self.format.integer and any(matrix.lowbit_rows for matrix in self._matrices)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps 16 bits inside the block, in work that is not replayed from a CUDA graph."""
        self._use(False)
        try:
            yield
        finally:
            self._use(True)

    def bind(self, device: Device, matrix: Matrix, parts: Sequence[MatrixPart], sensitive: Collection[str]) -> Matrix:
        """Returns the matrix with 8 or 4-bit rows, up to the first part that must keep 16 bits."""
        lowbit = list(itertools.takewhile(lambda part: part.role not in sensitive and self._takes(part), parts))
        if not lowbit or (matrix.paired and len(lowbit) < len(parts)):
            return matrix
        rows = sum(part.tiles * TILE_ROWS if device.card else part.source.shape[0] for part in lowbit)
        # W4A4 takes only weights that are in its format already. Others would lose far more than their activations.
        too_few_bits = self.format.grouped and any(
            part.format.tensor_core_format != self.format.name for part in lowbit
        )
        scales = device.allocate(WEIGHTS, (rows,), np.float32)
        matrix = attrs.evolve(matrix, lowbit=LowbitRows(FP8 if too_few_bits else self.format, scales))
        self._matrices[matrix] = lowbit
        return matrix

    def require_use(self) -> None:
        """Refuses W4A4 if no matrix can take it. Call it once the model is bound."""
        if self.format.grouped and not any(rows.format.grouped for rows in self._rows().values()):
            name = self.format.name
            raise OptionError(
                f"{_FLAG} {name} needs weights in that format outside the experts, and this model has none; "
                f"use {_FLAG} fp8, or --weights {name} on a dense model"
            )

    def dry_run(self, device: Device) -> None:
        """Shows a dry device the kernels and workspace of `start`."""
        for matrix in self._one_of_each_kind():
            run_sample(device, matrix, self.longest_chunk)

    def start(self, device: Device) -> None:
        """Chooses the loaded weights' scales, and checks the card against the reference implementation."""
        for matrix, parts in self._matrices.items():
            if isinstance(matrix, CudaMatrix):
                cuda.choose_row_scales(device, matrix)
            else:
                device.compute(reference.choose_row_scales, NumpyMatrix.of(matrix), parts)
        fault = self._find_fault(device)
        if fault and self.asked_for:
            raise DeviceError(f"{_FLAG} {self.format.name} fails its check on this card ({fault}); use {_FLAG} bf16")
        if fault:
            log.warning(
                "%s prefill fails its check on this card (%s), so prefill keeps 16 bits", self.format.name, fault
            )
            self._use(False)
            self._matrices.clear()
        elif self._matrices and self.format.grouped and device.card:
            log.warning("%s %s passes its check here, but its authors never ran it on a card", _FLAG, self.format.name)

    def _use(self, in_use: bool) -> None:
        for rows in self._rows().values():
            rows.in_use = in_use

    def _takes(self, part: MatrixPart) -> bool:
        if part.role in (EMBEDDING, HEAD):
            return False
        return not self.only_calibrated or bool((packed := as_packed(part.source, part.format)) and packed.calibrated)

    def _rows(self) -> dict[Matrix, LowbitRows]:
        return {matrix: matrix.lowbit for matrix in self._matrices if matrix.lowbit}

    def _one_of_each_kind(self) -> list[CudaMatrix]:
        """Returns some matrices on a GPU that between them use every kernel, and every shape of cuBLASLt's."""
        by_kind = {
            (matrix.rows, matrix.columns, rows.count, rows.format, segment.format): matrix
            for matrix, rows in self._rows().items()
            if isinstance(matrix, CudaMatrix)
            for segment in matrix.layout.segments
        }
        return list(dict.fromkeys(by_kind.values()))

    def _find_fault(self, device: Device) -> str | None:
        for matrix in self._one_of_each_kind():
            try:
                error = run_sample(device, matrix, self.longest_chunk)()
            except DeviceError as refusal:
                return str(refusal)
            if not error < _TOLERANCE:
                return f"{next(iter(matrix.parts))} differs from the reference implementation by {error:.1%}"
        return None
