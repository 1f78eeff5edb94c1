"""Times the vision tower on a 1024 x 1024 image against transformers, at the published geometry with random weights.

Needs a GPU, PyTorch and transformers: `python benchmarks/time_vision.py`. Times are medians on the host's clock,
from the call until the GPU is done. Errors are relative to transformers in float32.
"""

import collections
import functools
import statistics
import time

import numpy as np
import torch
import transformers
from full_tower import Reference, download, our_tower

from ninfer.plugin import Preset
from ninfer.testing.devices import card_of, relative_error
from ninfer_qwen36.vision.processor import QwenProcessor

RUNS, REPEATS = 21, 20
PROCESSOR = QwenProcessor(Preset("with the published sizes", {}), 16384)
CLIPS = {  # [frames, height, width, RGB]
    "the image": (1, 1024, 1024, 3),
    "an image of two slabs": (1, 1248, 1888, 3),
    "a video": (10, 224, 352, 3),
}


def milliseconds(work):
    seconds = []
    for _ in range(3 + RUNS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[3:])


def print_kernels(device, work):
    """Each distinct launch is replayed by itself in a graph, so it finds more of its input in L2 than it would."""
    calls, counts, launch, gemm = {}, collections.Counter(), device.launch, device.gemm

    def note(name, call):
        calls[name] = call
        counts[name] += 1

    device.launch = lambda *given, **named: note(f"{given[1]} {given[2]}", functools.partial(launch, *given, **named))
    device.gemm = lambda *given: note(f"matmul {given[0].shape[0]} x {given[1].shape}", functools.partial(gemm, *given))
    work()
    del device.launch, device.gemm
    for name, call in calls.items():
        replay = device.capture(lambda call=call: [call() for _ in range(REPEATS)])
        each = min(device.timed(replay)() for _ in range(3)) / REPEATS
        print(f"    {name:36} {counts[name]:3} x {each * 1e6:7.1f} us = {counts[name] * each * 1e3:6.2f} ms")


def measure(kind, reference, clips, expected, theirs):
    with our_tower(kind, reference) as (device, encode):
        for name, pixels in clips.items():
            print(f"  error on {name}: {relative_error(download(device, encode(pixels)), expected[name]):.4f}")

        def queue():
            return list(encode(clips["the image"]))

        ours = milliseconds(lambda: device.timed(queue)())
        both_ways = milliseconds(lambda: [device.download(piece) for piece in queue()])
        print(f"  {ours:.2f} ms from pixels on the host to embeddings on the GPU: {theirs / ours:.2f} times as fast")
        print(f"  {both_ways:.2f} ms with the embeddings copied to the host: {theirs / both_ways:.2f} times as fast")
        start = time.perf_counter()
        queue()
        print(f"  {1000 * (time.perf_counter() - start):.2f} ms of that for the host to queue the work", flush=True)
        print_kernels(device, queue)


def main(kinds=("cuda_portable", "cuda"), where="cuda", **geometry):
    reference, rng = Reference(where, **geometry), np.random.default_rng(0)
    clips = {name: PROCESSOR.cut(rng.integers(256, size=shape, dtype=np.uint8)) for name, shape in CLIPS.items()}
    expected = {name: reference.embeddings(pixels) for name, pixels in clips.items()}
    reference.to_bfloat16()
    print(
        f"{card_of(kinds[0]).name}; transformers {transformers.__version__}, torch {torch.__version__}, bfloat16, SDPA"
    )
    for name, pixels in clips.items():
        print(f"  error on {name}: {relative_error(reference.embeddings(pixels), expected[name]):.4f}")
    encode, wait = reference.encoder(clips["the image"]), getattr(torch, where).synchronize
    theirs = milliseconds(lambda: (encode(), wait()))
    patches = torch.zeros(clips["the image"].size // 768, 1536, dtype=torch.bfloat16, device=where)
    first_layer = milliseconds(lambda: (reference.model.patch_embed(patches), wait()))
    print(f"  {theirs:.2f} ms from patches on the GPU to embeddings there; its patch embedding takes {first_layer:.2f}")
    for kind in kinds:
        print(f"ninfer on {kind}", flush=True)
        measure(kind, reference, clips, expected, theirs)


if __name__ == "__main__":
    main()
