"""Statistics of repeated runs."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float]) -> float | None:
    """Returns the range of the values as a fraction of their median, or None for a single run."""
    return (max(values) - min(values)) / statistics.median(values) if len(values) > 1 else None
