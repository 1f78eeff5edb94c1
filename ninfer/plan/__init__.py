"""Memory planning: resolves the options into a frozen plan of the chosen plugins and every allocation."""

import logging
import math
from types import MappingProxyType

import attrs

from ninfer.devices.card import Card
from ninfer.devices.discovery import find_c_compiler, find_gpu
from ninfer.engine.cache.budget import ram_pages
from ninfer.engine.cache.opening import CacheSetup
from ninfer.ops.slots import PAGE_TOKENS
from ninfer.options import Options
from ninfer.plan.choice import choose
from ninfer.plan.footprint import DRIVER, dry_run
from ninfer.plan.residency import PREFILL_ACTIVATIONS, UNUSED_DRAFTER, ResidencyPlan
from ninfer.plan.savings import FitReport, MemorySaving, alternatives
from ninfer.plan.sizing import fit_memory, grown_width
from ninfer.registry import Registry
from ninfer.system import free_host_bytes, physical_cores

__all__ = [
    "DRIVER",
    "FitReport",
    "MemorySaving",
    "ResidencyPlan",
    "find_card",
    "resolve",
]

log = logging.getLogger("ninfer")

# Weights are dequantised once for each chunk, so the longer one is faster. It takes the 27B half a GiB more workspace.
# The card's size decides and not what is free, because a prompt's chunk boundaries can change its tokens at a near tie.
_PREFILL_CHUNK, _ROOMY_PREFILL_CHUNK, _ROOMY_BYTES = 2048, 4096, 40 << 30
# The CPU's kernels give the same bits for any chunks, and longer ones would only take memory and delay other requests.
_NATIVE_PREFILL_CHUNK = 256


def find_card(options: Options) -> Card | None:
    """Returns the GPU to run on, or None for the CPU."""
    card = None if isinstance(options.device, str) else find_gpu(options.device)
    return card.portable() if card and options.portable_kernels else card


def resolve(options: Options, card: Card | None, registry: Registry, *, scoring: bool = False) -> ResidencyPlan:
    """Makes the plan by a dry run of the engine, which records allocations. It reads only headers, and needs no GPU.

    With `scoring`, the plan also has the kernels and the workspace of `ModelRunner.losses`.
    """
    free_bytes = card.memory_bytes if card else free_host_bytes()
    cap = options.max_gpu_mib << 20 if card and options.max_gpu_mib else math.inf
    memory_bytes = int(min(free_bytes, cap))
    compiler = None if card or options.device == "numpy" else find_c_compiler(options.portable_kernels)
    is_roomy = card and min(card.installed_bytes, cap) > _ROOMY_BYTES
    chunk = options.prefill_chunk or (_ROOMY_PREFILL_CHUNK if is_roomy else _PREFILL_CHUNK)
    options = attrs.evolve(options, prefill_chunk=min(chunk, _NATIVE_PREFILL_CHUNK) if compiler else chunk)
    if compiler:
        options = attrs.evolve(options, threads=options.threads or physical_cores())
    model_spec = attrs.evolve(choose(options, registry), native=bool(compiler), scoring=scoring)
    grown = attrs.evolve(model_spec, grown_width=grown_width(model_spec, card))
    asked = dry_run(grown, card)
    if asked.total_bytes > memory_bytes and grown.most_drafts != model_spec.most_drafts:
        asked = dry_run(model_spec, card)  # wider rounds must not cost the context that was asked for
    footprint = fit_memory(asked, memory_bytes, free_bytes)
    model_spec, weights = footprint.model_spec, footprint.loaded_model.weights
    lowered = isinstance(options.max_context, int) and model_spec.max_context < options.max_context
    if lowered and footprint.total_bytes <= memory_bytes:
        log.warning(
            "--max-context %d does not fit, so it is lowered to %d", options.max_context, model_spec.max_context
        )

    plugins = {
        "architecture": model_spec.architecture.name,
        "weight formats": ", ".join(sorted(weights.formats_used)),
        "KV codec": options.kv_dtype,
    }
    if weights.prefill_activations:
        plugins[PREFILL_ACTIVATIONS] = weights.prefill_activations
    if not card:
        plugins["kernels"] = f"{compiler.target}, --threads {options.threads}" if compiler else "NumPy"
    if model_spec.proposers:
        drafts = zip(model_spec.proposers, model_spec.most_drafts, strict=True)
        plugins["drafters"] = ", ".join(f"{each.name} ({most} drafts)" for (each, _), most in drafts)
    elif offered := [each.name for each in registry.proposers if each.offered_by(weights)]:
        plugins[UNUSED_DRAFTER] = offered[0]
    taken = footprint.device.host_bytes if card else footprint.total_bytes
    cache = CacheSetup(model_spec, ram_pages(options, footprint.loaded_model.memory, free_host_bytes() - taken))
    named = model_spec.checkpoint.config.get("model_name")
    return ResidencyPlan(
        options=options,
        card=card,
        c_compiler=compiler,
        memory_bytes=memory_bytes,
        model_name=named if isinstance(named, str) and named else model_spec.info.name,
        max_context=model_spec.max_context,
        kv_capacity=model_spec.pages * PAGE_TOKENS,
        plugins=MappingProxyType(plugins),
        allocations=MappingProxyType(footprint.allocations),
        host_bytes=footprint.device.host_bytes,
        paused_bytes=footprint.paused_bytes,
        host_context_bytes=cache.ram_pages * footprint.page_bytes,
        model_spec=model_spec,
        cache=cache,
        alternatives=tuple(alternatives(model_spec, registry)),
        scratch_bytes=footprint.device.scratch_bytes,
        programs=tuple(footprint.device.programs),
    )
