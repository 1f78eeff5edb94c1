"""The scripts in benchmarks/, at small sizes."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import attrs
import chart
import floors
import pytest
import targets

from ninfer.bench import kernels, matmul_rate, session
from ninfer.devices.card import Card
from ninfer.engine.runner import ModelRunner
from ninfer.plan import launch
from ninfer.plan.footprint import dry_run
from ninfer.testing.devices import card_of, open_test_device, require

FOLDER = Path(__file__).parents[1] / "benchmarks"
TABLE = """
engines = {{ good = "{model} --spec ngram", bad = "{model} --weights q3", plain = "{model}" }}
attention_width = {{ "{model}" = 384 }}
[rows]
a = {{ title = "A", engine = "plain", decode = {{ context = 9, tokens = 3 }}, figure = "round_ms", target = 1e9 }}
b = {{ title = "B", engine = "bad", prefill = 9, figure = "ms", target = 1 }}
c = {{ title = "C & D", engine = "plain", prefill = 9, figure = "tokens_per_second", target = 1e9 }}
d = {{ title = "D", engine = "good", prefill = 9, figure = "ms", target = 1e9 }}
"""


@pytest.fixture
def table(tmp_path, small_llama):
    (tmp_path / "table.toml").write_text(TABLE.format(model=small_llama))
    return tmp_path / "table.toml"


def test_a_failed_row_loses_no_other(table, tmp_path):
    flags = "--table", table, "--json", tmp_path / "out.json", "--flags=--device numpy", "--repeats", "1"
    done = subprocess.run([sys.executable, FOLDER / "targets.py", *flags], capture_output=True, text=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["name"], row.get("met")) for row in rows] == [("a", True), ("c", False), ("b", None), ("d", True)]
    assert "unknown weight scheme 'q3'" in rows[2]["error"]
    assert (done.returncode, done.stdout.count("MISSED"), done.stdout.count("FAILED")) == (1, 1, 1)


@pytest.mark.parametrize("script", sorted(FOLDER.glob("time_*.py")), ids=lambda path: path.stem)
def test_a_timing_script_finds_its_imports_without_pytest(script, tmp_path):
    if "import torch" in script.read_text():
        pytest.importorskip("torch")
    code = f"import sys; sys.path.insert(0, {str(FOLDER)!r}); import {script.stem}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_missing_pytorch_is_named_before_any_row_is_timed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit):
        targets.main(["--torch"])
    assert "--torch needs PyTorch" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["emulator", "cuda"], indirect=True)
def test_rows_on_a_card_have_floors_and_kernels_and_make_a_chart(kind, table, monkeypatch):
    if require(kind) == "emulator":
        monkeypatch.setattr(session, "find_card", lambda options: attrs.evolve(card_of(kind), memory_bytes=1 << 30))
        monkeypatch.setattr(launch, "open_device", lambda plan: open_test_device(kind))
        monkeypatch.setattr(session, "read_bandwidth", lambda device, nbytes: 1e12)
        monkeypatch.setattr(matmul_rate, "SIZE", 32)
        monkeypatch.setattr(kernels, "_STALL_STEPS", 100)
    settings = targets.parse(["a", "c", "--table", str(table), "--repeats", "1", "--kernels"])
    first, second, of_round, of_chunk, _ = (content for _, content in targets.measure(settings, settings.rows))
    assert first["floor"] > 0 and second["floor"] > 0
    assert "unpack.cu:embed head 288 x 192" in [each["name"] for each in of_chunk["kernels"]]
    assert sum(each["calls"] for each in of_round["kernels"] if "mlp.down" in each["name"]) == 2

    rows = [settings.table["rows"]["a"] | first, settings.table["rows"]["c"] | second | {"value": 1, "floor": 4}]
    *_, track, filled = ElementTree.fromstring(chart.draw(rows)).findall("{*}rect")
    assert float(filled.get("width")) == float(track.get("width")) / 4


def test_the_floors_of_a_real_model_match_a_count_by_hand(monkeypatch):
    monkeypatch.setattr(session, "find_card", lambda options: Card.nominal(80 << 30))
    settings = targets.parse([])
    plan = targets.plan_engine(settings, "dense", ["decode"])
    loaded_model = dry_run(plan.model_spec, plan.card).loaded_model
    rates = {"read_bytes_per_second": 1e12, "matmul_flops_per_second": 1e15}

    mlp, delta_net, attention = 3 * 17408, 16384 + 96 + 6144, 14336 + 6144
    per_token = 2 * 5120 * (64 * mlp + 48 * delta_net + 16 * attention)
    pairs, width = 7680 * 7681 / 2, settings.table["attention_width"]["qwen3.8-27b"]
    expected = 7680 * per_token / 2e15 + pairs * 16 * 24 * 256 * 4 / 1e15
    assert floors.prefill_seconds(loaded_model, 7680, width, rates, 2e15) == pytest.approx(expected)

    kv_bytes, state_bytes = 16 * 4 * 2 * (256 + 8), 48 * 4 * (48 * 128 * 128 + 4 * 10240)
    expected = (loaded_model.round_bytes + 100_000 * kv_bytes + state_bytes) / 1e12
    assert floors.round_seconds(ModelRunner(loaded_model, plan.options), 1, 0, 100_000, rates) == pytest.approx(
        expected
    )
