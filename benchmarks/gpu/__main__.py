"""Prove and time the CUDA path on this machine's GPU. Run it in a checkout.

Where TensorRT is not installed, PyTorch runs the same network in the engine's place.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import stand_in
from engines.runtime.backend import has_gpu

ROOT = Path(__file__).parents[2]
SANITIZERS = ("memcheck", "racecheck", "initcheck")
STEPS = ("tests", *SANITIZERS, "sensors", "speed", "engines")
Command = list[str | Path | float]


def _commands(step: str, args: argparse.Namespace) -> list[Command] | str:
    """What a step runs, or why it cannot."""
    python: Command = [sys.executable, "-m"]
    pytest: Command = [*python, "pytest", "-m", "gpu", "-v", "-p", "no:cacheprovider"]
    if step == "tests":
        return [[*pytest, ROOT / "tests/engines/tensorrt", ROOT / "tests/engines/training/test_forward.py"]]
    if step in SANITIZERS:
        if not (sanitizer := shutil.which("compute-sanitizer")):
            return "compute-sanitizer, from the CUDA toolkit, is not on the PATH"
        # cuda-bindings asks the driver for every function that it knows, and some are always missing.
        options = [f"--tool={step}", "--error-exitcode=1", "--report-api-errors=no"]
        return [[sanitizer, *options, *pytest, ROOT / "tests/engines/tensorrt/test_kernels.py"]]
    if step == "sensors":
        return [[*python, "benchmarks.gpu.power"]] if shutil.which("nvidia-smi") else "there is no nvidia-smi"
    if args.weights is None:
        return "it needs --weights"
    if step == "speed":
        given: Command = ["--weights", args.weights, "--seconds", args.seconds]
        given += ["--photos", args.photos] if args.photos else []
        return [[*python, "benchmarks.gpu.speed", *given, "--out", args.out / "speed.json"]]
    if stand_in.is_needed() or args.data is None:
        return "it needs TensorRT and --data"
    leafscout, bundle = Path(sys.executable).with_name("leafscout"), args.out / "engines.bundle"
    against: Command = ["--against", "ultralytics", "--weights", args.weights]
    return [
        [leafscout, "build", args.weights, "--data", args.data, "--frame", "1920x1080", "--out", bundle],
        [leafscout, "bench", bundle, "--data", args.data, *against, "--out", args.out / "engines.json"],
    ]


def run_step(commands: list[Command], log: Path, timeout_s: float) -> str:
    deadline = time.monotonic() + timeout_s
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    with log.open("w") as file:
        for command in commands:
            process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=environment, start_new_session=True
            )
            try:
                if process.wait(deadline - time.monotonic()):
                    return "FAILED"
            except subprocess.TimeoutExpired:
                return "TIMED OUT"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="default: all")
    add("--weights", type=Path, help="a YOLO checkpoint, for speed and engines")
    add("--photos", type=Path, help="a folder of .jpg files to make frames of; default: a drawn row")
    add("--data", type=Path, help="the checkpoint's dataset, for engines")
    add("--seconds", type=float, default=5, help="for each figure of speed; default: %(default)s")
    add("--timeout", type=float, default=3600, help="seconds for each step; default: %(default)s")
    add("--out", type=Path, default=Path("runs/gpu"), help="for logs and figures; default: %(default)s")
    args = parser.parse_args()
    if not has_gpu():
        parser.exit(1, "This machine has no NVIDIA GPU\n")
    args.out.mkdir(parents=True, exist_ok=True)
    if stand_in.is_needed():
        print("TensorRT is not installed: PyTorch stands in for the engine", flush=True)
    failed = False
    for step in args.steps:
        commands, log, started = _commands(step, args), args.out / f"{step}.log", time.monotonic()
        if isinstance(commands, str):
            print(f"{step}: NOT RUN, as {commands}", flush=True)
            continue
        outcome = run_step(commands, log, args.timeout)
        failed |= outcome != "passed"
        print(f"{step}: {outcome} in {time.monotonic() - started:.0f} s, see {log}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
