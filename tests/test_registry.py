"""A faulty package is reported by name and stops nothing else. The packages are found through real entry points."""

import json
import os
import subprocess
import sys

import pytest

import ninfer
from ninfer.errors import NinferError, OptionError
from ninfer.plugin import UniformScheme, hookimpl
from ninfer.registry import Registry

HEADER = "from ninfer.plugin import *\n"
SCHEME = "@hookimpl\ndef ninfer_weight_schemes(): return [UniformScheme({!r}, 'q8')]\n"
OPTIONS = "@hookimpl\ndef ninfer_options(): return [{}]\n"
OPTION = OPTIONS.format("Option({!r}, int, 0, 'help')")

# Each of these also offers a sound scheme of its own name, which must go with it.
FAULTS = {
    "missing": ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
    "syntax": ("def", "SyntaxError"),
    "exits": ("raise SystemExit(3)", "SystemExit: 3"),
    "newer": ("NINFER_API = 2", "it is written for version 2 of the plugin API, and this is version 1"),
    "misspelt": ("@hookimpl\ndef ninfer_codecs(): pass", "it implements ninfer_codecs, and there is no such hook"),
    "arguments": ("@hookimpl\ndef ninfer_loaders(path): pass", "'path'"),
    "raises": ("@hookimpl\ndef ninfer_loaders(): raise OSError('two\\nlines')", "OSError: two lines"),
    "nameless": ("@hookimpl\ndef ninfer_loaders(): return [3]", "ninfer_loaders gives 3"),
    "built_in": (
        "@hookimpl\ndef ninfer_kv_codecs(): return [KvCodec('int8', None, None)]",
        "it offers the KV codec 'int8', and so does the plugin kv_codecs of ninfer ",
    ),
    "second": (OPTION.format("depth"), "the option 'depth', and so does the plugin plugin of good 1.0"),
    "engine_flag": (OPTION.format("max_context"), "--max-context, which is one of ninfer's own"),
    "server_flag": (OPTION.format("port"), "--port, which is one of ninfer's own"),
    "dashed_flag": (OPTION.format("max-context"), "--max-context, which is one of ninfer's own"),
    "help_flag": (OPTION.format("help"), "--help, which is one of ninfer's own"),
    "negated_flag": (OPTIONS.format("Option('cuda_graph', bool, True, '')"), "--no-cuda-graph, which is one of"),
    "one_flag_twice": (
        OPTIONS.format("Option('fast', bool, True, ''), Option('no_fast', bool, False, '')"),
        "it offers --no-fast, and so does the plugin plugin of one_flag_twice 1.0",
    ),
    "bad_default": (OPTIONS.format("Option('tries', int, 0, '', minimum=1)"), "own default: --tries takes"),
    "a_class": ("@hookimpl\ndef ninfer_loaders(): return [Preset]", "which is a class and not an instance"),
    "incomplete": (
        "@hookimpl\ndef ninfer_proposers(): return [UniformScheme('p', 'q8')]",
        "which lacks Proposer's drafts, offered_by, build",
    ),
    "wrong_hook": ("@hookimpl\ndef ninfer_kv_codecs(): return [UniformScheme('p', 'q8')]", "which is no KvCodec"),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """All those packages and a sound one, installed. Their entry points all have one name."""
    folder = tmp_path_factory.mktemp("site")
    for name, source in {"good": OPTION.format("depth"), **{name: each[0] for name, each in FAULTS.items()}}.items():
        (folder / f"plugin_{name}.py").write_text(HEADER + SCHEME.format(name) + source + "\n")
        (info := folder / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[ninfer]\nplugin = plugin_{name}\n")
    return folder


def run(site, *argv):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "ninfer", *map(str, argv)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


def test_each_fault_is_listed_with_its_package(site):
    rows = json.loads(run(site, "plugins", "--json").stdout)
    problems = {row["package"]: row["problem"] for row in rows if row["kind"] == "left out"}
    assert problems.keys() == {f"{name} 1.0" for name in FAULTS}
    for name, (_, problem) in FAULTS.items():
        assert problem in problems[f"{name} 1.0"]
    schemes = {row["name"] for row in rows if row["kind"] == "weight scheme"}
    assert {"good", "q4"} <= schemes and not schemes & FAULTS.keys()


def test_the_others_still_generate(site, small_llama):
    done = run(site, small_llama, "--device=cpu", "--weights=good", "--depth=2", "--prompt=Hi", "--max-new=2")
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert done.stderr.count("warning: the plugin plugin of ") == len(FAULTS)


def test_python_is_warned_and_a_missing_name_points_at_the_package(site, small_llama, monkeypatch, caplog):
    monkeypatch.syspath_prepend(site)
    with pytest.raises(OptionError, match=r"unknown weight scheme 'newer'.*newer 1\.0.* was left out"):
        ninfer.Engine(small_llama, weights="newer")
    assert "of newer 1.0 is left out: it is written for version 2" in caplog.text


def test_a_fault_in_a_plugin_that_is_passed_in_is_raised():
    class Clashing:
        @hookimpl
        def ninfer_weight_schemes(self):
            return [UniformScheme("q4", "q8")]

    with pytest.raises(NinferError, match="weight scheme 'q4'"):
        Registry([Clashing()])


def test_a_hook_of_a_later_release_may_be_marked_optional():
    class Ahead:
        @hookimpl(optionalhook=True)
        def ninfer_samplers(self):
            raise AssertionError

        @hookimpl
        def ninfer_weight_schemes(self):
            return [UniformScheme("ahead", "q8")]

    assert Registry([Ahead()]).weight_schemes["ahead"].format == "q8"
