"""DFlash2's candidate selector. A block's positions are drafted in parallel, so it picks tokens that fit together.

It goes greedily from the anchor to the right. After it has chosen token a, each top candidate c of the next row scores

    logit[c] + sum over r of predecessors[a, r] x projected row[r] x successors[c, r]
"""

from pathlib import Path

import numpy as np

from ninfer.plugin import Batch, CheckpointError, Projection, Scores, Tensor, Weights, gumbel_noise, linear, program
from ninfer_dflash.config import Config

_SOURCE = Path(__file__).with_suffix(".cu")
_CANDIDATES = 16


class Selector:
    def __init__(self, config: Config, weights: Weights) -> None:
        self._rank = rank = config.selector_rank
        if rank % 64:
            raise CheckpointError(f"{weights.checkpoint.location}: selector_rank must be a multiple of 64, not {rank}")
        projection = weights.tensor("candidate_selector.hidden_projection.weight", rank, config.hidden)
        self._projection = weights.matrix({"dflash.selector": projection}, as_stored=["dflash.selector"])
        self._predecessors, self._successors = (
            weights.table(weights.tensor(f"candidate_selector.{name}_codebook", config.vocabulary, rank))
            for name in ("predecessor", "successor")
        )

    def __call__(self, block: Batch, hidden: Tensor, scores: Scores) -> Tensor:
        """Returns int32 [tokens]. Sampled requests add the target's Gumbel noise to score / temperature."""
        device, table = block.device, block.table
        ranked, rows = scores.rank(_CANDIDATES), linear(block, hidden, self._projection)
        out = device.scratch("dflash path", (block.tokens,), np.int32)
        if device.card:
            device.launch(
                program(_SOURCE, Rows=rows.cpp_type, RANK=self._rank, CANDIDATES=_CANDIDATES),
                "select_path",
                (block.sequences,),
                32 * _CANDIDATES,
                *(ranked, rows.tensor, self._predecessors, self._successors),
                *(block.spans, block.width, table.slots, table.history, table.max_context, out),
            )
        else:
            device.compute(self._reference, block, ranked, rows, out)
        return out

    def _reference(self, block: Batch, ranked: Tensor, rows: Projection, out: Tensor) -> None:
        for span in block.live_spans():
            slot, path = block.table.slots.array[span.slot], out.array[span.rows]
            path[0] = block.table.history.array[span.slot, span.start]
            for index in range(1, span.size):
                ranking, row = ranked.array[span.rows][index], rows.values()[span.rows][index]
                ids = ranking["ids"][ranking["ids"] >= 0]
                wanted = self._predecessors.array[path[index - 1]].astype(np.float32) * row
                totals = ranking["logprobs"][: len(ids)] + self._successors.array[ids].astype(np.float32) @ wanted
                if slot["temperature"] > 0:
                    totals = totals / slot["temperature"] + gumbel_noise(slot["seed"], span.start + index, ids)
                path[index] = ids[totals.argmax()] if len(ids) else 0
