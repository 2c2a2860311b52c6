"""How near a model comes to this processor's INT8 limit: the rate of one large convolution on every core."""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from statistics import median

import numpy as np
import onnx

from benchmarks.bench.race import ROUNDS, feed
from engines import Detector
from engines.runtime.cpu.lowering import lower
from engines.runtime.cpu.shapes import shapes

CHANNELS, HEIGHT, WIDTH = 256, 24, 40


def multiply_adds(graph: bytes) -> int:
    """In the convolutions that every frame takes, which leaves out the box branches."""
    trunk = onnx.load_from_string(lower(graph)[0])
    shape_of = shapes(trunk) | {tensor.name: list(tensor.dims) for tensor in trunk.graph.initializer}
    return sum(
        math.prod(shape_of[node.input[1]]) * math.prod(shape_of[node.output[0]][2:])
        for node in trunk.graph.node
        if node.op_type == "Conv"
    )


def _convolution(cores: int) -> Callable[[float], float]:
    """Gives multiply-adds a second, over so many seconds."""
    import openvino as ov
    from openvino import opset13 as op

    random, limits = np.random.default_rng(0), [np.float32(it) for it in (0, 255, 0, 255)]
    image = op.parameter([1, HEIGHT, WIDTH, CHANNELS], np.uint8)
    levels = op.fake_quantize(op.transpose(op.convert(image, np.float32), [0, 3, 1, 2]), *limits, 256)
    filters = random.integers(-127, 128, (CHANNELS, CHANNELS, 3, 3), np.int8)
    weights = op.multiply(op.convert(op.constant(filters), np.float32), np.float32(0.01))
    sums = op.transpose(op.convolution(levels, weights, [1, 1], [1, 1], [1, 1], [1, 1]), [0, 2, 3, 1])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": cores, "INFERENCE_NUM_THREADS": cores}
    model = ov.Core().compile_model(ov.Model([sums], [image]), "CPU", settings)
    values = random.integers(128, size=(1, HEIGHT, WIDTH, CHANNELS), dtype=np.uint8)

    def on_one_core(seconds: float) -> float:
        request, started_s = model.create_infer_request(), time.perf_counter()
        count = sum(bool(request.infer(it, share_outputs=True)) for it in feed(repeat(values), seconds))
        return count * filters.size * HEIGHT * WIDTH / (time.perf_counter() - started_s)

    def on_all_cores(seconds: float) -> float:
        with ThreadPoolExecutor(cores) as pool:
            return sum(pool.map(on_one_core, [seconds] * cores))

    return on_all_cores


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arithmetic", description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--seconds", type=float, default=5, help="for each of the two, in turns")
    args = parser.parse_args(argv)
    limits, rates = [], []
    with Detector(args.bundle, "int8", backend="cpu", conf=1) as detector:
        convolve = _convolution(len(os.sched_getaffinity(0)))
        work = multiply_adds(detector.bundle.graph("int8"))
        frame = np.zeros((*detector.bundle.manifest.input_size[::-1], 3), np.uint8)
        for _ in range(ROUNDS):
            limits.append(convolve(args.seconds / ROUNDS))
            started_s = time.perf_counter()
            frames = len(list(detector.stream(feed(repeat(frame), args.seconds / ROUNDS))))
            rates.append(frames * work / (time.perf_counter() - started_s))
    limit, rate = median(limits), median(rates)
    figures = {"gmac_per_frame": work / 1e9, "gmac_per_s": rate / 1e9, "limit_gmac_per_s": limit / 1e9}
    print(json.dumps({name: round(it, 2) for name, it in (figures | {"share": rate / limit}).items()}))


if __name__ == "__main__":
    main()
