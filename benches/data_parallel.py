"""Times `train` in one single-threaded process, and in several under torchrun. Needs the package and PyTorch.

Other options are passed to `train`.
"""

from __future__ import annotations

import argparse
import csv
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLE_PATH = Path(__file__).resolve().parents[1] / "samples/hazy.jpg"
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
# These steps include compilation and SOAP's synchronous updates.
WARM_UP_STEPS = 10


def measure_step_milliseconds(launcher: list[str], options: list[str], directory: Path) -> float:
    run_directory = tempfile.mkdtemp(dir=directory)
    command = [sys.executable, *launcher, "-m", "tnet_engine", "train", "--clear", str(directory / "photos")]
    process = subprocess.run([*command, "--out", run_directory, *options], capture_output=True, text=True, check=False)
    if process.returncode != 0:
        sys.exit(process.stderr)
    with Path(run_directory, "log.csv").open() as file:
        return statistics.mean(float(row["step_ms"]) for row in list(csv.DictReader(file))[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2)
    defaults = {"device": "cpu", "threads": "1", "steps": "50", "batch": "8", "crop": "96", "stages": "1"}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, help=f"default: {default}")
    arguments, options = parser.parse_known_args()
    options += [f"--{name}={getattr(arguments, name)}" for name in defaults]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "photos").mkdir()
        shutil.copy(SAMPLE_PATH, directory / "photos/photo.jpg")
        single = measure_step_milliseconds([], options, directory)
        parallel = measure_step_milliseconds([*TORCHRUN, f"--nproc-per-node={arguments.ranks}"], options, directory)
    print(
        f"one process: {single:.1f} ms per step; {arguments.ranks} ranks: {parallel:.1f} ms; {single / parallel:.2f}x"
    )


if __name__ == "__main__":
    main()
