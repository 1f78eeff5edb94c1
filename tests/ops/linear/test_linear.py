"""The matmul skeletons against float64. WeightFormatSuite tries each format in them."""

import copy

import attrs
import numpy as np
import pytest
from support.codebook import Codebook

from ninfer.check.inputs import ArrayTensor, filled_matrix, on_device, read, weights_for
from ninfer.devices.dry import DryDevice
from ninfer.errors import OptionError
from ninfer.ops.embedding import embed
from ninfer.ops.linear.fused.family import Family
from ninfer.ops.linear.fused.tiling import choose_tiling
from ninfer.ops.linear.fused.wide_tiling import choose_prefill_tiling, choose_wide_round_tiling, fused_prefill_widths
from ninfer.ops.linear.op import gated_linear, linear
from ninfer.ops.slots import SlotTable
from ninfer.plugin import BF16, Norm, Projection, Residual
from ninfer.registry import Registry
from ninfer.testing.batches import decoded, make_batch, make_matrix, stored_on
from ninfer.testing.devices import relative_error, require
from ninfer.testing.emulator import EMULATED_CARD, EmulatedDevice
from ninfer.weights.allocate import allocate_matrix
from ninfer.weights.matrix import MatrixPart
from ninfer.weights.tensors import RandomTensor
from ninfer.weights.upload import fill_part

FORMATS = {each.name: each for each in [*Registry().weight_formats, Codebook()]}
QUANTISED = {name for name, each in FORMATS.items() if not each.read_only}
H100 = attrs.evolve(EMULATED_CARD, capability=90, multiprocessors=132, dependent_launch=True, shared_bytes=227 << 10)


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(BF16)


def tolerance(device, name, usual):
    """The CPU's kernels round activations to 8 bits for integer formats. test_cpu_linear.py allows for that."""
    return 7e-3 if device.native and name in ("q4", "q5", "q6", "q8") else usual


def multiply(device, op, x, matrix, prefill=False):
    batch = make_batch(device, [(0, 0, len(x))], len(x), prefill=prefill)
    return op(batch, on_device(device, x.astype(device.activation_dtype)), matrix)


@pytest.mark.parametrize("rows", [(24, 40, 20, 6), (400, 600, 300, 48)], ids=["split", "many blocks"])
def test_a_token_has_the_same_bits_in_any_batch(device, rows):
    parts = {
        name: (random(count, count, 1024), FORMATS[name])
        for name, count in zip(["q4", "q5", "codebook", "bf16"], rows, strict=True)
    }
    matrix, x = make_matrix(device, parts), random(1, 70, 1024)
    projected = multiply(device, linear, x, matrix)
    together = read(device, projected)
    for role, part in parts.items():
        expected = x.astype(np.float64) @ decoded(*part).T
        assert relative_error(together[:, projected.parts[role]], expected) < tolerance(device, role, 2e-6)
    for some in (slice(69, 70), slice(2, 13)):
        np.testing.assert_array_equal(read(device, multiply(device, linear, x[some], matrix)), together[some])


@pytest.mark.parametrize("tokens", [128, 160])
def test_a_padded_chunk(device, tokens):
    """On a GPU, its weights are scaled and rounded to bfloat16 as they are decoded."""
    parts = {name: (random(len(name), 24, 256), FORMATS[name]) for name in ("q5", "q8", "nvfp4", "codebook", "bf16")}
    x = random(1, tokens, 256)
    batch = attrs.evolve(make_batch(device, [(0, 0, tokens)], tokens, prefill=True), padded=True)
    projected = linear(batch, on_device(device, x.astype(device.activation_dtype)), make_matrix(device, parts))
    for role, part in parts.items():
        expected = x.astype(np.float64) @ decoded(*part).T
        assert relative_error(read(device, projected, role), expected) < tolerance(device, role, 3e-3)


def test_the_kernels_for_an_h100_in_the_emulator():
    require("emulator")
    device = EmulatedDevice(attrs.evolve(H100, multiprocessors=EMULATED_CARD.multiprocessors))
    test_a_token_has_the_same_bits_in_any_batch(device, (24, 40, 20, 6))
    test_a_padded_chunk(device, 160)
    test_a_kernel_picks_each_matrix_s_formats(device, gated=True)


@pytest.mark.parametrize("formats", [("q4", "q4"), ("fp8", "fp8"), ("q4", "q6")], ids="+".join)
@pytest.mark.parametrize("tokens", [5, 70])
def test_gated_linear(device, formats, tokens):
    parts = {
        role: (random(len(role), 88, 128) / 8, FORMATS[name])
        for role, name in zip(["gate", "up"], formats, strict=True)
    }
    x = random(1, tokens, 128)
    out = device.download(
        multiply(device, gated_linear, x, make_matrix(device, parts, gated=True), prefill=tokens > 64)
    )
    gate, up = (x.astype(np.float64) @ decoded(*part).T for part in parts.values())
    assert relative_error(out, gate / (1 + np.exp(-gate)) * up) < 8e-3


@pytest.mark.parametrize("features", [328, 1024])
def test_a_matmul_finishes_the_norm_before_it(device, features):
    weights, gain = (random(0, 40, features), FORMATS["bf16"]), random(1, features).astype(np.float32)
    matrix, norm = make_matrix(device, {"w": weights}), Norm(on_device(device, gain), 0.5)
    x = random(2, 37, features).astype(np.float32) * np.geomspace(1e-3, 1e4, 37, dtype=np.float32)[:, None]

    def run(some):
        batch = make_batch(device, [(0, 0, len(some))], len(some))
        residual = Residual(batch, Projection.of(on_device(device, some)))
        return read(device, linear(batch, residual.for_matmuls(norm), matrix), "w")

    together, normed = run(x), x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=1, keepdims=True) + 0.5) * gain
    assert max(map(relative_error, together, normed @ decoded(*weights).T)) < 4e-3
    np.testing.assert_array_equal(run(x[33:36]), together[33:36])


def test_a_gated_matmul_whose_blocks_differ_in_size(device):
    """As many tiles as give a quarter of the card's blocks four, and the others two."""
    card = device.card or EMULATED_CARD
    rows, x = 8 * 5 * card.multiprocessors, random(1, 3, 128)
    parts = {role: (random(len(role), rows, 128) / 8, FORMATS["bf16"]) for role in ("gate", "up")}
    matrix = make_matrix(device, parts, gated=True)
    if device.card:
        assert [each.tiles for each in choose_tiling(card, Family.of_matrix(matrix), 4, 0).block_ranges] == [4, 2]
    gate, up = (x.astype(np.float64) @ decoded(*part).T for part in parts.values())
    assert (
        relative_error(device.download(multiply(device, gated_linear, x, matrix)), gate / (1 + np.exp(-gate)) * up)
        < 4e-3
    )


@pytest.mark.parametrize("kind", ["emulator", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("formats", "gated", "tiles"),
    [(("q4_k", "q4_k"), True, 6), (("iq4_xs", "q6_k"), True, 3), (("iq4_xs", "iq3_xxs"), False, 4)],
)
def test_small_blocks_whose_weights_start_inside_a_line(device, formats, gated, tiles):
    """On an H100, formats that are slow to decode get three or four blocks on a multiprocessor."""
    if isinstance(device, EmulatedDevice):
        device = EmulatedDevice(attrs.evolve(H100, multiprocessors=4))
    rows, x = 16 * 8 * device.card.multiprocessors, random(1, 9, 512)
    sources = [weights_for(FORMATS[name], seed, rows, 512) for seed, name in enumerate(formats)]
    parts = [MatrixPart(str(n), sources[n], FORMATS[name]) for n, name in enumerate(formats)]
    matrix = filled_matrix(device, parts, gated)
    if device.card.has_warpgroups:
        assert choose_tiling(device.card, Family.of_matrix(matrix), 4, 0).block_ranges[0].tiles == tiles

    def run(some):
        out = multiply(device, gated_linear if gated else linear, some, matrix)
        return device.download(out) if gated else read(device, out)

    first, second = (x.astype(np.float64) @ each.read(0, rows).T.astype(np.float64) for each in sources)
    expected = first / (1 + np.exp(-first)) * second if gated else np.hstack([first, second])
    assert relative_error(run(x[:3]), expected[:3]) < (4e-3 if gated else 2e-6)
    np.testing.assert_array_equal(run(x[:3]), run(x)[:3])


@pytest.mark.parametrize("warpgroups", [False, True], ids=["mma.sync", "wgmma"])
def test_a_short_last_wave_of_a_wide_gated_matmul(device, warpgroups):
    """As many tiles as give each multiprocessor a whole block, and then one of them a part of another."""
    if warpgroups and isinstance(device, EmulatedDevice):
        device = EmulatedDevice(attrs.evolve(H100, multiprocessors=2))
    if not device.card or device.card.has_warpgroups != warpgroups:
        pytest.skip("the device has no such kernel")
    card, x = device.card, random(1, 64 if warpgroups else 66, 512)
    rows = 8 * (6 + card.multiprocessors * (12 if warpgroups else 8))
    parts = {role: (random(len(role), rows, 512) / 8, FORMATS["q4"]) for role in ("gate", "up")}
    matrix, kind = make_matrix(device, parts, gated=True), {} if warpgroups else {"prefill": True, "padded": True}
    choose = choose_wide_round_tiling if warpgroups else choose_prefill_tiling
    assert [each.tiles for each in choose(card, Family.of_matrix(matrix), len(x), 0).block_ranges][1:] in ([4], [8])
    batch = attrs.evolve(make_batch(device, [(0, 0, len(x))], len(x)), **kind)
    together = device.download(gated_linear(batch, on_device(device, x), matrix))
    gate, up = (x.astype(np.float64) @ decoded(*part).T for part in parts.values())
    assert relative_error(together, gate / (1 + np.exp(-gate)) * up) < 6e-3
    if warpgroups:
        np.testing.assert_array_equal(device.download(multiply(device, gated_linear, x[:3], matrix)), together[:3])


def random_family(rng, card):
    """One to six matrices of one shape, each of two parts in random formats."""
    shape = int(2 ** rng.uniform(3, 16)), 8 * int(2 ** rng.uniform(0, 12))
    kind, layouts = rng.choice(["plain", "paired", "two sides"]), []
    for _ in range(rng.integers(1, 7)):
        formats = [FORMATS[name] for name in rng.choice(sorted(QUANTISED), 2, replace=kind == "plain")]
        parts = [MatrixPart(str(n), RandomTensor(shape, 0, 1.0), formats[n * (kind != "paired")]) for n in range(2)]
        layouts.append(allocate_matrix(DryDevice(card), parts, gated=kind != "plain").layout)
    return Family.of(layouts)


def assert_covers(family, tiling):
    ends = [0] * len(family.segments)
    for segment, blocks, first_tile, tiles in tiling.block_ranges:
        assert first_tile == ends[segment] and tiles <= family.segments[segment].tiles
        assert not (family.paired and tiles % 2)
        ends[segment] += blocks * tiles
    assert all(end >= segment.tiles for end, segment in zip(ends, family.segments, strict=True))
    if family.sides == 2:  # a block takes the same tiles of both
        by_segment = {tuple(each[1:] for each in tiling.block_ranges if each.segment == n) for n in range(len(ends))}
        assert len(by_segment) == 1


def test_any_tiling_covers_its_matrices_and_fits_its_card():
    rng = np.random.default_rng(0)
    for _ in range(300):
        limits = {"shared_bytes": int(rng.choice([99, 163, 227])) << 10, "dependent_launch": bool(rng.integers(2))}
        card = attrs.evolve(EMULATED_CARD, multiprocessors=int(rng.integers(20, 190)), **limits)
        family, square_parts = random_family(rng, card), int(rng.choice([0, 4, 40, 64]))
        tilings = [choose_tiling(card, family, tokens, square_parts) for tokens in (4, 8, 16, 32, 64)]
        assert len({tiling.splits for tiling in tilings}) == 1  # or a token's bits would depend on its batch
        for tiling in tilings:
            static_bytes = 4 * tiling.tokens * square_parts + 1024
            assert tiling.shared_bytes + static_bytes <= card.shared_bytes
            assert family.records % (tiling.splits * tiling.stage_records) == tiling.row_warps % family.sides == 0
            assert_covers(family, tiling)


def test_any_wide_tiling_covers_its_matrices_and_fits_its_card():
    rng = np.random.default_rng(0)
    for card in (H100, H100.portable()) * 100:
        family = random_family(rng, card)
        tilings = [choose_prefill_tiling(card, family, tokens, 40) for tokens in fused_prefill_widths(card, False)[1:]]
        if card.has_warpgroups:
            tilings.append(choose_wide_round_tiling(card, family, int(rng.choice([64, 128])), 40))
            assert tilings[-1].splits == choose_tiling(card, family, 4, 40).splits
        for tiling in tilings:
            assert tiling.stages >= 2 and family.records % tiling.splits == 0
            static_bytes = 8 * tiling.tokens + 1024
            assert tiling.resident * (tiling.shared_bytes + static_bytes) <= card.shared_bytes + 1024
            assert family.sides * max(each.tiles for each in tiling.block_ranges) <= tiling.warps * tiling.warp_tiles
            assert_covers(family, tiling)


MIXES = [("q4", "codebook"), ("codebook", "fp8"), ("fp8", "q4"), ("q4", "fp8")]


def one_shape(device, gated):
    """Returns matrices that differ only in their formats, each with the weights of its parts."""
    shapes, rows = {}, (200, 200) if gated else (200, 40)
    mixes = [{str(n): (random(n, rows[n], 256) / 8, FORMATS[mix[n]]) for n in range(2)} for mix in MIXES]
    matrices = [make_matrix(device, parts, gated).among(shapes) for parts in mixes]
    return [
        (matrix, [decoded(*part) for part in parts.values()]) for matrix, parts in zip(matrices, mixes, strict=True)
    ]


@pytest.mark.parametrize("gated", [False, True])
def test_matrices_of_one_shape_share_a_kernel_whatever_their_formats(gated):
    device = DryDevice(H100)
    matrices = one_shape(device, gated)
    device.programs.clear()
    for matrix, _ in matrices:
        multiply(device, gated_linear if gated else linear, random(1, 3, 256), matrix)
    assert [each.path.name for each in device.programs] == ["linear.cu"]


@pytest.mark.parametrize("gated", [False, True])
def test_a_kernel_picks_each_matrix_s_formats(device, gated):
    x = random(1, 66, 256)

    def run(matrix, some, **kind):
        batch = attrs.evolve(make_batch(device, [(0, 0, len(some))], len(some)), **kind)
        inputs = on_device(device, some.astype(device.activation_dtype))
        if gated:
            return device.download(gated_linear(batch, inputs, matrix))
        projected = linear(batch, inputs, matrix)
        return np.hstack([read(device, projected, role) for role in matrix.parts])

    for matrix, weights in one_shape(device, gated)[:3]:
        first, second = (x.astype(np.float64) @ each.T for each in weights)
        expected = first / (1 + np.exp(-first)) * second if gated else np.hstack([first, second])
        together = run(matrix, x)
        assert relative_error(together, expected) < (2e-2 if device.native else 4e-3 if gated else 2e-6)
        np.testing.assert_array_equal(run(matrix, x[62:65]), together[62:65])
    assert relative_error(run(matrix, x, prefill=True, padded=True), expected) < (2e-2 if device.native else 6e-3)


def test_random_weights_are_the_same_on_every_device(device):
    part = MatrixPart("w", RandomTensor((40, 128), seed=7, spread=0.5), FORMATS["bf16"])
    matrix = allocate_matrix(device, [part])
    fill_part(device, matrix, part)
    expected = part.source.read(0, 40).astype(np.float32)
    np.testing.assert_array_equal(read(device, multiply(device, linear, np.eye(128)[:8], matrix), "w"), expected.T[:8])
    assert expected.std() == pytest.approx(0.5, rel=0.05)


def test_the_embedding_follows_the_slot_and_the_shift(device):
    weights = random(0, 70, 328)
    table, tokens = SlotTable.allocate(device, 2, 8, 70), np.array([9, 9, 69, 0, 17, 8, 9, 9], np.int32)
    device.upload(table.history[1], tokens)
    matrix = make_matrix(device, {"w": (weights, FORMATS["bf16"])})
    rows = read(device, embed(make_batch(device, [(1, 1, 4)], 4, table), matrix, shift=1))
    np.testing.assert_array_equal(rows, weights[tokens[2:6]].astype(np.float32))


def test_the_embedding_applies_a_lookup_table_and_offsets(device):
    weights = random(0, 40, 328)
    expected = decoded(weights, FORMATS["codebook"])
    np.testing.assert_array_equal(stored_on(device, ArrayTensor(weights), FORMATS["codebook"]), expected)


def test_a_format_without_a_fragment_is_for_the_cpu_only(device):
    numpy_only, weights = copy.copy(FORMATS["fp8"]), random(0, 16, 128)
    numpy_only.name, numpy_only.fragment = "numpy-only", None
    if device.card:
        with pytest.raises(OptionError, match="numpy-only has no CUDA fragment"):
            make_matrix(device, {"w": (weights, numpy_only)})
    else:
        assert relative_error(stored_on(device, ArrayTensor(weights), numpy_only), weights) < 0.05
