"""Times each Python call and the equivalent Rust call on the CPU, in alternating rounds. Prints the fastest rounds."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tnet_engine

ROOT = Path(__file__).parents[1]
SIZES = {"64x64": (64, 64), "2.4MP": (1900, 1264), "24MP": (6000, 4000)}
ROUND_SECONDS = 0.01
TRAINING_OPTIONS: dict[str, Any] = {"steps": 20, "crop": 64, "batch": 1, "stages": 1, "device": "cpu"}


def build_rust_benchmark() -> str:
    command = ["cargo", "build", "--release", "--workspace", "--bench=library_calls", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(item["executable"] for item in messages if item.get("target", {}).get("name") == "library_calls")


def write_pair(directory: Path, size: tuple[int, int]) -> None:
    hazy = Image.open(ROOT / "samples/hazy.jpg").resize(size)
    for name, image in [("hazy", hazy), ("clear", tnet_engine.dehaze(hazy, device="cpu"))]:
        (directory / name).mkdir(parents=True)
        image.save(directory / name / "0.jpg", quality=95)


def create_calls(directory: Path) -> dict[str, Callable[[], object]]:
    dehazer = tnet_engine.Dehazer(device="cpu")
    hazy_path, output_path = directory / "hazy/0.jpg", directory.with_name("output.jpg")
    image = Image.open(hazy_path)
    hazy, clear = np.asarray(image), np.asarray(Image.open(directory / "clear/0.jpg"))

    def dehaze_file() -> None:
        dehazer.dehaze_file(hazy_path, output_path)
        output_path.unlink()

    return {
        "dehaze_array": lambda: dehazer(hazy),
        "dehaze_pillow": lambda: dehazer(image),
        "dehaze_path": lambda: dehazer(hazy_path),
        "dehaze_file": dehaze_file,
        "psnr": lambda: tnet_engine.psnr(hazy, clear),
        "ssim": lambda: tnet_engine.ssim(hazy, clear),
        "evaluate": lambda: tnet_engine.evaluate(directory, dehazer),
    }


def time_python_call(call: Callable[[], object], iteration_count: int) -> float:
    start = time.perf_counter()
    for _ in range(iteration_count):
        call()
    return (time.perf_counter() - start) / iteration_count


def time_rust_call(process: subprocess.Popen[str], name: str, iteration_count: int) -> float:
    assert process.stdin and process.stdout
    print(name, iteration_count, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def time_training_steps(pairs: Path) -> tuple[float, float]:
    """Returns the seconds per step of the command, which runs no Python, and of `train` with a callback."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "tnet_engine", "train", f"--data={pairs}", f"--out={directory}/rust"]
        command += ["--json", *(f"--{name}={value}" for name, value in TRAINING_OPTIONS.items())]
        expected = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        actual = tnet_engine.train(f"{directory}/python", data=pairs, on_step=id, **TRAINING_OPTIONS)
    return expected["seconds"] / actual.steps, actual.seconds / actual.steps


def print_row(name: str, size_name: str, rounds: list[tuple[float, float]]) -> None:
    rust, python = (1000 * min(times) for times in zip(*rounds, strict=True))
    overhead = f"{python - rust:+.3f} ms ({python / rust - 1:+.1%})"
    print(f"| {name} | {size_name} | {rust:.3f} | {python:.3f} | {overhead} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", help="the calls to time [default: all]")
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--rust-benchmark", help="the library_calls executable [default: built with cargo]")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "there is only one scene")
    executable = arguments.rust_benchmark or build_rust_benchmark()
    print("| Call | Size | Rust, ms | Python, ms | Overhead |\n| --- | --- | --- | --- | --- |")
    for size_name in arguments.size or SIZES:
        with tempfile.TemporaryDirectory() as directory:
            pairs = Path(directory, "pairs")
            write_pair(pairs, SIZES[size_name])
            with subprocess.Popen(
                [executable, pairs], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            ) as rust:
                for name, call in create_calls(pairs).items():
                    if arguments.calls and name not in arguments.calls:
                        continue
                    time_python_call(call, 1)
                    count = max(1, int(ROUND_SECONDS / time_rust_call(rust, name, 2)))
                    rounds = [
                        (time_rust_call(rust, name, count), time_python_call(call, count))
                        for _ in range(arguments.rounds)
                    ]
                    print_row(name, size_name, rounds)
            if size_name == "64x64" and (not arguments.calls or "train" in arguments.calls):
                print_row("train, per step", size_name, [time_training_steps(pairs) for _ in range(arguments.rounds)])


if __name__ == "__main__":
    main()
