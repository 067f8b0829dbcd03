"""Checks and times everything on this device, in under ten minutes and with no download.

    python -m benchmarks.speed.device FOLDER

Time on a GPU may end at any moment, so each step is a process that writes to FOLDER as it goes, and
that is ended at its limit. First the tests run side by side, while PyTorch compiles the peers. Then
the networks are timed with the device to themselves, the most telling figures first. On a CPU it
does the same with small networks and few tests. It needs the extras `dev` and `benchmarks`.
"""

import argparse
import concurrent.futures
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

_SECONDS = 580  # For all the steps.
_SECONDS_SIDE_BY_SIDE = 170
_TESTS = {
    "audit": ["tests/guards/test_audit.py"],
    "cascades": ["tests/sampling/test_cascade.py"],
    "gradients": ["tests/certification/test_gradients.py"],
    "folding": ["tests/backend/test_gauges.py", "tests/guards/test_nans.py"],
    "quantize": ["tests/quantization"],
    "pytorch": ["tests/pytorch/test_cuda.py", "tests/pytorch/test_precision.py"],
}


class Step(NamedTuple):
    """The arguments of one run of Python, and its limit in seconds."""

    name: str
    arguments: list[str]
    seconds: float = _SECONDS_SIDE_BY_SIDE


def side_by_side(folder: Path, on_gpu: bool) -> list[Step]:
    """All that is not timed."""
    steps = [Step("check", ["-m", "smoothjax", "check", "statistics", "tails", "nans"])]
    for name, paths in _TESTS.items():
        if on_gpu or name == "folding":
            steps.append(Step(f"test-{name}", ["-m", "pytest", "-v", "--as-shipped", *paths]))
    for network in ("resnet110", "resnet50") if on_gpu else ():
        for peer in ("compiled", "frozen-half"):
            arguments = _speed(folder / "compiling.jsonl", network, peer)
            steps.append(Step(f"compile-{network}-{peer}", [*arguments, "--rounds", "0"]))
    return steps


def timings(folder: Path, on_gpu: bool) -> list[Step]:
    usual = "float32 compiled float16 frozen-half bfloat16"
    # A variant that XLA cannot run may end its process, so the least tried come last.
    defaults = "float32 float32/unfolded float32/unpadded"
    options = "float32 float32/command-buffers float32/convolution-fusion"
    if on_gpu:
        plan = [("resnet110", usual, 130), ("resnet50", usual, 130)]
        plan += [("resnet20", defaults, 50), ("mlp", "float32 float32/dataset", 40)]
        plan += [("resnet20", options, 50)]
    else:
        plan = [("lenet", "float32 bfloat16 int8 loop", 130), ("lenet", defaults, 50)]
        plan += [("mlp", "float32 float32/dataset", 40), ("lenet", options, 50)]

    steps = []
    for number, (network, contenders, seconds) in enumerate(plan, start=1):
        name = f"time-{number}-{network}"
        arguments = _speed(folder / f"{name}.jsonl", network, contenders)
        steps.append(Step(name, [*arguments, "--votes", "--rounds", "2"], seconds))
    return steps


def _speed(results: Path, network: str, contenders: str) -> list[str]:
    only = ["--only", *contenders.split()]
    return ["-m", "benchmarks.speed", network, "--results", str(results), *only]


def run(step: Step, folder: Path, deadline: float) -> bool:
    """Whether it succeeded in time. Its output goes to a file, line by line."""
    start = time.monotonic()
    with (folder / f"{step.name}.txt").open("w") as file:
        try:
            finished = subprocess.run(
                [sys.executable, "-u", *step.arguments],
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=max(min(step.seconds, deadline - start), 0),
                check=False,
            )
            verdict = "ok" if finished.returncode == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
    print(f"{step.name}: {verdict}, {time.monotonic() - start:.0f} s", flush=True)
    return verdict == "ok"


def _has_gpu() -> bool:
    """Another process asks, so that this one holds none of the GPU's memory."""
    code = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "gpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The steps share the GPU.
    os.environ["HF_HUB_OFFLINE"] = "1"
    start = time.monotonic()
    on_gpu = _has_gpu()

    steps = side_by_side(folder, on_gpu)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        deadline = start + _SECONDS_SIDE_BY_SIDE
        passed = list(pool.map(lambda step: run(step, folder, deadline), steps))
    for step in timings(folder, on_gpu):
        passed.append(run(step, folder, start + _SECONDS))
        print((folder / f"{step.name}.txt").read_text(), flush=True)
    if not all(passed):
        raise SystemExit(f"Not every step succeeded. Their outputs are in {folder}.")


if __name__ == "__main__":
    main()
