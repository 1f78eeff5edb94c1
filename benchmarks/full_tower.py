"""The published vision tower's geometry with random weights, in transformers and in ninfer. Needs PyTorch."""

import contextlib
import functools

import numpy as np
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionConfig, Qwen3_5VisionModel

from ninfer.check.inputs import ArrayTensor
from ninfer.devices.dry import DryDevice
from ninfer.plugin import BF16, Weights
from ninfer.registry import Registry
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import open_test_device
from ninfer_qwen36.vision.config import PUBLISHED_TOWER, TowerConfig
from ninfer_qwen36.vision.tower import Tower

OUTPUT = 5120


class Reference:
    """transformers' tower with SDPA, in float32 on weights that bfloat16 holds. It is also ninfer's checkpoint."""

    location = "random"

    @torch.no_grad()
    def __init__(self, where="cuda", layers=PUBLISHED_TOWER["depth"]):
        self.config = {"vision_config": PUBLISHED_TOWER | {"depth": layers, "out_hidden_size": OUTPUT}}
        self.where, self.tensors = where, {}
        torch.manual_seed(0)
        torch.backends.cudnn.allow_tf32 = False
        with torch.device(where):
            self.model = Qwen3_5VisionModel(
                Qwen3_5VisionConfig(**self.config["vision_config"], attn_implementation="sdpa")
            )
        for name, weights in self.model.named_parameters():
            spread = 0.5 if "pos_embed" in name else weights[0].numel() ** -0.5 if weights.dim() > 1 else 0.1
            values = (torch.randn_like(weights) * spread + ("norm" in name and name.endswith("weight"))).bfloat16()
            weights.copy_(values)
            self.tensors[f"model.visual.{name}"] = ArrayTensor(values.view(torch.int16).cpu().numpy().view(BF16))

    def resource(self, name):
        return None

    def to_bfloat16(self):
        """Casts the weights as loading in bfloat16 would, which leaves the RoPE frequencies in float32."""
        for weights in self.model.parameters():
            weights.data = weights.data.bfloat16()

    def encoder(self, pixels):
        """Returns a function that encodes a Clip's pixels, which are already on the device in the weights' type."""
        pictures, rows, columns, _ = pixels.shape
        values = torch.tensor(pixels, device=self.where).reshape(4 * pictures * rows * columns, 3, -1, 256) / 127.5 - 1
        patches = values.expand(-1, 3, 2, 256).reshape(-1, 1536).to(next(self.model.parameters()).dtype)
        grid = torch.tensor([[pictures, 2 * rows, 2 * columns]], device=self.where)
        return torch.inference_mode()(lambda: self.model(patches, grid_thw=grid).pooler_output)

    def embeddings(self, pixels):
        return self.encoder(pixels)().float().cpu().numpy()


@contextlib.contextmanager
def our_tower(kind, reference):
    """Loads the reference's weights, and yields (device, a function from pixels to pieces of embeddings)."""
    formats = Registry().weight_formats

    def bind(device):
        weights = Weights(
            device=device,
            checkpoint=reference,
            architecture="",
            find_format=formats.__getitem__,
            scheme=None,
            random=False,
        )
        tower = Tower(TowerConfig.read(reference, OUTPUT), weights, 4096)
        return weights, tower, functools.partial(tower.encode, make_batch(device, [(0, 0, 1)], 1))

    with contextlib.closing(open_test_device(kind)) as device:
        weights, tower, encode = bind(dry := DryDevice(device.card))
        for load in weights.loads:
            load.dry_run()
        list(encode(tower.sample()))
        device.compile(dry.programs)
        for name, nbytes in dry.scratch_bytes.items():
            device.scratch(name, (nbytes,), np.uint8)
        weights, _, encode = bind(device)
        weights.load(lambda done, total: None)
        yield device, encode


def download(device, pieces):
    return np.concatenate([device.download(piece) for piece in pieces]).astype(np.float32)
