"""RoPE frequencies from a config: unscaled, or scaled for a longer context by Llama 3's rule or by YaRN."""

import math
from typing import Annotated, Any, Literal

import attrs
import numpy as np

from ninfer.modeling.config import Count, Flag, Positive, Section, config_error, read_config
from ninfer.ops.attention.op import rotary_frequencies
from ninfer.schema import JsonObject, Rule, SchemaError

_MAX_POSITIONS = 1 << 24  # float32 cannot tell larger positions apart
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")

_Mscale = Annotated[float, Rule("a positive number", lambda number: 0 <= number < 1e38)]  # 0 switches it off


@attrs.frozen(kw_only=True)
class _RopeKeys:
    """The places in a config that may hold RoPE settings. Their values are checked once they are merged."""

    rope_theta: Any = None
    partial_rotary_factor: Any = None
    original_max_position_embeddings: Any = None
    rope_parameters: Section = None
    rope_scaling: Section = None


def rope_parameters(location: str, config: JsonObject) -> dict[str, Any]:
    """Merges the RoPE settings into one object. Older configs spread them over the top level and `rope_scaling`.

    As in transformers, `rope_scaling` overrules `rope_parameters`. The model's own frequencies stay unless it names
    others. The result always has a `rope_type`.
    """
    keys = read_config(location, config, _RopeKeys)
    rope = {"rope_theta": keys.rope_theta, "partial_rotary_factor": keys.partial_rotary_factor}
    rope |= keys.rope_parameters or {}
    if keys.rope_scaling:
        rope = {key: value for key, value in rope.items() if key in _UNSCALED_KEYS} | dict(keys.rope_scaling)
    if keys.original_max_position_embeddings is not None:
        rope["original_max_position_embeddings"] = keys.original_max_position_embeddings
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


@attrs.frozen(kw_only=True)
class _Context:
    max_position_embeddings: Count


@attrs.frozen(kw_only=True)
class _Rope:
    rope_type: Literal["default", "llama3", "yarn"]
    rope_theta: Positive = 1e4
    partial_rotary_factor: Positive | None = None


@attrs.frozen(kw_only=True)
class _Llama3:
    factor: Positive
    original_max_position_embeddings: Count
    low_freq_factor: Positive
    high_freq_factor: Positive

    def __attrs_post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise SchemaError(f"more than low_freq_factor, {self.low_freq_factor}", "high_freq_factor")


@attrs.frozen(kw_only=True)
class _Yarn:
    rope_theta: Annotated[Positive, Rule("more than 1", lambda theta: theta > 1)] = 1e4
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: _Mscale = 0
    mscale_all_dim: _Mscale = 0
    truncate: Flag = False  # for a null, as in transformers; `Rotary.read` makes an absent key true


_KNOWN_KEYS = {
    *_UNSCALED_KEYS,
    "rope_type",
    "type",
    "finetuned",
    *attrs.fields_dict(_Llama3),
    *attrs.fields_dict(_Yarn),
}


@attrs.frozen(eq=False)
class Rotary:
    """A model's RoPE: the `frequencies` and `rotary_gain` that `Attention` takes, and the context that they cover."""

    frequencies: np.ndarray
    gain: float
    max_context: int

    @classmethod
    def read(cls, location: str, config: JsonObject, head_dim: int, partial_rotary_factor: float = 1.0) -> "Rotary":
        """`partial_rotary_factor` is the fraction of a head that is rotated where the config does not say."""
        given = rope_parameters(location, config)
        rope = read_config(location, given, _Rope)
        max_context = read_config(location, config, _Context).max_position_embeddings
        for key in sorted(given.keys() - _KNOWN_KEYS):
            if given[key] is not None:
                raise config_error(location, given, key, "rotary settings without it")
        dimensions = int(head_dim * (rope.partial_rotary_factor or partial_rotary_factor))
        if dimensions % 2 or not 0 < dimensions <= head_dim:
            wanted = f"a share that is an even number of {head_dim} dimensions"
            raise config_error(location, given, "partial_rotary_factor", wanted)
        unscaled = cls(rotary_frequencies(rope.rope_theta, dimensions), 1.0, max_context)
        if rope.rope_type == "default":
            return unscaled
        if rope.rope_type == "llama3":
            return unscaled._llama3(read_config(location, given, _Llama3))
        yarn = read_config(location, {"truncate": True} | given, _Yarn)
        trained = yarn.original_max_position_embeddings or max_context
        if (factor := yarn.factor or max_context / trained) < 1:
            raise config_error(location, given, "factor", "at least 1")
        return unscaled._yarn(yarn, trained, factor)

    def _llama3(self, rope: _Llama3) -> "Rotary":
        turns = self.frequencies * rope.original_max_position_embeddings / (2 * np.pi)
        low, high = rope.low_freq_factor, rope.high_freq_factor
        return attrs.evolve(self, frequencies=self._interpolated(rope.factor, (high - turns) / (high - low)))

    def _yarn(self, rope: _Yarn, trained: int, factor: float) -> "Rotary":
        pairs = len(self.frequencies)
        # The ramp runs between the pairs that turn beta_fast and beta_slow times within the trained context.
        first, last = (
            pairs * math.log(trained / (2 * math.pi * turns), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        frequencies = self._interpolated(factor, (np.arange(pairs) - first) / (last - first or 1e-3))

        # YaRN's attention temperature: attention spreads thinner over more keys, and this gain on queries and keys
        # sharpens it again.
        growth = 0.1 * math.log(factor)
        gain = 1 + growth
        if rope.mscale and rope.mscale_all_dim:
            gain = (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
        extended = min(int(trained * factor), _MAX_POSITIONS)
        return Rotary(frequencies, rope.attention_factor or gain, max(self.max_context, extended))

    def _interpolated(self, factor: float, ramp: np.ndarray) -> np.ndarray:
        """Divides low frequencies (a ramp of 1 or more) by `factor`, keeps high ones (0 or less), blends the rest."""
        ramp = np.clip(ramp, 0, 1)
        return (self.frequencies * (1 - ramp + ramp / factor)).astype(np.float32)
