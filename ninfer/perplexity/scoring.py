"""Sliding-window perplexity: cuts texts into overlapping windows, scores them, and adds up the results."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ninfer.engine.runner import ModelRunner
from ninfer.errors import GenerationError
from ninfer.perplexity.corpus import Stream

_LARGEST_EXPONENT = 709  # exp() of more overflows a float


@attrs.frozen
class Window:
    """The model reads a stream's tokens from `input_begin`, and those from `target_begin` to `end` are scored."""

    input_begin: int
    target_begin: int
    end: int


def windows(tokens: int, context: int, stride: int) -> list[Window]:
    """Cuts a stream into windows that together score every token but the first, exactly once."""
    later = (Window(at - (context - stride), at, min(at + stride, tokens)) for at in range(context, tokens, stride))
    return [Window(0, 1, min(context, tokens)), *later]


def score_streams(
    runner: ModelRunner,
    streams: Mapping[Stream, Sequence[int]],
    context: int,
    stride: int,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Returns the report's figures: "overall", "domains", and "streams" with their "windows"."""
    done, total = 0, sum(len(tokens) - 1 for tokens in streams.values())
    scored: list[dict[str, Any]] = []
    for stream, tokens in streams.items():
        results = []
        for window in windows(len(tokens), context, stride):
            progress(done, total)
            losses = runner.losses(tokens[window.input_begin : window.end], window.target_begin - window.input_begin)
            if not np.isfinite(losses).all():
                raise GenerationError(f"the logits are not finite in {stream.id}; the weights may be damaged")
            results.append(attrs.asdict(window) | _figures(len(losses), float(losses.sum(dtype=np.float64))))
            done += len(losses)
        scored.append({"id": stream.id, "domain": stream.domain, **_sum(results), "windows": results})
    domains = [
        {"domain": domain, **_sum(each for each in scored if each["domain"] == domain)}
        for domain in sorted({stream.domain for stream in streams})
    ]
    return {"overall": _sum(scored), "domains": domains, "streams": scored}


def _figures(tokens: int, nll: float) -> dict[str, float]:
    perplexity = math.exp(min(nll / tokens, _LARGEST_EXPONENT))
    return {"scored_tokens": tokens, "total_nll": nll, "mean_nll": nll / tokens, "perplexity": perplexity}


def _sum(parts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    tokens, nlls = zip(*((part["scored_tokens"], part["total_nll"]) for part in parts), strict=True)
    return _figures(sum(tokens), math.fsum(nlls))
