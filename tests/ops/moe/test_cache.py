"""Experts in RAM give the bits of experts on the GPU, whatever the cache holds and however it changes."""

import contextlib
import types

import attrs
import numpy as np
import pytest

from ninfer.check.inputs import normal, on_device, weights_for
from ninfer.messages import ExpertTraffic
from ninfer.modeling.binder import NamedTensor, Weights
from ninfer.ops.moe.offload.cache import ExpertCache
from ninfer.ops.moe.op import expert_mlps
from ninfer.registry import Registry
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import open_test_device, require

EXPERTS, PER_TOKEN, FEATURES, WIDTH = 12, 2, 64, 32
FORMATS = Registry().weight_formats
# Gate, up and down of each layer. The sizes differ by layer, fp8 has row scales, and the last layer is a drafter's.
LAYERS = [("q5", "q5", "q5")] * 3 + [("q5", "fp8", "q5"), ("q5", "q5", "q5")]


@pytest.fixture(params=["emulator", "cuda", "cuda_portable"])
def gpu(request, monkeypatch, tmp_path):
    monkeypatch.setattr("ninfer.ops.moe.offload.counts.cache_folder", lambda kind: tmp_path)
    with contextlib.closing(open_test_device(require(request.param))) as device:
        yield device


class Model:
    def __init__(self, device, per_layer=None, name=None):
        self.device, self.layers = device, []
        self.cache = None if per_layer is None else ExpertCache(device, per_layer, name)
        checkpoint = types.SimpleNamespace(tensors={}, config={})
        weights = Weights(
            device=device, checkpoint=checkpoint, architecture="any", find_format=FORMATS.__getitem__, scheme=None,
            random=False, expert_cache=self.cache,
        )  # fmt: skip
        shapes = [(EXPERTS * WIDTH, FEATURES)] * 2 + [(EXPERTS * FEATURES, WIDTH)]
        for index, names in enumerate(LAYERS):
            roles = dict(zip(("experts.gate", "experts.up", "experts.down"), names, strict=True))
            binder = attrs.evolve(weights, role_formats=roles, in_drafter=index == len(LAYERS) - 1)
            stored = [weights_for(FORMATS[names[part]], 3 * index + part, *shapes[part]) for part in range(3)]
            self.layers.append(binder.experts(*(NamedTensor("w", each) for each in stored), EXPERTS, PER_TOKEN))
        if self.cache:
            self.cache.allocate()
        weights.load(lambda done, total: None)
        if self.cache:
            self.cache.start()

    def layer(self, index, choices, prefill=False, padded=False):
        device, tokens = self.device, len(choices)
        batch = attrs.evolve(make_batch(device, [(0, 0, tokens)], tokens, prefill=prefill), padded=padded)
        x = on_device(device, normal(tokens, tokens, FEATURES).astype(device.activation_dtype))
        out = device.allocate("test", (tokens, PER_TOKEN, FEATURES), np.float32)
        routing = on_device(device, np.ones(choices.shape, np.float32))
        expert_mlps(batch, x, on_device(device, choices.astype(np.int32)), routing, self.layers[index], out)
        return device.download(out)

    def round(self, routes):
        """`routes` is [layers, tokens, PER_TOKEN]."""
        outputs = [self.layer(index, choices) for index, choices in enumerate(routes)]
        self.traffic = self.cache.after_round()() if self.cache else None
        return outputs

    def chunk(self, routes, neighbour):
        """Runs a long chunk, with a neighbour's round before its stream opens, and one in the middle."""
        with self.cache.streaming() if self.cache else contextlib.nullcontext():
            outputs = self.round((neighbour + 1) % EXPERTS)
            outputs += [self.layer(index, routes[index], prefill=True) for index in (0, 1)]
            outputs += self.round(neighbour)
            return outputs + [self.layer(index, routes[index], prefill=True) for index in (2, 3, 4)]


def routes(rng, tokens, among=range(EXPERTS)):
    return np.array(among)[rng.random((len(LAYERS), tokens, len(among))).argsort()[..., :PER_TOKEN]]


def history(model):
    rng, outputs = np.random.default_rng(0), []
    for number in range(11):
        outputs += model.round(routes(rng, 1 + (number % 4 == 1)))
        if number == 9:
            outputs += model.chunk(routes(rng, 70), routes(rng, 2))
    outputs.append(model.layer(3, routes(rng, 70)[0], prefill=True, padded=True))
    return np.concatenate(outputs)


def test_no_bit_depends_on_where_an_expert_lies(gpu, monkeypatch, caplog):
    expected = history(Model(gpu))
    assert np.isfinite(expected).all() and expected.any(axis=2).all()
    for per_layer in (0, 8):
        model = Model(gpu, per_layer)
        np.testing.assert_array_equal(history(model), expected)
        assert model.cache.traffic.hit_rate == pytest.approx(per_layer / EXPERTS, abs=0.2 * bool(per_layer))

    def pin_two_layers(nbytes, allocate=gpu.copier.allocate, left=[2]):  # noqa: B006
        left[0] -= 1
        if left[0] < 0:
            raise MemoryError
        return allocate(nbytes)

    monkeypatch.setattr(gpu.copier, "allocate", pin_two_layers)
    model, launch = Model(gpu, 7), gpu.launch
    model.cache.warn_if_unpinned(lambda: None)
    assert "could not be pinned" in caplog.text and "GB/s" in caplog.text

    def reading_no_ram(program, kernel, grid, threads, *arguments, **keywords):
        assert kernel != "fetch_experts"
        if "expert_linear" in kernel:
            addresses, memory = gpu.download(arguments[2]), model.cache._memory
            assert ((addresses[addresses > 0] - memory.address) < memory.nbytes).all()
        launch(program, kernel, grid, threads, *arguments, **keywords)

    monkeypatch.setattr(gpu, "launch", reading_no_ram)
    np.testing.assert_array_equal(history(model), expected)
    assert model.cache.traffic.hit_rate > 0.2


def test_the_cache_follows_the_routing_and_remembers_it(gpu):
    model, rng, late = Model(gpu, 4, "a/model"), np.random.default_rng(1), [10, 11]
    sizes = sum(layer.expert_bytes for layer in model.cache.layers)
    model.round(routes(rng, 2, late))
    assert model.traffic == ExpertTraffic(reads=10, misses=10, round_bytes=2 * sizes)
    model.layer(0, routes(rng, 70)[0], prefill=True, padded=True)  # a prompt admits nothing
    for _ in range(9):
        model.round(routes(rng, 1, late))
        assert model.traffic.hit_rate == 1
    assert model.cache.traffic.prefill_bytes > 0
    model.cache.save()
    for name, hit_rate in (("a/model", 1), ("another/model", 0)):
        restarted = Model(gpu, 4, name)
        restarted.round(routes(rng, 1, late))
        assert restarted.traffic.hit_rate == hit_rate


@pytest.mark.parametrize(("forced", "hit_rate"), [(0.9, 0.9), (0.0, 0.0), ("uniform", 0.5)])
def test_forced_routing_has_the_stated_hit_rate(gpu, forced, hit_rate):
    model = Model(gpu, 6)
    model.cache.force_routing(forced)
    batch, choices = make_batch(gpu, [(0, 0, 1)], 1), on_device(gpu, np.zeros((1, PER_TOKEN), np.int32))
    for _ in range(30):
        for experts in model.layers:
            model.cache.locate(experts, batch, choices)
        model.cache.after_round()()
    assert model.cache.traffic.reads == 30 * len(LAYERS) * PER_TOKEN  # so no token chose an expert twice
    assert model.cache.traffic.hit_rate == pytest.approx(hit_rate, abs=0.07)
