"""Pre-quantised layouts, against what the libraries that write them decode."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import write_hollow

from ninfer.devices.card import Card
from ninfer.plugin import CheckpointError, NamedTensor
from ninfer.testing.batches import stored_on
from ninfer.testing.devices import plan_for
from ninfer_hf_checkpoint.checkpoint import HfLoader

SAMPLES = {
    "ct_nvfp4": "nvfp4",
    "modelopt_nvfp4": "nvfp4",
    "ct_fp8_channel": "fp8",
    "modelopt_fp8": "fp8",
    "ct_fp8_block": "fp8-block",
    "qwen_fp8_block": "fp8-block",
    "ct_int4_sym": "int4-g128",
    "ct_int4_asym": "int4-g128",
    "gptq_int4": "int4-g128",
    "awq_int4": "int4-g128",
}


def tensors_of(folder, tensors=None, **settings):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return HfLoader().open(str(folder)).tensors


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_sample_loads_as_it_is_stored(device, test_data, tmp_path, sample):
    samples = test_data / "data/artifacts/prequantised"
    shutil.copy(samples / f"{sample}.safetensors", tmp_path / "model.safetensors")
    settings = json.loads((samples / "quantization_configs.json").read_text())[sample]
    ((name, tensor),) = tensors_of(tmp_path, **settings).items()
    assert (name, tensor.format) == ("proj.weight", SAMPLES[sample])
    expected = np.load(samples / "expected.npz")[sample]
    tolerance = 2**-8 if sample.startswith("ct_") else 2e-7  # that library rounds its result to bfloat16
    np.testing.assert_allclose(stored_on(device, tensor, tensor.weight_format), expected, rtol=tolerance)
    rows = np.array([3, 4, 5, 9, len(expected) - 1])
    some = NamedTensor(name, tensor).select(rows).stored
    np.testing.assert_allclose(stored_on(device, some, tensor.weight_format), expected[rows], rtol=tolerance)


def quantised_by(test_data, folder, sample, with_settings=True):
    samples = test_data / "data/quantisers"
    shutil.copyfile(samples / f"{sample}.safetensors", folder / "model.safetensors")
    settings = json.loads((samples / "quantization_configs.json").read_text())[sample]
    return tensors_of(folder, **(settings if with_settings else {}))


@pytest.mark.parametrize(
    "sample", ["modelopt_fp8_block", *(f"autoround_{x}" for x in ("nvfp4", "w4_sym", "w4_asym", "w4_gptq", "w4_awq"))]
)
def test_what_quantisers_wrote_is_close_to_its_source(test_data, tmp_path, sample):
    ((name, tensor),) = quantised_by(test_data, tmp_path, sample).items()
    source = load_file(test_data / "data/quantisers/source_k_proj.safetensors")[name].astype(np.float32)
    error = np.linalg.norm(tensor.read(0, len(source)) - source) / np.linalg.norm(source)
    assert error < (0.03 if "fp8" in sample else 0.13)


@pytest.mark.parametrize(
    ("sample", "with_settings", "cause"),
    [
        ("autoround_nvfp4_rot", True, "rotation_config"),
        ("autoround_w4_spin", True, "spinquant_config"),
        ("autoround_w4_spin", False, "k_proj .*spinquant_r1_size, spinquant_r1_type"),
    ],
)
def test_rotated_weights_are_refused(test_data, tmp_path, sample, with_settings, cause):
    with pytest.raises(CheckpointError, match=cause):
        quantised_by(test_data, tmp_path, sample, with_settings)


@pytest.mark.parametrize(("group", "name"), [(32, "int4-g32"), (64, "int4-g64"), (256, "int4-g128")])
def test_other_group_sizes(tmp_path, group, name):
    scales = np.arange(1, 1 + 8 * 512 // group, dtype=np.float16).reshape(8, -1)
    members = {"packed": np.full((8, 64), 0x79797979, np.int32), "scale": scales, "shape": np.array([8, 512])}
    tensor = tensors_of(tmp_path, {f"p.weight_{leaf}": value for leaf, value in members.items()})["p.weight"]
    assert tensor.format == name
    np.testing.assert_array_equal(tensor.read(0, 8), scales.repeat(group, axis=1) * np.tile([1, -1], 256))


@pytest.mark.parametrize(
    ("settings", "zero"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "gptq"}, 8),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, 7),
        ({"quant_method": "gptq", "format": "gptq_v2"}, 7),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, 8),
        ({"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel"}, 7),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, 7),
    ],
)
def test_the_config_says_what_a_stored_gptq_zero_point_means(tmp_path, settings, zero):
    members = {"qweight": np.zeros((16, 8), np.int32), "qzeros": np.full((1, 1), 0x77777777, np.int32)}
    members["scales"] = np.ones((1, 8), np.float16)
    tensors = tensors_of(tmp_path, {f"p.{leaf}": value for leaf, value in members.items()}, **settings)
    np.testing.assert_array_equal(tensors["p.weight"].read(0, 8), np.full((8, 128), -zero))


@pytest.mark.parametrize(
    ("sample", "change", "cause"),
    [
        ("gptq_int4", lambda each: {"proj.g_idx": each["proj.g_idx"][::-1].copy()}, "activation order"),
        ("gptq_int4", lambda each: {"proj.qzeros": np.zeros((2, 8), np.int32)}, r"qzeros is I32 \[2, 8\]"),
        ("awq_int4", lambda each: {"proj.pre_quant_scale": np.ones(256, np.float16)}, "also has pre_quant_scale"),
        ("gptq_int4", lambda each: {"proj.weight_scale": np.ones(1, np.float32)}, "also has weight_scale"),
        ("awq_int4", lambda each: {"proj.qweight": np.zeros((256, 8), np.int32)}, "not hold 4-bit weights"),
        ("ct_int4_sym", lambda each: {"proj.weight_shape": np.array([16, 128])}, "not of 4 bits"),
        ("ct_int4_sym", lambda each: {"proj.weight_scale": np.ones((16, 16), np.float16)}, "16 groups in 256"),
        ("ct_int4_sym", lambda each: {"proj.weight_packed": np.zeros((16, 128), np.uint8)}, "weight_scale is BF16"),
        ("ct_int4_sym", lambda each: {"other.weight": np.zeros((16, 128), np.int8)}, "weight is I8"),
        ("ct_int4_sym", lambda each: {"experts.down_proj": np.zeros((2, 8, 8), np.uint8)}, "experts in one tensor"),
    ],
)
def test_other_layouts_are_refused_by_cause(test_data, tmp_path, sample, change, cause):
    tensors = load_file(test_data / f"data/artifacts/prequantised/{sample}.safetensors")
    with pytest.raises(CheckpointError, match=cause):
        tensors_of(tmp_path, tensors | change(tensors))["proj.weight"].read(0, 1)


def test_separate_experts_are_fused_and_keep_their_own_scales(tmp_path):
    stored = {}
    for index, name in enumerate(f"mlp.experts.{e}.{leaf}_proj" for e in range(11) for leaf in ("gate", "up", "down")):
        stored[f"{name}.weight"] = np.ones((2, 8), ml_dtypes.float8_e4m3fn)
        stored[f"{name}.weight_scale"] = np.array(index, np.float32)
    tensors = tensors_of(tmp_path, stored)
    assert {name: (each.shape, each.format) for name, each in tensors.items()} == {
        "mlp.experts.gate_up_proj": ((11, 4, 8), "fp8"),
        "mlp.experts.down_proj": ((11, 2, 8), "fp8"),
    }
    assert tensors["mlp.experts.gate_up_proj"].read(9, 11)[:, :, 0].tolist() == [[27, 27, 28, 28], [30, 30, 31, 31]]
    del stored["mlp.experts.4.up_proj.weight"]
    with pytest.raises(CheckpointError, match=r"experts\.4\.up_proj\.weight is missing"):
        tensors_of(tmp_path, stored)


@pytest.mark.parametrize(
    ("model", "drafter", "spec", "formats"),
    [
        ("unsloth--Qwen3.8-27B-NVFP4", None, "mtp", "bf16, fp8, nvfp4"),
        ("Qwen3.6-35B-A3B", None, "mtp", "bf16"),
        ("Qwen3.6-35B-A3B", "Qwen3.6-35B-A3B-DFlash", "dflash", "bf16"),
        ("Qwen3.6-35B-A3B", "Qwen3.6-35B-A3B-DFlash2", "dflash2", "bf16"),
    ],
)
def test_real_tensor_lists_bind(test_data, tmp_path, monkeypatch, model, drafter, spec, formats):
    lists = test_data / "data/checkpoints"
    folder = write_hollow(tmp_path / "model", lists / model)
    options = {"draft_model": str(write_hollow(tmp_path / "drafter", lists / drafter))} if drafter else {}
    bound = set()
    monkeypatch.setattr(NamedTensor, "__init__", noting(NamedTensor.__init__, bound))
    plan = plan_for(Card.nominal(96 << 30), folder, spec=spec, **options)
    assert plan.plugins["weight formats"] == formats
    wanted = {name for name in plan.checkpoint.tensors if ".visual." not in name and not name.endswith("_scale")}
    if drafter:
        wanted = {name for name in wanted if not name.startswith("mtp.")}
        wanted |= json.loads((lists / drafter / "tensors.json").read_text()).keys()
    assert bound == wanted


def stored_as(layout, rows, columns):
    """The tensors of one matrix, as each quantiser names and shapes them."""
    scalar, fp8 = ("F32", []), ("F8_E4M3", [rows, columns])
    int4 = {"qzeros": ("I32", [columns // 128, rows // 8]), "scales": ("F16", [columns // 128, rows])}
    return {
        "FP8": {"weight": fp8, "weight_scale": scalar, "input_scale": scalar},
        "W4A16_NVFP4": {
            "weight": ("U8", [rows, columns // 2]),
            "weight_scale": ("F8_E4M3", [rows, columns // 16]),
            "weight_scale_2": scalar,
        },
        "block": {"weight": fp8, "weight_scale_inv": ("BF16", [rows // 128, columns // 128])},
        "gptq": int4 | {"qweight": ("I32", [columns // 8, rows]), "g_idx": ("I32", [columns])},
        "awq": int4 | {"qweight": ("I32", [columns, rows // 8])},
    }[layout]


def quantised_list(original, layout_of):
    """An original's tensor list, with each module that `layout_of` names quantised, and its experts one by one."""
    found = {}
    for name, (dtype, shape) in json.loads((original / "tensors.json").read_text()).items():
        module, _, leaf = name.rpartition(".")
        if not (layout := layout_of(module)):
            found[name] = dtype, shape
            continue
        matrices = {module: shape}
        if leaf != "weight":
            kinds = leaf.split("_")[:-1]
            each = shape[1] // len(kinds), shape[2]
            matrices = {f"{module}.{expert}.{kind}_proj": each for expert in range(shape[0]) for kind in kinds}
        found |= {f"{m}.{k}": v for m, sizes in matrices.items() for k, v in stored_as(layout, *sizes).items()}
    return found


@pytest.mark.parametrize(
    ("model", "layout", "formats"),
    [
        ("Qwen3.6-27B", "nvidia", "bf16, fp8, nvfp4"),
        ("Qwen3.6-35B-A3B", "nvidia", "bf16, fp8, nvfp4"),
        ("Qwen3.6-35B-A3B", "block", "bf16, fp8-block"),
        ("Qwen3.6-27B", "gptq", "bf16, int4-g128"),
        ("Qwen3.6-27B", "awq", "bf16, int4-g128"),
    ],
)
def test_popular_quantisations_bind_as_stored(test_data, tmp_path, model, layout, formats):
    source = original = test_data / "data/checkpoints" / model
    if layout == "nvidia":
        source = original.with_name(f"nvidia--{model}-NVFP4")
        layers = json.loads((source / "hf_quant_config.json").read_text())["quantization"]["quantized_layers"]
        tensors = quantised_list(original, lambda module: layers.get(module, {}).get("quant_algo"))
    else:
        large = ("_proj", "_qkv", "_z", ".experts")
        tensors = quantised_list(original, lambda module: module.endswith(large) and layout)
    assert layout != "block" or len(tensors) == 64196  # as in Qwen/Qwen3.6-35B-A3B-FP8
    plan = plan_for(Card.nominal(48 << 30), write_hollow(tmp_path / "model", source, tensors), spec="mtp")
    assert plan.plugins["weight formats"] == formats
    assert plan.fits


def noting(construct, names):
    return lambda self, name, stored: names.add(name) or construct(self, name, stored)
