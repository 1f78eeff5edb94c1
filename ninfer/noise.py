"""Counter-based random numbers: each is a function of a key, so there is no generator state. See numbers.cuh."""

import numpy as np
from numpy.typing import ArrayLike


def mix(key: ArrayLike, index: ArrayLike) -> np.ndarray:
    """Returns SplitMix64's output for element `index` of the stream `key`, as uint64."""
    with np.errstate(over="ignore"):
        bits = np.asarray(key, np.uint64) + (np.asarray(index, np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31


def keyed_uniform(seed: int, position: int, tokens: ArrayLike) -> np.ndarray:
    """Returns float32 values strictly between 0 and 1."""
    bits = mix(mix(mix(seed, 0), position), tokens) >> 41
    return (bits.astype(np.float32) + np.float32(0.5)) / np.float32(1 << 23)


def gumbel_noise(seed: int, position: int, tokens: ArrayLike) -> np.ndarray:
    """Gumbel-max sampling: the argmax of logits plus this noise is a sample of their softmax.

    The target and the drafters use the same noise.
    """
    return -np.log(-np.log(keyed_uniform(seed, position, tokens)))
