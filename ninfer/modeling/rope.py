"""RoPE frequencies from a model's config: plain, or with Llama 3 or YaRN scaling for a longer context."""

import math

import attrs
import numpy as np

from ninfer.modeling.config import UNSCALED_ROPE_KEYS, ConfigReader
from ninfer.ops.attention.op import rotary_frequencies

_MOST_POSITIONS = 1 << 24  # float32 cannot tell later positions apart
_KNOWN_KEYS = {
    *(*UNSCALED_ROPE_KEYS, "rope_type", "type", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}


@attrs.frozen(eq=False)
class Rotary:
    """What `Attention` takes as `frequencies` and `rotary_gain`, and the context that they are good for."""

    frequencies: np.ndarray
    gain: float
    max_context: int

    @classmethod
    def read(cls, config: ConfigReader, head_dim: int, turned_share: float = 1.0) -> "Rotary":
        """`turned_share` is the default for the config's partial_rotary_factor."""
        rope, max_context = config.rope("default", "llama3", "yarn"), config.count("max_position_embeddings")
        for key in sorted(rope.values.keys() - _KNOWN_KEYS):
            if rope.values[key] is not None:
                raise rope.refusal(key, "rotary settings without it")
        dimensions = int(head_dim * rope.number("partial_rotary_factor", turned_share))
        if dimensions % 2 or not 0 < dimensions <= head_dim:
            raise rope.refusal("partial_rotary_factor", f"a share that is an even number of {head_dim} dimensions")
        plain = cls(rotary_frequencies(rope.number("rope_theta", 1e4), dimensions), 1.0, max_context)
        if rope.values["rope_type"] == "default":
            return plain
        return plain._llama3(rope) if rope.values["rope_type"] == "llama3" else plain._yarn(rope)

    def _llama3(self, rope: ConfigReader) -> "Rotary":
        turns = self.frequencies * rope.count("original_max_position_embeddings") / (2 * np.pi)
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise rope.refusal("high_freq_factor", f"more than low_freq_factor, {low}")
        return attrs.evolve(self, frequencies=self._slowed(rope.number("factor"), (high - turns) / (high - low)))

    def _yarn(self, rope: ConfigReader) -> "Rotary":
        trained = rope.count("original_max_position_embeddings", self.max_context)
        factor, theta = rope.number("factor", self.max_context / trained), rope.number("rope_theta", 1e4)
        if factor < 1:
            raise rope.refusal("factor", "at least 1")
        if theta <= 1:
            raise rope.refusal("rope_theta", "more than 1")
        pairs = len(self.frequencies)
        # The pairs that turn beta_fast and beta_slow times within the trained context bound the blend.
        first, last = (
            pairs * math.log(trained / (2 * math.pi * turns), theta)
            for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
        )
        if rope.values.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        frequencies = self._slowed(factor, (np.arange(pairs) - first) / (last - first or 1e-3))

        # Attention spreads thinner over more keys, and a gain on queries and keys sharpens it again.
        growth = 0.1 * math.log(factor)
        gain = 1 + growth
        if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            gain = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
        stretched = min(int(trained * factor), _MOST_POSITIONS)
        return Rotary(frequencies, rope.number("attention_factor", gain), max(self.max_context, stretched))

    def _slowed(self, factor: float, ramp: np.ndarray) -> np.ndarray:
        """Divides low frequencies (ramp 1 or more) by `factor`, keeps high ones (0 or less), and blends the rest."""
        ramp = np.clip(ramp, 0, 1)
        return (self.frequencies * (1 - ramp + ramp / factor)).astype(np.float32)
