"""A program that ends with its detector open and frames in flight."""

import atexit
import sys
from pathlib import Path


def main(folder, machine):
    checks, futures = [], []

    def report():
        for check in checks:
            check()
        print("answered", sum(future.done() and not future.exception() for future in futures))

    # Exit handlers run in reverse, and the first import below may register the one that closes the detector.
    atexit.register(report)
    from benchmarks.gpu import stand_in
    from engines import Detector
    from tests.engines.tensorrt import fake_cuda, fake_tensorrt, simulator, tiny

    if machine == "hardware":
        sys.modules.update(stand_in.modules())
    else:
        gpu = simulator.Simulator(integrated=machine == "jetson")
        trt = fake_tensorrt.FakeTensorRT(gpu, "10.3.0" if machine == "jetson" else "rtx1.7")
        sys.modules.update(fake_tensorrt.stand_in_modules(trt, fake_cuda.compile_for_host(folder)))
        checks.append(gpu.verify)
    detector = Detector(folder / "tiny.bundle", "fp16", backend="tensorrt")
    futures += [detector.submit(tiny.picture(seed)) for seed in range(9)]
    return detector


if __name__ == "__main__":
    left_open = main(Path(sys.argv[1]), sys.argv[2])
