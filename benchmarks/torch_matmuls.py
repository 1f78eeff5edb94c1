"""Times PyTorch's bf16 and int4 matmuls beside ours: `python benchmarks/torch_matmuls.py [--json FILE]`.

Needs a GPU and PyTorch. Each figure is the 257 matmuls of one Qwen3.8-27B round and nothing else, replayed as one CUDA
graph. Layers take turns with eight matrices of each shape, which is far more than the L2 cache holds. Both 4-bit
formats have groups of 64; PyTorch's has a zero point too. Our split sums are left for the next kernel to add.
"""

import argparse
import contextlib
import functools
import json
import math
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from ninfer.bench.figures import spread
from ninfer.devices.discovery import find_gpu, open_device
from ninfer.devices.dry import DryDevice
from ninfer.devices.tensor import BF16
from ninfer.ops.batch import Batch
from ninfer.ops.linear.op import linear
from ninfer.ops.slots import SPAN, SlotTable
from ninfer.registry import Registry
from ninfer.weights.allocate import allocate_matrix
from ninfer.weights.matrix import MatrixPart
from ninfer.weights.tensors import RandomTensor
from ninfer.weights.upload import dry_run_fill, fill_part

# (rows, columns) of each matmul, in a round's order.
MIXER_OUTPUT, GATE_AND_UP, DOWN, HEAD = (5120, 6144), (34816, 5120), (5120, 17408), (248320, 5120)
LAYERS = [((14336 if index % 4 == 3 else 16384, 5120), MIXER_OUTPUT, GATE_AND_UP, DOWN) for index in range(64)]
SHAPES = [*(shape for layer in LAYERS for shape in layer), HEAD]
TOKENS, COPIES, RUNS, GROUP = (1, 4, 8, 16), 8, 7, 64


def in_turn(shapes, make):
    """Picks a matrix for each of the shapes."""
    make = functools.cache(lambda shape, copy, make=make: make(*shape))
    return [make(shape, shapes[:index].count(shape) % COPIES) for index, shape in enumerate(shapes)]


def seconds_of(replay_and_wait):
    """Times by the host's clock, for PyTorch and for ninfer alike."""
    runs = []
    for _ in range(2 + RUNS):
        start = time.perf_counter()
        replay_and_wait()
        runs.append(time.perf_counter() - start)
    return runs[2:]


def our_passes(device, shapes, weight_format, fill):
    """Provides a function that runs all the matmuls, for each number of tokens."""

    def make(rows, columns):
        part = MatrixPart("w", RandomTensor((rows, columns), 1, columns**-0.5), weight_format)
        matrix = allocate_matrix(device, [part])
        fill(device, matrix, part)
        return matrix

    def run(batch):
        for matrix in matrices:
            linear(batch, x.view((batch.tokens, matrix.columns)), matrix)

    x = device.allocate("inputs", (max(TOKENS), max(columns for _, columns in shapes)), BF16)
    device.upload(x, np.random.default_rng(0).standard_normal(x.shape).astype(BF16))
    matrices, table = in_turn(shapes, make), SlotTable.allocate(device, 1, 64, 64)
    spans = device.allocate("inputs", (1,), SPAN)
    return [functools.partial(run, Batch(device, table, spans, tokens)) for tokens in TOKENS]


def time_ours(device, shapes, format_name):
    dry, weight_format = DryDevice(device.card), Registry().weight_formats[format_name]
    for run in our_passes(dry, shapes, weight_format, dry_run_fill):
        run()
    with contextlib.closing(device):
        device.compile(dry.programs)
        device.reserve(sum(dry.allocations.values()), dry.scratch_bytes)
        for run in our_passes(device, shapes, weight_format, fill_part):
            device.warm_up(run)
            replay = device.capture(run)
            yield seconds_of(lambda replay=replay: device.timed(replay)())


def torch_bf16(rows, columns):
    weights = torch.empty(rows, columns, device="cuda", dtype=torch.bfloat16).normal_(0, columns**-0.5)
    return lambda x: torch.nn.functional.linear(x, weights)


def torch_int4(rows, columns):
    codes = torch.randint(0, 256, (rows, columns // 2), device="cuda", dtype=torch.uint8)
    weights = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.empty(columns // GROUP, rows, 2, device="cuda", dtype=torch.bfloat16).normal_(0, 0.003)
    return lambda x: torch._weight_int4pack_mm(x, weights, GROUP, scales)


def time_torch(shapes, make):
    matmuls = in_turn(shapes, make)

    def run(inputs):
        for matmul, (_, columns) in zip(matmuls, shapes, strict=True):
            matmul(inputs[columns])

    for tokens in TOKENS:
        inputs = {size: torch.randn(tokens, size, device="cuda", dtype=torch.bfloat16) for _, size in set(shapes)}
        run(inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run(inputs)
        yield seconds_of(lambda graph=graph: (graph.replay(), torch.cuda.synchronize()))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    path, card = parser.parse_args(argv).json, find_gpu(None)
    if not card:
        parser.error("this needs a GPU")
    contenders = {
        "ninfer q4": lambda: time_ours(open_device(0, card), SHAPES, "q4"),
        "PyTorch int4": lambda: time_torch(SHAPES, torch_int4),
        "ninfer bf16": lambda: time_ours(open_device(0, card), SHAPES, "bf16"),
        "PyTorch bf16": lambda: time_torch(SHAPES, torch_bf16),
    }
    report = {"device": card.name, "torch": torch.__version__, "tokens": TOKENS, "results": {}}
    print(f"{card.name}, PyTorch {torch.__version__}, {sum(map(math.prod, SHAPES)) / 1e9:.1f}B random weights")
    print(f"{'ms (spread)':14}" + "".join(f"{f'{tokens} tokens':>17}" for tokens in TOKENS))
    for name, measure in contenders.items():
        try:
            found = [{"ms": 1000 * statistics.median(runs), "spread": spread(runs)} for runs in measure()]
            line = "".join("{ms:9.2f} ({spread:5.1%})".format(**each) for each in found)
        except Exception as error:  # the others are still worth having
            found, line = None, f"FAILED: {error!r}"
        print(f"{name:14}{line}", flush=True)
        torch.cuda.empty_cache()
        report["results"][name] = found
        if path:
            path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return int(None in report["results"].values())


if __name__ == "__main__":
    raise SystemExit(main())
