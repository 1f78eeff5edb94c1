"""The engine's measurements, against a model whose passes take a known time."""

import contextlib
import shutil
import subprocess
import time

import numpy as np
import pytest
from support.scripted import ScriptedPlugin, write_checkpoint

from ninfer.bench import sensors
from ninfer.bench.measurements import Decode, Gap, Prefill
from ninfer.bench.session import Session, finish, plan_for
from ninfer.engine.loop import EngineCore
from ninfer.engine.runner import ModelRunner
from ninfer.options import Options
from ninfer.registry import Registry

PASS_MS = 40


def open_session(model, workloads, plugins=(), **options):
    registry = Registry(plugins)
    options = Options.from_keywords(model, {"device": "numpy", "prefill_chunk": 128, **options}, registry.options)
    return contextlib.closing(Session(plan_for(options, workloads, registry)))


def test_known_times_are_found(tmp_path, monkeypatch):
    """A busy machine only adds time, so the bounds from above follow the slowest pass that there was."""
    plugin, workloads = ScriptedPlugin(), [Decode(context=10, tokens=5), Prefill(300), Gap(700)]
    steps, step = [], EngineCore.step

    def timed_step(loop):
        started = time.perf_counter()
        step(loop)
        steps.append(1000 * (time.perf_counter() - started))

    monkeypatch.setattr(EngineCore, "step", timed_step)
    with open_session(write_checkpoint(tmp_path / "scripted"), workloads, [plugin]) as session:
        plugin.script.pass_seconds = PASS_MS / 1000
        decode, prefill, gap = (each.run(session, 3) for each in workloads)
    assert 0.9 * PASS_MS < decode["round_ms"] < max(steps)  # the longest step has a round and a chunk
    assert 4 * PASS_MS < prefill["ms"] < 5 * max(steps)  # three chunks and a round
    assert 1.9 * PASS_MS < gap["ms"] < 3 * max(steps)  # a chunk and a round, and never the whole prompt


@pytest.mark.parametrize(("made_up", "prefilled"), [(False, 2 * 399), (True, 2 * 128)])
def test_repeats_do_not_prefill_again(small_qwen, monkeypatch, made_up, prefilled):
    counts, prefill = [], ModelRunner.prefill
    monkeypatch.setattr(ModelRunner, "prefill", lambda *given: counts.append(given[3]) or prefill(*given))
    decode = Decode(context=400, tokens=18, concurrency=2, made_up_context=made_up)
    with open_session(small_qwen, [decode], random_weights=True) as session:
        decode.run(session, 3)
    assert sum(counts) == prefilled


def test_a_synthetic_context_overwrites_what_its_pages_held(small_qwen):
    with open_session(small_qwen, [Decode(context=400, tokens=4)], random_weights=True) as session:
        for pool in session.loaded_model.memory.paged:
            pool.array[:] = np.uint8(0xFF)  # NaN, as a checkpoint's state may look to attention
        session.runner.skipping = True
        assert finish(session.runtime.submit(session.job(session.prompt(400), 4))).rounds == 3


FAKE_DRIVER = r"""
#include <string.h>
static int card;
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int* device, int index) { *device = index + 4; return index != 1; }
int cuDeviceGetPCIBusId(char* id, int size, int device) { strncpy(id, "0000:2A:00.0", size); return device != 5; }
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { strncpy(text, "580.1", size); return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** to) { *to = &card; return strcmp(id, "0000:2A:00.0"); }
int nvmlDeviceGetEnforcedPowerLimit(void* of, unsigned* to) { *to = 450000; return of != &card; }
int nvmlDeviceGetPowerUsage(void* of, unsigned* to) { *to = 312500; return of != &card; }
int nvmlDeviceGetClockInfo(void* of, int kind, unsigned* to) { *to = kind == 1 ? 1980 : 2619; return of != &card; }
int nvmlDeviceGetTemperature(void* of, int sensor, unsigned* to) { return 3; /* not supported */ }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_sensors_report_what_can_be_read(tmp_path):
    library = str(tmp_path / "driver.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=FAKE_DRIVER, text=True, check=True)

    def read(index, nvml):
        with sensors.Sensors(index, nvml, cuda=library) as found:
            pass
        return {name: value for name, value in found.as_json().items() if value is not None}

    def steady(value):
        return dict.fromkeys(("min", "median", "max"), value)

    assert read(1, library) == {
        "driver": "580.1",
        "power_limit_watts": 450,
        "power_watts": steady(312.5),
        "sm_clock_mhz": steady(1980),
        "memory_clock_mhz": steady(2619),
    }
    assert read(0, library) == {"driver": "580.1"}
    assert read(1, str(tmp_path / "absent.so")) == {}
