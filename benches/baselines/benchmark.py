"""Times implementations in interleaved rounds, so that clock and load drift affects them equally.

A worker process hosts one or more named implementations, and exchanges lines of JSON. It sends `{}` when it has
started, then answers each request, or replies with `{"error": ...}`:

  {"command": "load", "name": ...}                          the first iteration, with any autotuning -> "version"
  {"command": "time", "name": ..., "iteration_count": ...}  -> "seconds" for each iteration
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from job import Job
from process import BenchmarkError, Message, Process

AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
# Lets the previous implementation's threads stop spinning.
PAUSE_SECONDS = 0.05
# The tolerance between a baseline's 8-bit output and the engine's, which allows for fp16.
MAX_PIXEL_DIFFERENCE = 3
# Baselines that may compute in bf16, whose rounding is 8 times that of fp16.
BF16_BASELINES = {"openvino-default", "torch-bf16"}


@dataclass
class Measurement:
    name: str
    # Seconds for each iteration, one value for each round.
    samples: list[float] = field(default_factory=list)
    metadata: Message = field(default_factory=dict)
    error: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def start_engine(
    binary: Path, job: Job, deadline: float, environment: Mapping[str, str] | None = None, log: TextIO | None = None
) -> Process:
    """Starts the engine's worker, and waits until it has opened the device."""
    process = Process([binary, "serve", job.to_json()], environment, log)
    process.receive_message(deadline)
    return process


def start_baselines(names: Sequence[str], job: Job, log: TextIO | None = None) -> Process:
    """Starts one worker for all of `names`. The caller must receive its start message."""
    command = [sys.executable, str(Path(__file__).with_name("serve.py")), ",".join(names), job.to_json()]
    return Process(command, AVX2_ENVIRONMENT if job.avx2 else {}, log)


def measure_interleaved(
    workers: Mapping[str, Process], round_count: int, sample_seconds: float, deadline: float
) -> list[Measurement]:
    """Times each implementation in `workers`. The first is the engine: it writes the input and the expected output.

    If the engine gives no sample, its error is raised. Other errors are recorded beside the earlier samples.
    """
    measurements = [Measurement(name) for name in workers]
    iteration_counts: dict[str, int] = {}

    def time_iterations(name: str, iteration_count: int) -> float:
        time.sleep(PAUSE_SECONDS)
        request = {"command": "time", "name": name, "iteration_count": iteration_count}
        return float(workers[name].send_request(request, deadline)["seconds"])

    def load_implementation(measurement: Measurement) -> None:
        name, start = measurement.name, time.monotonic()
        measurement.metadata = workers[name].send_request({"command": "load", "name": name}, deadline)
        measurement.metadata["load_seconds"] = time.monotonic() - start
        iteration_counts[name] = max(1, int(sample_seconds / time_iterations(name, 1)))

    for round_index in range(round_count):
        for measurement in (measurement for measurement in measurements if not measurement.error):
            try:
                if round_index == 0:
                    load_implementation(measurement)
                measurement.samples.append(time_iterations(measurement.name, iteration_counts[measurement.name]))
                tolerance = MAX_PIXEL_DIFFERENCE * (8 if measurement.name in BF16_BASELINES else 1)
                if not (difference := measurement.metadata.get("difference", 0)) <= tolerance:
                    raise BenchmarkError(f"its output differs from the engine's by {difference}/255")
            except BenchmarkError as error:
                if measurement is measurements[0] and not measurement.samples:
                    raise
                measurement.error = str(error)
    return measurements


def find_fastest(measurements: Sequence[Measurement]) -> Measurement | None:
    return min((each for each in measurements if each.samples), key=lambda each: each.seconds, default=None)


def format_milliseconds(measurement: Measurement | None) -> str:
    if measurement is None:
        return "-"
    if not measurement.samples:
        return "failed"
    return f"{measurement.seconds * 1e3:.2f}" + (", then failed" if measurement.error else "")


def format_table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_table_header(headings: Sequence[str]) -> str:
    return f"{format_table_row(headings)}\n{format_table_row(['---'] * len(headings))}"
