"""ggml's block types in NumPy against llama.cpp's decoders, and the CUDA kernels against NumPy."""

import contextlib
import hashlib
import json
import subprocess
import sys

import attrs
import gguf
import numpy as np
import pytest

from ninfer.check.case import NUMPY
from ninfer.check.formats import format_case
from ninfer.check.inputs import filled_matrix, normal, on_device, read, weights_for
from ninfer.ops.linear.fused.family import Family
from ninfer.ops.linear.fused.tiling import choose_tiling
from ninfer.ops.linear.op import linear
from ninfer.ops.slots import SlotTable
from ninfer.testing.batches import make_batch, stored_on
from ninfer.testing.devices import relative_error
from ninfer.weights import tensors
from ninfer.weights.matrix import MatrixPart
from ninfer.weights.tensors import PackedTensor, RandomTensor, as_packed
from ninfer_gguf.formats import FORMATS

BY_NAME = {each.ggml_name: each for each in FORMATS.values()}
ON_GPUS = pytest.mark.parametrize("kind", ["emulator", "cuda", "cuda_portable"], indirect=True)
ROWS, COLUMNS = 21, 512


def packed(weight_format, blocks):
    columns = blocks.shape[1] // weight_format.block_bytes * weight_format.block_columns
    return PackedTensor((len(blocks), columns), weight_format, lambda start, stop: {"blocks": blocks[start:stop]})


def any_finite_blocks(weight_format):
    """Random bytes, so that factors have every sign and size, subnormal ones too."""
    blocks = np.random.default_rng(0).integers(0, 256, (ROWS * COLUMNS // 16, weight_format.block_bytes), np.uint8)
    blocks = blocks[(np.abs(packed(weight_format, blocks).read(0, len(blocks))) < 1e38).all(axis=1)]
    return packed(weight_format, blocks[: ROWS * COLUMNS // weight_format.block_columns].reshape(ROWS, -1))


def test_every_quantised_tensor_decodes_to_llama_cpps_hash(test_data):
    folder, seen = test_data / "models/gguf", set()
    for name, expected in json.loads((folder / "tensors.json").read_text()).items():
        for tensor in gguf.GGUFReader(folder / name).tensors:
            if weight_format := FORMATS.get(tensor.tensor_type):
                blocks = np.asarray(tensor.data).reshape(-1, tensor.data.shape[-1])
                values = packed(weight_format, blocks).read(0, len(blocks)) + np.float32(0)
                assert hashlib.sha256(values.tobytes()).hexdigest()[:16] == expected["tensors"][tensor.name][2]
                seen.add(weight_format.ggml_name)
    assert set(BY_NAME) - seen == {"NVFP4", "Q2_0"}


def test_ids_and_sizes_are_those_of_the_gguf_package():
    for name in BY_NAME.keys() - {"Q2_0"}:
        each, known = BY_NAME[name], gguf.GGMLQuantizationType[name]
        assert (each.type_id, each.block_columns, each.block_bytes) == (known, *gguf.GGML_QUANT_SIZES[known])


def test_q2_0_fills_bytes_from_their_lowest_bits():
    block = np.frombuffer(np.float16(-0.5).tobytes() + bytes([0b11100100, 0b01010111] + [0b01010101] * 14), np.uint8)
    assert packed(BY_NAME["Q2_0"], block[None]).read(0, 1).tolist() == [[0.5, 0, -0.5, -1, -1] + [0] * 59]


def test_a_gpu_holds_little_more_than_the_file():
    growth = {
        name: each.record_bytes / 16 / 128 * each.block_columns / each.block_bytes - 1 for name, each in BY_NAME.items()
    }
    assert {name for name, each in growth.items() if each > 0.03} == {"Q2_K", "IQ2_XXS", "IQ1_S", "IQ1_M"}
    assert max(growth.values()) < 0.048


def test_other_models_do_not_import_the_gguf_package():
    script = "import sys; from ninfer.registry import Registry; list(Registry().weight_formats); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ninfer_gguf" in modules and "gguf" not in modules


@ON_GPUS
@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.exhaustive(when=lambda kind, name: kind == "emulator" and name not in ("MXFP4", "IQ3_XXS"))
def test_the_embedding_of_any_blocks_is_exact(device, name):
    tensor = any_finite_blocks(BY_NAME[name])
    np.testing.assert_array_equal(stored_on(device, tensor, BY_NAME[name]), tensor.read(0, ROWS))


@ON_GPUS
@pytest.mark.parametrize(("tokens", "prefill"), [(3, ""), (29, ""), (45, ""), (150, "fused"), (150, "bulk")])
@pytest.mark.exhaustive(when=lambda kind, tokens: kind == "emulator" and tokens > 3)
def test_products_match_float64(device, tokens, prefill):
    """One fused matrix has a part in every type."""
    parts = [MatrixPart(name, weights_for(each, 0, ROWS, COLUMNS), each) for name, each in BY_NAME.items()]
    matrix, values = filled_matrix(device, parts), {part.role: part.source.read(0, ROWS) for part in parts}
    x, table = normal(1, tokens, COLUMNS), SlotTable.allocate(device, 1, 256, 64)
    batch = make_batch(device, [(0, 0, tokens)], tokens, table, bool(prefill))
    batch = attrs.evolve(batch, padded=prefill == "fused")
    product = linear(batch, on_device(device, x.astype(device.activation_dtype)), matrix)
    errors = {
        name: relative_error(read(device, product, name), x.astype(np.float64) @ weights.T)
        for name, weights in values.items()
    }
    assert {name: error for name, error in errors.items() if not error < (5e-3 if prefill else 2e-6)} == {}


@ON_GPUS
@pytest.mark.parametrize("name", [name for name, each in BY_NAME.items() if each.block_columns == 256])
@pytest.mark.exhaustive(when=lambda kind, name: kind == "emulator" and name != "Q4_K")
def test_a_token_has_the_same_bits_when_two_tiles_share_a_product(device, name):
    """A block has seven tiles, so at up to four tokens one warp multiplies two and two, and another two and one."""
    weight_format, rows = BY_NAME[name], 7 * 16 * 4 * device.card.multiprocessors
    matrix = filled_matrix(device, [MatrixPart("w", RandomTensor((rows, COLUMNS), 5, 0.02), weight_format)])
    assert [each.tiles for each in choose_tiling(device.card, Family.of_matrix(matrix), 4, 0).block_ranges] == [7]

    def multiply(x):
        batch = make_batch(device, [(0, 0, len(x))], len(x))
        return read(device, linear(batch, on_device(device, x.astype(device.activation_dtype)), matrix), "w")

    x = normal(1, 40, COLUMNS)
    together = multiply(x)
    for some in (slice(39, 40), slice(2, 6)):
        np.testing.assert_array_equal(multiply(x[some]), together[some])


@pytest.mark.parametrize("kind", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.exhaustive(when=lambda kind: kind == "emulator")
def test_experts_and_gated_matmuls_match_numpy(device, name):
    case = format_case(BY_NAME[name], 2)
    with contextlib.closing(NUMPY.open()) as reference:
        expected, actual = case.run(NUMPY, reference), case.run(NUMPY, device)
    assert [key for key, each in expected.items() if not each.error_of(actual[key].rows) <= each.tolerance] == []


@ON_GPUS
def test_a_factor_that_is_not_finite_is_refused(device):
    for name in BY_NAME.keys() - {"NVFP4"}:  # whose every scale is finite
        blocks = weights_for(BY_NAME[name], 0, 16, 256).planes(0, 16)["blocks"].copy()
        blocks[11, -BY_NAME[name].block_bytes :] = 255
        with pytest.raises(ValueError, match="NaN"):
            filled_matrix(device, [MatrixPart("w", packed(BY_NAME[name], blocks), BY_NAME[name])])


def test_random_weights_are_the_same_on_every_device(device, monkeypatch):
    monkeypatch.setattr(tensors, "_PERIOD_BYTES", 4096)
    tensor, weight_format = RandomTensor((70, 256), 5, 0.02), BY_NAME["Q4_K"]
    expected = as_packed(tensor, weight_format).read(0, 70)
    assert expected.std() == pytest.approx(0.02, rel=0.3) and len(np.unique(expected, axis=0)) == 32
    np.testing.assert_allclose(stored_on(device, tensor, weight_format), expected, rtol=2e-7)
