"""Reads a DFlash drafter's config.json, and checks it against the target model."""

from typing import Annotated, Any, Literal

import attrs

from ninfer.plugin import (
    Checkpoint,
    Count,
    DecoderConfig,
    DraftContext,
    Flag,
    JsonObject,
    Positive,
    Rule,
    SchemaError,
    Section,
    config_error,
    read_config,
    rope_parameters,
)

CONFIG_27B_DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 5,
    "num_target_layers": 64,
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "is_causal": False,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e7,
    "dflash_config": {"target_layer_ids": [5, 19, 33, 47, 61], "mask_token_id": 248070, "selector_rank": 256},
}
_NAMES = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2"}


def _is_drafter(architectures: object) -> bool:
    return architectures in [[name] for name in _NAMES]


@attrs.frozen(kw_only=True)
class _Unscaled:
    """These may stand at the top level or in dflash_config. Other values are not implemented."""

    input_embedding_scale: Literal[1] = 1
    output_multiplier: Literal[1] = 1
    final_logit_softcapping: Literal[None] = None


@attrs.frozen(kw_only=True)
class _Identity(_Unscaled):
    """The kind of drafter and the sizes of its target. They are checked first, to explain a wrong checkpoint."""

    architectures: Annotated[Any, Rule(" or ".join(_NAMES), _is_drafter)]
    vocab_size: Count | None = None
    hidden_size: Count | None = None
    num_target_layers: Count | None = None


@attrs.frozen(kw_only=True)
class _Decoder(DecoderConfig):
    intermediate_size: Count
    num_key_value_heads: Count
    head_dim: Count = 128
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    sliding_window: int | None = None
    is_causal: Flag | None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    dflash_config: Section = None

    def __attrs_post_init__(self) -> None:
        self.check_layer_types(self.layer_types)
        if "sliding_attention" in (self.layer_types or ()) and not 0 < (self.sliding_window or 0) < 2**31:
            raise SchemaError("a positive integer", "sliding_window")

    @property
    def windows(self) -> tuple[int, ...]:
        kinds = self.layer_types or ("full_attention",) * self.num_hidden_layers
        return tuple((self.sliding_window or 0) if kind == "sliding_attention" else 0 for kind in kinds)


@attrs.frozen(kw_only=True)
class _DflashSection(_Unscaled):
    target_layer_ids: tuple[int, ...] = ()
    mask_token_id: int | None = None
    conv_kernel_size: Literal[2] = 2
    conv_group_size: Literal[16] = 16
    selector_top_k: Literal[16] = 16


@attrs.frozen(kw_only=True)
class _Selector:
    selector_rank: Count


@attrs.frozen(kw_only=True)
class _Rope:
    rope_type: Literal["default"]
    rope_theta: Positive


@attrs.frozen(kw_only=True)
class Config:
    name: str  # the value of --spec
    vocabulary: int
    hidden: int
    mlp_width: int
    epsilon: float
    query_heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float
    windows: tuple[int, ...]  # each layer's sliding window; 0 is full attention
    # Whether attention inside a draft block is causal. None: only in the sliding layers, as in z-lab's code.
    causal: bool | None
    taps: tuple[int, ...]  # the target's layers whose hidden states the drafter reads
    mask_token: int
    selector_rank: int  # 0 for DFlash, which has neither selector nor convolutions

    @classmethod
    def read(cls, checkpoint: Checkpoint, context: DraftContext) -> "Config":
        location, config = checkpoint.location, checkpoint.config
        identity = read_config(location, config, _Identity)
        name = _NAMES[identity.architectures[0]]
        vocabulary, hidden = context.target.stored_head.stored.shape
        layers = context.target_info.layers
        for key, size in {"vocab_size": vocabulary, "hidden_size": hidden, "num_target_layers": layers}.items():
            if getattr(identity, key) not in (None, size):
                wanted = f"the model's {size}; use the drafter that was trained for this model"
                raise config_error(location, config, key, wanted)

        decoder = read_config(location, config, _Decoder)
        section: JsonObject = decoder.dflash_config or {}
        own = read_config(location, section, _DflashSection)
        taps, mask_token = own.target_layer_ids, own.mask_token_id
        if not taps or len(set(taps)) < len(taps) or not all(0 <= tap < layers for tap in taps):
            raise config_error(location, section, "target_layer_ids", f"a list of distinct layers below {layers}")
        if mask_token is None or not 0 <= mask_token < vocabulary:
            raise config_error(location, section, "mask_token_id", f"a token id below {vocabulary}")
        return cls(
            name=name,
            vocabulary=vocabulary,
            hidden=hidden,
            mlp_width=decoder.intermediate_size,
            epsilon=decoder.rms_norm_eps,
            query_heads=decoder.num_attention_heads,
            kv_heads=decoder.num_key_value_heads,
            head_dim=decoder.head_dim,
            rope_theta=read_config(location, rope_parameters(location, config), _Rope).rope_theta,
            windows=decoder.windows,
            causal=decoder.is_causal,
            taps=taps,
            mask_token=mask_token,
            selector_rank=read_config(location, section, _Selector).selector_rank if name == "dflash2" else 0,
        )
