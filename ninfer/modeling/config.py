"""Checked access to a Hugging Face config."""

from collections.abc import Mapping
from typing import Any

import attrs

from ninfer.errors import CheckpointError

_MAX_LAYERS = 1024
UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


@attrs.frozen
class ConfigReader:
    """Reads a config's values, and names the one that is missing or wrong."""

    location: str
    values: Mapping[str, Any]

    def section(self, key: str) -> "ConfigReader":
        """The object at `key`, or an empty one."""
        section = self.values.get(key) or {}
        if not isinstance(section, Mapping):
            raise self.refusal(key, "an object")
        return ConfigReader(self.location, section)

    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not int or not 0 < value < 2**31:
            raise self.refusal(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.values.get(key) is None else self.values[key]
        if not isinstance(value, int | float) or not 0 < value < 1e38:
            raise self.refusal(key, "a positive number")
        return float(value)

    def layer_count(self) -> int:
        if (count := self.count("num_hidden_layers")) > _MAX_LAYERS:
            raise self.refusal("num_hidden_layers", f"at most {_MAX_LAYERS}")
        return count

    def layer_types(self, *supported: str) -> list[str] | None:
        """One for each layer, or None if the config lists none."""
        count, kinds = self.layer_count(), self.values.get("layer_types")
        if kinds is None or (isinstance(kinds, list) and len(kinds) == count and all(k in supported for k in kinds)):
            return kinds
        raise self.refusal("layer_types", f"a list of {count}, each {' or '.join(supported)}")

    def rope(self, *supported_types: str) -> "ConfigReader":
        """The rotary settings in one object, which old configs spread over the top level and `rope_scaling`.

        As in transformers, `rope_scaling` overrules `rope_parameters`. The model's own frequencies stay unless it
        names others.
        """
        rope = {key: self.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        rope |= self.section("rope_parameters").values
        if scaling := self.section("rope_scaling").values:
            rope = {key: value for key, value in rope.items() if key in UNSCALED_ROPE_KEYS} | dict(scaling)
        if (trained := self.values.get("original_max_position_embeddings")) is not None:
            rope["original_max_position_embeddings"] = trained
        rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
        reader = ConfigReader(self.location, rope)
        reader.require("rope_type", *supported_types)
        return reader

    def require(self, key: str, *supported: object) -> None:
        """Refuses a value that is given and is none of these."""
        if self.values.get(key) is not None and self.values[key] not in supported:
            raise self.refusal(key, " or ".join(map(repr, supported)))

    def refusal(self, key: str, wanted: str) -> CheckpointError:
        found = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return CheckpointError(f"{self.location}: {key} in config.json {found}, and ninfer needs {wanted}")
