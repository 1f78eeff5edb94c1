"""The sizes of the vision tower (the ViT) and its preprocessing, from config.json and the two preprocessor configs."""

import math
from typing import Annotated, Literal

import attrs

from ninfer.plugin import (
    Checkpoint,
    CheckpointError,
    Count,
    LayerCount,
    Positive,
    Rule,
    SchemaError,
    Section,
    config_error,
    json_resource,
    read_config,
    structure,
)

PATCH = 16  # pixels along a patch's side
MERGE = 2  # patches along a token's side
FRAMES = 2  # video frames in one patch; an image is repeated to fill both
TOKEN_SIDE, TOKEN_PATCHES = PATCH * MERGE, MERGE * MERGE
PATCH_VALUES = 3 * FRAMES * PATCH * PATCH
PREFIXES = ("model.visual", "visual", "model.language_model.visual")  # in Qwen's files, and in some fine-tunes

# The 27B and 35B models have this tower.
PUBLISHED_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}


_Pixels = Annotated[float, Rule("a number of pixels", lambda count: 1 <= count < 1e38)]
_PixelsOrZero = Annotated[float, Rule("a number of pixels", lambda count: count == 0 or 1 <= count < 1e38)]
_RGB = Rule("a list of three numbers", lambda values: len(values) == 3)
_Width = Annotated[Count, Rule("a multiple of 16", lambda width: width % 16 == 0)]


@attrs.frozen(kw_only=True)
class _Size:
    """Despite their names, both are areas in pixels."""

    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


@attrs.frozen(kw_only=True)
class _PreprocessorConfig:
    size: _Size = _Size()
    min_pixels: _PixelsOrZero = 0  # the older spellings, which overrule `size` unless they are 0
    max_pixels: _PixelsOrZero = 0
    image_mean: Annotated[tuple[float, ...], _RGB] = (0.5, 0.5, 0.5)
    image_std: Annotated[tuple[Positive, ...], _RGB] = (0.5, 0.5, 0.5)


@attrs.frozen(kw_only=True)
class _Multimodal:
    vision_config: Section = None


@attrs.frozen(kw_only=True)
class _VisionConfig:
    depth: LayerCount
    hidden_size: _Width
    intermediate_size: _Width
    num_heads: Count
    num_position_embeddings: Annotated[Count, Rule("a square number", lambda n: math.isqrt(n) ** 2 == n)] = 2304
    out_hidden_size: Count | None = None
    # The kernels are written for these values, so any other is refused by name.
    patch_size: Literal[16] = 16
    temporal_patch_size: Literal[2] = 2
    spatial_merge_size: Literal[2] = 2
    in_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: Annotated[tuple[int, ...], Rule("[]", lambda layers: not layers)] = ()

    def __attrs_post_init__(self) -> None:
        if self.hidden_size not in (64 * self.num_heads, 72 * self.num_heads):
            raise SchemaError("heads of 64 or 72 dimensions", "num_heads")


@attrs.frozen(kw_only=True)
class Preprocessing:
    """How images, or videos, are resized and normalised. A checkpoint without the file gets the published values."""

    min_pixels: int  # of an image, or of all sampled frames together
    max_pixels: int
    means: tuple[float, ...]  # of red, green and blue, from 0 to 1
    spreads: tuple[float, ...]  # their standard deviations

    @classmethod
    def read(cls, checkpoint: Checkpoint, video: bool) -> "Preprocessing":
        name = f"{'video_' * video}preprocessor_config.json"
        values = json_resource(checkpoint, name)
        if not values:  # saving with transformers puts both into one file
            name = "processor_config.json"
            values = json_resource(checkpoint, name).get("video_processor" if video else "image_processor") or {}
        try:
            config = structure(values, _PreprocessorConfig)
        except SchemaError as error:
            raise CheckpointError(
                f"{name} of {checkpoint.location} has a bad size, mean or spread ({error}); download it again"
            ) from None
        return cls(
            min_pixels=int(config.min_pixels or config.size.shortest_edge or (4096 if video else 65536)),
            max_pixels=int(config.max_pixels or config.size.longest_edge or (24 if video else 16) << 20),
            means=config.image_mean,
            spreads=config.image_std,
        )


@attrs.frozen(kw_only=True)
class TowerConfig:
    layers: int
    hidden: int
    mlp: int
    heads: int
    grid_side: int  # the side of the square table of learnt position embeddings
    output: int  # the text model's hidden size

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @classmethod
    def read(cls, checkpoint: Checkpoint, output: int) -> "TowerConfig":
        section = read_config(checkpoint.location, checkpoint.config, _Multimodal).vision_config
        if not section:
            raise no_tower(checkpoint)
        vision = read_config(checkpoint.location, section, _VisionConfig)
        if vision.out_hidden_size not in (None, output):
            raise config_error(checkpoint.location, section, "out_hidden_size", str(output))
        return cls(
            layers=vision.depth,
            hidden=vision.hidden_size,
            mlp=vision.intermediate_size,
            heads=vision.num_heads,
            grid_side=math.isqrt(vision.num_position_embeddings),
            output=output,
        )


def no_tower(checkpoint: Checkpoint) -> CheckpointError:
    return CheckpointError(f"{checkpoint.location} has no vision tower; drop --vision, or use the original checkpoint")
