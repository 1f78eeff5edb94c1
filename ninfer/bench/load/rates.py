"""Computes a workload's throughput and latency from its requests. docs/benchmark.md defines each figure."""

import statistics
from collections.abc import Sequence

import numpy as np

from ninfer.bench.figures import spread
from ninfer.bench.load.client import Exchange, Json

PEAK_SECONDS = 5.0


def summarise(clients: Sequence[Sequence[Exchange]]) -> Json:
    """`clients` has each client's requests, in order, and at least one in all."""
    exchanges = [each for client in clients for each in client]
    times = np.concatenate([each.arrivals for each in exchanges])
    order = np.argsort(times)
    times, tokens = times[order], np.concatenate([_tokens_by_chunk(each) for each in exchanges])[order]
    seconds = max(each.ended_at for each in exchanges) - min(each.sent_at for each in exchanges)
    decoding = [each for each in exchanges if each.arrivals[-1] > each.arrivals[0]]
    decoded = [_tokens_by_chunk(each)[1:].sum() for each in decoding]
    singles = [count / (each.arrivals[-1] - each.arrivals[0]) for count, each in zip(decoded, decoding, strict=True)]
    cached = [each for each in exchanges if each.cached_tokens is not None and each.prompt_tokens]
    drafted = sum(each.drafted or 0 for each in exchanges)
    return {
        "requests": len(exchanges),
        "seconds": seconds,
        "prompt_tokens": sum(each.prompt_tokens or 0 for each in exchanges) or None,
        "output_tokens": round(tokens.sum()),
        "tokens_are_chunks": any(each.output_tokens is None for each in exchanges),
        "tokens_per_second": {
            "single_stream": statistics.median(singles) if singles else None,
            "aggregate": sum(decoded) / _covered_seconds(decoding) if decoding else None,
            "end_to_end": tokens.sum() / seconds,
            "sustained": _sustained(clients, times, tokens),
            "peak_5s": _peak(times, tokens) if seconds >= PEAK_SECONDS else None,
        },
        "single_stream_spread": spread(singles) if any(singles) and statistics.median(singles) else None,
        "first_token_ms": _percentiles([each.arrivals[0] - each.sent_at for each in exchanges]),
        "between_tokens_ms": _percentiles([gap for each in exchanges for gap in np.diff(each.arrivals)]),
        "cache_hits": _cache_hits(cached) if cached else None,
        "acceptance": sum(each.accepted or 0 for each in exchanges) / drafted if drafted else None,
    }


def _tokens_by_chunk(exchange: Exchange) -> np.ndarray:
    """Estimates each chunk's tokens, which servers do not report. The first has one, and the others equal parts."""
    chunks = len(exchange.arrivals)
    total = exchange.output_tokens or chunks
    return np.array([1, *[(total - 1) / (chunks - 1)] * (chunks - 1)] if chunks > 1 else [total], np.float64)


def _covered_seconds(exchanges: Sequence[Exchange]) -> float:
    """Returns the time in which at least one request was between its first token and its last."""
    seconds, reached = 0.0, -np.inf
    for first, last in sorted((each.arrivals[0], each.arrivals[-1]) for each in exchanges):
        seconds += max(0.0, last - max(first, reached))
        reached = max(reached, last)
    return seconds


def _sustained(clients: Sequence[Sequence[Exchange]], times: np.ndarray, tokens: np.ndarray) -> float | None:
    """Measures the steady state: from when every client has had a token until the first client is done."""
    start = max(client[0].arrivals[0] for client in clients if client)
    end = min(client[-1].arrivals[-1] for client in clients if client)
    return tokens[(start < times) & (times <= end)].sum() / (end - start) if end > start else None


def _peak(times: np.ndarray, tokens: np.ndarray) -> float:
    before = np.concatenate([[0], np.cumsum(tokens)])
    return (before[np.searchsorted(times, times + PEAK_SECONDS)] - before[:-1]).max() / PEAK_SECONDS


def _percentiles(seconds: Sequence[float]) -> Json | None:
    if not seconds:
        return None
    return dict(zip(("p50", "p99"), (1000 * np.percentile(seconds, [50, 99])).tolist(), strict=True))


def _cache_hits(exchanges: Sequence[Exchange]) -> Json:
    """Returns the prefix cache's hit rate, as fractions of the requests and of their prompt tokens."""
    cached = [each.cached_tokens or 0 for each in exchanges]
    return {
        "requests": sum(map(bool, cached)) / len(cached),
        "tokens": sum(cached) / sum(each.prompt_tokens or 0 for each in exchanges),
    }
