"""Merges multimodal embeddings: those of images and video replace those of their placeholder tokens."""

from pathlib import Path

from ninfer.devices.program import program
from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.projection import Projection

_SOURCE = Path(__file__).with_suffix(".cu")


def with_media(batch: Batch, embedded: Projection, shift: int = 0) -> Projection:
    """Amends what `embed` gave for the same `shift`, which is 0 or 1. It does nothing for a batch of text."""
    if batch.media_embeddings:
        device, out = batch.device, embedded.tensor
        sources, rows = batch.media_embeddings.sources[shift : shift + batch.tokens], batch.media_embeddings.rows
        if device.card:
            device.launch(
                program(_SOURCE, FEATURES=rows.shape[1]), "place_media_rows", (batch.tokens,), 256, sources, rows, out
            )
        else:
            device.compute(_media_embeddings, sources, rows, out)
    return embedded


def _media_embeddings(sources: Tensor, rows: Tensor, out: Tensor) -> None:
    replaced = sources.array >= 0
    out.array[replaced, 0] = rows.array[sources.array[replaced]]
