"""A plugin's ops, which only its models can call. Both devices are fed the same tokens, whatever they would sample."""

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from ninfer.check.case import Choices, Results, Target, Values
from ninfer.check.inputs import read
from ninfer.devices.device import Device
from ninfer.engine.passes import chunk_of
from ninfer.engine.runner import Runner
from ninfer.engine.scheduler import pages_for
from ninfer.hookspecs import hookimpl
from ninfer.messages import Clip, Job, Media, Picture
from ninfer.modeling.build import Resident
from ninfer.modeling.preset import Preset
from ninfer.modeling.test_model import Specimen
from ninfer.ops.verify.op import BASE_WIDTH
from ninfer.options import Options
from ninfer.plan import resolve
from ninfer.registry import Registry
from ninfer.weights.activation_formats import NarrowFormat

_SLOTS, _CONTEXT, _CHUNK = 2, 384, 128
_PROMPT = 150  # a whole chunk and a short one
_ROUNDS = 8  # even at the widest, they repeat less than the whole prompt
_PICTURE = 3, 4  # rows and columns of tokens
_TOLERANCE = 0.05  # a GPU rounds activations to bfloat16 in every layer
# With 8 bits, and with 4: that rounding tips some activations to the next code. Loading holds the matmul itself closer.
_NARROW_TOLERANCES = 0.25, 0.7
_DRAFT_TOLERANCE = 0.3  # a near tie changes a draft, and those after it


@attrs.frozen
class ModelCase:
    specimen: Specimen
    _registry: Registry  # which has the specimens' checkpoints
    narrow: NarrowFormat | None = None  # of its long prefills

    @property
    def name(self) -> str:
        return f"model {self.specimen.name}" + (f", {self.narrow.name} prefill" if self.narrow else "")

    def rehearse(self, target: Target) -> None:
        return None

    def run(self, target: Target, device: Device) -> Results:
        runner = self._load(target, device)
        resident, results = runner.resident, {}
        texts = np.random.default_rng(0).integers(resident.token_limit, size=(_SLOTS, _PROMPT)).tolist()
        losses = runner.losses(texts[0][:_CHUNK], 1)
        media = _media(resident)
        for slot, text in enumerate(texts):
            job = Job(prompt=tuple(text), media=media)
            pages = pages_for(_CONTEXT)
            runner.map_pages(slot, range(slot * pages, (slot + 1) * pages)[::-1], 0)
            runner.admit(slot, job, _CONTEXT, [drafter.prepare(job.prompt) for drafter in resident.drafters])
        results["long chunk"] = _hidden(resident, 0, _CHUNK)
        results["short chunk"] = _hidden(resident, _CHUNK, _PROMPT - 1 - _CHUNK)
        if resident.media:
            pieces = resident.media.encoder.encode(chunk_of(resident, 0, 0, _CHUNK), media[0].payload.clip.pixels)
            results["picture"] = np.concatenate([device.download(piece) for piece in pieces])
        for slot in range(_SLOTS):
            runner.prefill(slot, 0, _CHUNK, media)
            runner.prefill(slot, _CHUNK, _PROMPT - 1 - _CHUNK, media)
        results["rounds"], drafts, length, width = _rounds(runner, texts)
        runner.fold(0, length - 1, width)
        runner.resume(0, length, texts[0][:8], _CONTEXT)
        results["chunk after rounds"] = _hidden(resident, length - 1, 8)

        tolerance = _NARROW_TOLERANCES[self.narrow.grouped] if self.narrow else _TOLERANCE
        compared: Results = {name: Values(rows, tolerance, self.specimen.near_ties) for name, rows in results.items()}
        compared["losses"] = Values(losses[:, None], tolerance / 2, self.specimen.near_ties)
        return compared | ({"drafts": Choices(drafts, _DRAFT_TOLERANCE)} if resident.drafters else {})

    def _load(self, target: Target, device: Device) -> Runner:
        specimen, registry = self.specimen, self._registry
        keywords = {
            "device": 0 if target.card else "cpu" if target.compiler else "numpy",
            "random_weights": True,
            "max_concurrency": _SLOTS,
            "max_context": _CONTEXT,
            "kv_capacity": _SLOTS * _CONTEXT,
            "prefill_chunk": _CHUNK,
            **({"draft_model": _drafter_of(specimen)} if specimen.drafter_config else {}),
            **specimen.options,
        }
        if self.narrow:
            keywords["prefill_activations"] = self.narrow.name
            keywords["weights"] = self.narrow.name if self.narrow.grouped else None  # it takes only weights of its kind
        model = specimen.config if isinstance(specimen.config, str) else specimen.name
        options = Options.from_keywords(model, keywords, registry.options)
        return resolve(options, target.card, registry, scoring=True).load(device, None)


def model_cases(
    specimens: Sequence[Specimen], narrow_formats: Sequence[NarrowFormat], plugins: Sequence[object] = ()
) -> list[ModelCase]:
    """A specimen is left out if the one whose model it shares is missing. `plugins` are as a Registry takes them."""
    own = {each.name: each for each in specimens if not isinstance(each.config, str)}
    specimens = [each for each in specimens if not isinstance(each.config, str) or each.config in own]

    class Checkpoints:
        @hookimpl
        def ninfer_loaders(self) -> list[Preset]:
            configs = {each.name: each.config for each in specimens}
            drafters = {_drafter_of(each): each.drafter_config for each in specimens}
            return [Preset(name, each) for name, each in {**configs, **drafters}.items() if isinstance(each, Mapping)]

    registry = Registry([*plugins, Checkpoints()])
    steady = [each for each in own.values() if not each.near_ties]
    return [
        *(ModelCase(specimen, registry) for specimen in specimens),
        *(ModelCase(specimen, registry, narrow) for specimen in steady for narrow in narrow_formats),
    ]


def _drafter_of(specimen: Specimen) -> str:
    return f"{specimen.name}-drafter"


def _hidden(resident: Resident, start: int, count: int) -> np.ndarray:
    return resident.device.download(resident.model.forward(chunk_of(resident, 0, start, count), {}))


def _media(resident: Resident) -> tuple[Media, ...]:
    if not resident.media:
        return ()
    shape = 1, *_PICTURE, resident.media.encoder.sample().shape[-1]
    clip = Clip(b"noise", np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8))
    return (Media(_CHUNK - 4, math.prod(_PICTURE), clip.digest, Picture(clip, 0)),)


def _rounds(runner: Runner, texts: list[list[int]]) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Rounds of the narrowest and the widest kind in turn, whose output repeats the prompt so that it can be copied.

    Returns the logits, the drafts, the sequences' length and the last round's width.
    """
    most_drafts = min(max(runner.resident.drafters.values(), default=0), BASE_WIDTH - 1)  # on any card
    length, logits, drafts = _PROMPT, [], []
    for index in range(_ROUNDS):
        shape = runner.round_for([index % 2 * most_drafts] * _SLOTS)
        width = shape.batch.width
        for slot, text in enumerate(texts):
            runner.resume(slot, length, text[length - _PROMPT :][:width], _CONTEXT)
        started = runner.start_round(shape, list(range(_SLOTS)))
        logits.append(read(runner.resident.device, shape.logits, "head"))
        reports = runner.end_round(shape, started, ranked=False)().reports
        offered = np.arange(most_drafts) < reports["drafted"][:, None]
        drafts.append(np.where(offered, reports["drafts"][:, :most_drafts], -1))
        length += width
    return np.concatenate(logits), np.concatenate(drafts), length, width
