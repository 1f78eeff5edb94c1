"""The processed logits that every backend of the sampler writes and reads."""

import attrs
import numpy as np

from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.sampling import MAX_TOP_LOGPROBS

CHUNK = 256  # the number of scores that one warp summarises, as in scores.cuh

# Top log-probabilities: the likeliest tokens at one position, and the log-probability of the history's token there.
# It mirrors Ranking in slots.cuh.
RANKING = np.dtype([("logprob", "f4"), ("ids", "i4", MAX_TOP_LOGPROBS), ("logprobs", "f4", MAX_TOP_LOGPROBS)])


@attrs.frozen
class ProcessedLogits:
    """Logits after bias, mask and penalties. A batch's token at position p has the scores for position p + shift."""

    batch: Batch
    values: Tensor  # float32 [tokens, candidates, padded with minus infinity]
    summaries: Tensor  # on a GPU: each chunk's best candidate and the sum of its exponentials
    ids: Tensor | None  # int32: each candidate's token, if the candidates are a shortlist
    shift: int
