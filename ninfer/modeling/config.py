"""Reads a Hugging Face config.json into a schema that a model plugin declares as an attrs class.

A schema should declare only the keys that its model honours. Declaring a key marks it as used, and an unused key that
would change the mathematics stops the load (see `unused.py`).
"""

from collections.abc import Mapping, Sized
from typing import Annotated, Any, Literal, TypeVar

import attrs

from ninfer.errors import CheckpointError
from ninfer.schema import MISSING, JsonObject, Rule, SchemaError, structure

T = TypeVar("T")

Count = Annotated[int, Rule("a positive integer", lambda count: 0 < count < 2**31)]
# Python loops over heads and experts, so an absurd number of them must not get as far as binding.
SmallCount = Annotated[Count, Rule("at most 4096", lambda count: count <= 4096)]
LayerCount = Annotated[Count, Rule("at most 1024", lambda count: count <= 1024)]
Positive = Annotated[float, Rule("a positive number", lambda number: 0 < number < 1e38)]
Flag = Literal[True, False]  # unlike bool, it also takes 1 and 0
# A nested object that another schema reads later. Tools write an absent one as null, false or [].
Section = Annotated[Any, Rule("an object", lambda section: not section or isinstance(section, Mapping))]


@attrs.frozen(kw_only=True)
class DecoderConfig:
    """The keys that every transformer decoder has. A model's schema extends it."""

    num_hidden_layers: LayerCount
    num_attention_heads: SmallCount
    rms_norm_eps: Positive = 1e-6

    def check_layer_types(self, layer_types: Sized | None) -> None:
        """Refuses a list that does not have one type for each layer. Call it from `__attrs_post_init__`."""
        if layer_types is not None and len(layer_types) != self.num_hidden_layers:
            raise SchemaError(f"a list of {self.num_hidden_layers}, one for each layer", "layer_types")


def read_config(location: str, config: JsonObject | None, schema: type[T]) -> T:
    """Reads a config, or a `Section` of one. The error names the checkpoint, the key and the value that it needs."""
    try:
        return structure(config or {}, schema)
    except SchemaError as error:
        raise _refusal(location, error.field or "a section", error.found, error.wanted) from None


def config_error(location: str, config: JsonObject, key: str, wanted: str) -> CheckpointError:
    """The same error as `read_config` gives, for a check that needs more than the config."""
    return _refusal(location, key, config.get(key, MISSING), wanted)


def _refusal(location: str, key: str, value: object, wanted: str) -> CheckpointError:
    found = "is missing" if value is MISSING else f"is {value!r:.80}"
    return CheckpointError(f"{location}: {key} in config.json {found}, and ninfer needs {wanted}")
