"""Each suite fails for a fault that is planted in a plugin which passes it."""

import contextlib
import copy
import inspect
import types

import attrs
import numpy as np
import pytest

import ninfer_example
from ninfer import testing
from ninfer.errors import OptionError
from ninfer.plan.choice import conversion_of
from ninfer.plugin import FormatSwitch, KvCodec, Option, UniformScheme
from ninfer.registry import Registry
from ninfer.testing import toy
from ninfer.testing.devices import open_test_device, require
from ninfer_artifact.writer import ArtifactWriter
from ninfer_example.bigram import BigramDrafter, BigramProposer
from ninfer_example.mid4 import Mid4
from ninfer_example.span8 import Span8Rows
from ninfer_llama.template import LlamaTemplate

SPAN8 = KvCodec("span8", Span8Rows(), Span8Rows())


@pytest.fixture
def check(tmp_path_factory):
    """Runs one test of a suite as pytest would. `given` are its other fixtures."""

    def run(test, subject, kind="cpu", model=toy.NAME, plugin=ninfer_example, **given):
        suite = getattr(testing, test.__qualname__.split(".")[0])()
        suite.plugin = plugin
        with contextlib.closing(open_test_device(require(kind))) as device:
            given |= {"subject": subject, "kind": kind, "device": device, "engine_keywords": {"model": model}}
            given["tmp_path"] = tmp_path_factory.mktemp("check")
            test(suite, **{name: given[name] for name in list(inspect.signature(test).parameters)[1:]})

    return run


@pytest.fixture
def misspell(tmp_path):
    """A program whose source has one piece of text replaced."""

    def edit(program, right, wrong):
        source = program.path.read_text()
        assert source.count(right) == 1
        (tmp_path / program.path.name).write_text(source.replace(right, wrong))
        return attrs.evolve(program, path=tmp_path / program.path.name)

    return edit


def changed(sound, **attributes):
    faulty = copy.copy(sound)
    vars(faulty).update(attributes)
    return faulty


@pytest.mark.parametrize(
    ("test", "kind", "right", "wrong"),
    [
        ("products_match_float64", "emulator", "second_of(scales)", "first_of(scales)"),
        ("a_device_quantises_to_the_bytes_of_the_definition", "emulator", "warp_max<4>", "warp_max<2>"),
        ("stored_planes_that_hold_nan_are_refused", "emulator", "return fabsf", "return true || fabsf"),
        ("a_device_holds_the_weights_of_the_definition", "native", "2 * byte + vector", "2 * byte + 1 - vector"),
    ],
)
def test_a_formats_fragment(check, misspell, test, kind, right, wrong):
    test, field = getattr(testing.WeightFormatSuite, f"test_{test}"), "c_fragment" if kind == "native" else "fragment"
    check(test, Mid4(), kind)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        check(test, changed(Mid4(), **{field: misspell(getattr(Mid4, field), right, wrong)}), kind)


def test_a_record_of_the_wrong_size_is_caught_before_it_overruns(check):
    with pytest.raises(AssertionError, match=r"1088.*1024"):
        check(testing.WeightFormatSuite.test_products_match_float64, changed(Mid4(), record_bytes=1024), "emulator")


def test_a_scheme_that_names_a_missing_format(check):
    check(testing.WeightSchemeSuite.test_any_placement_gets_an_installed_format, UniformScheme("s", "mid4"))
    with pytest.raises(AssertionError, match="mid5"):
        check(testing.WeightSchemeSuite.test_any_placement_gets_an_installed_format, UniformScheme("s", "mid5"))


@pytest.mark.parametrize(
    ("test", "kind", "right", "wrong"),
    [
        ("attention_matches_float64_on_the_cached_rows", "emulator", "pair(2), pair(3)", "pair(3), pair(2)"),
        ("a_device_writes_the_bytes_of_the_definition", "native", "lrintf", "(int)"),
    ],
)
def test_a_codecs_fragment(check, misspell, monkeypatch, test, kind, right, wrong):
    monkeypatch.setattr(testing.KvCodecSuite, "head_dims", [64])
    test, field = getattr(testing.KvCodecSuite, f"test_{test}"), "c_fragment" if kind == "native" else "fragment"
    check(test, SPAN8, kind)
    faulty = misspell(getattr(SPAN8.values, field)(64), right, wrong)
    with pytest.raises(AssertionError):
        check(test, attrs.evolve(SPAN8, values=changed(SPAN8.values, **{field: lambda head_dim: faulty})), kind)


def test_a_rotation_that_is_not_its_own_inverse(check):
    faulty = attrs.evolve(SPAN8, keys=changed(SPAN8.keys, rotate=lambda rows: np.roll(rows, 1, axis=-1)))
    with pytest.raises(AssertionError):
        check(testing.KvCodecSuite.test_the_rotation_is_orthogonal_and_its_own_inverse, faulty)


def test_a_drafters_kernel_that_learns_nothing(check, misspell, monkeypatch):
    test = testing.ProposerSuite.test_the_output_is_unchanged_and_the_drafts_are_those_of_the_definition
    monkeypatch.setattr(BigramDrafter, "kernels", misspell(BigramDrafter.kernels, "span.start + span.count", "0"))
    with pytest.raises(AssertionError, match="drafts differently"):
        check(test, BigramProposer(), "emulator")


def test_a_drafter_that_keeps_the_last_requests_state(check, monkeypatch):
    monkeypatch.setattr(BigramDrafter, "admit", lambda self, slot, prepared: None)
    with pytest.raises(AssertionError):
        check(testing.ProposerSuite.test_a_slot_forgets_its_last_request, BigramProposer())


def test_a_model_with_memory_that_it_does_not_declare(check, monkeypatch):
    def build(self, weights, memory):
        model = toy.Toy(weights, memory)
        memory.paged[0] = memory.device.allocate("test", (memory.pages, 1), np.uint8)  # in place of its KV cache
        return model

    test = testing.ArchitectureSuite.test_a_sequence_is_all_in_the_memory_that_it_declares
    check(test, toy.ToyArchitecture())
    monkeypatch.setattr(toy.ToyArchitecture, "build", build)
    with pytest.raises(AssertionError, match="not equal"):
        check(test, toy.ToyArchitecture())


def test_a_template_that_drops_the_system_message(check, small_llama):
    def render(jinja, conversation, settings):
        return jinja.render(attrs.evolve(conversation, messages=conversation.messages[1:]))

    faulty = changed(LlamaTemplate(), render=render)
    with pytest.raises(AssertionError, match="-1 >= 0"):
        check(testing.TemplateSuite.test_every_turn_reaches_the_prompt_in_order, faulty, model=small_llama)


def test_a_loader_that_reads_from_the_first_row(check, small_llama):
    def open_wrongly(location):
        name, tensor = next(iter(Registry().loaders["hf-checkpoint"].open(location).tensors.items()))
        faulty = types.SimpleNamespace(shape=tensor.shape, format="bf16", read=lambda a, b: tensor.read(0, b - a))
        return types.SimpleNamespace(tensors={name: faulty})

    loader = types.SimpleNamespace(open=open_wrongly)
    with pytest.raises(AssertionError):
        check(testing.LoaderSuite.test_any_rows_of_a_tensor_can_be_read, loader, location=str(small_llama))


def test_a_writer_that_removes_the_old_file_first(check, small_llama):
    class Hasty(ArtifactWriter):
        def write(self, conversion, path, progress):
            path.unlink()
            super().write(conversion, path, progress)

    test = testing.WriterSuite.test_an_interruption_leaves_only_the_old_file
    with pytest.raises(AssertionError, match="old"):
        check(test, Hasty(), conversion=conversion_of(Registry(), small_llama))


def test_options_that_cannot_work(check):
    with pytest.raises(OptionError, match="--depth takes"):
        check(testing.OptionSuite.test_its_default_is_a_value_that_it_takes, Option("depth", int, 0, "?", minimum=1))
    with pytest.raises(AssertionError, match="mid5"):
        switch = FormatSwitch(name="small_head", help="?", role="head", format="mid5")
        check(testing.OptionSuite.test_what_it_names_exists, switch)
