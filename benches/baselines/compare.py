"""Times the engine beside CPU baselines, on the same weights and pixels, at K = 3. Prints Markdown.

`engine` and `openvino-default` select their own precision. `torch-bf16` uses autocast, and runs by default only
on a CPU with bf16 instructions. All other columns are fp32.

For a GPU, use scripts/gpu-check.

Rows:
  infer:WxH        host pixels to host pixels
  step:NxWxH       a training step with Adam; paper:NxWxH adds the perceptual loss
  threads          the engine on one thread and on all
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmark import (
    BF16_BASELINES,
    Measurement,
    find_fastest,
    format_milliseconds,
    format_table_header,
    format_table_row,
    measure_interleaved,
    start_baselines,
    start_engine,
)
from job import Job
from process import BenchmarkError

ROOT = Path(__file__).parents[2]
IMAGE_SIZES = ["128x128", "256x256", "333x251", "620x460", "1281x719", "1920x1080"]
ROWS = [*(f"infer:{size}" for size in IMAGE_SIZES), "step:4x128x128", "paper:4x128x128", "threads"]
QUICK_ROWS = ["infer:128x128", "infer:333x251", "step:4x128x128"]
BASELINES = ["openvino", "openvino-default", "onnxruntime", "torch", "torch-bf16", "torch-nchw", "torch-compile"]
SAMPLE_SECONDS = 0.2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="default: all")
    parser.add_argument("--quick", action="store_true", help="fewer rows and rounds, and no torch.compile")
    parser.add_argument("--baselines", help=f"comma-separated, from {', '.join(BASELINES)}")
    parser.add_argument("--avx2", action="store_true", help="limit all to AVX2; omits ONNX Runtime, which cannot be")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, help="samples for each implementation; the median is reported")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each row, including compilation")
    parser.add_argument("--bench", type=Path, help="a prebuilt benches/engine binary; default: build it")
    return parser.parse_args()


def build_bench_binary() -> Path:
    command = ["cargo", "build", "--release", "--bench", "engine", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    executables = (message for message in messages if message.get("executable"))
    return next(Path(message["executable"]) for message in executables if message["target"]["name"] == "engine")


def has_bf16_instructions() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "bf16" in cpu_info.read_text()


def format_speed_up(engine: Measurement, baselines: list[Measurement]) -> str:
    fastest = find_fastest(baselines)
    return f"{fastest.seconds / engine.seconds:.2f}x {fastest.name}" if fastest else "-"


class Comparison:
    def __init__(self, options: argparse.Namespace, directory: str) -> None:
        self.base_job = Job(threads=options.threads, avx2=options.avx2, directory=directory)
        self.binary: Path = options.bench or build_bench_binary()
        self.round_count: int = options.rounds or (3 if options.quick else 7)
        self.timeout: float = options.timeout
        names = [name for name in BASELINES if not (options.avx2 and "onnx" in name)]
        names = [name for name in names if not (options.quick and ("compile" in name or "nchw" in name))]
        if options.avx2 or not has_bf16_instructions():
            names.remove("torch-bf16")
        self.baselines: list[str] = options.baselines.split(",") if options.baselines else names
        self.versions: dict[str, str] = {}
        subprocess.run([self.binary, "export", self.base_job.to_json()], check=True)

    def measure_jobs(self, engine_jobs: list[Job], baselines: list[str]) -> list[Measurement]:
        deadline = time.monotonic() + self.timeout
        with ExitStack() as stack:
            workers = {
                f"engine-{index}": stack.enter_context(start_engine(self.binary, job, deadline))
                for index, job in enumerate(engine_jobs)
            }
            for name in baselines:
                workers[name] = stack.enter_context(start_baselines([name], engine_jobs[0]))
                workers[name].receive_message(deadline)
            measurements = measure_interleaved(workers, self.round_count, SAMPLE_SECONDS, deadline)
        for measurement in measurements:
            if measurement.error:
                print(f"{measurement.name} failed: {measurement.error}", file=sys.stderr)
            else:
                name = measurement.name if measurement.name in BF16_BASELINES else measurement.name.split("-")[0]
                self.versions[name] = measurement.metadata["version"]
        return measurements

    def compare_baselines(self, row: str) -> str:
        job = self.base_job.with_row(row)
        names = [name for name in self.baselines if job.workload == "infer" or name.startswith("torch")]
        engine_jobs = [job, replace(job, full_precision=True)] if job.workload == "infer" else [job]
        measurements = self.measure_jobs(engine_jobs, names)
        engine, fp32_engine = measurements[0], measurements[len(engine_jobs) - 1]
        baselines = measurements[len(engine_jobs) :]
        by_name = {baseline.name: baseline for baseline in baselines}
        precision = " int16" if engine.metadata["is_quantised"] else ""
        cells = [row, format_milliseconds(engine) + precision, format_milliseconds(fp32_engine)]
        cells += map(format_milliseconds, map(by_name.get, self.baselines))
        fp32_baselines = [baseline for baseline in baselines if baseline.name not in BF16_BASELINES]
        cells += [format_speed_up(engine, fp32_baselines), format_speed_up(engine, baselines)]
        return format_table_row([*cells, f"{engine.metadata['memory_bytes'] / 1e6:.0f}"])

    def compare_thread_counts(self) -> str:
        lines = []
        for row in ("infer:128x128", "infer:620x460", "step:4x128x128"):
            job = self.base_job.with_row(row)
            parallel, serial = self.measure_jobs([job, replace(job, threads=1)], [])
            lines.append(f"- {row}: {job.threads} threads are {serial.seconds / parallel.seconds:.2f}x one")
        return "\n".join(lines)


def main() -> int:
    options, failure_count = parse_arguments(), 0
    rows = options.rows or (QUICK_ROWS if options.quick else ROWS)
    with tempfile.TemporaryDirectory() as directory:
        comparison = Comparison(options, directory)
        if any(row != "threads" for row in rows):
            ratios = ["over the fastest fp32", "over the fastest"]
            print(format_table_header(["ms", "engine", "engine-fp32", *comparison.baselines, *ratios, "engine's MB"]))
        for row in sorted(rows, key=lambda row: row == "threads"):
            try:
                text = comparison.compare_thread_counts() if row == "threads" else comparison.compare_baselines(row)
                print(text, flush=True)
            except (BenchmarkError, OSError) as error:
                print(f"{row} failed: {error}", file=sys.stderr)
                failure_count += 1
    if comparison.versions:
        versions = "; ".join(f"{name}: {version}" for name, version in comparison.versions.items())
        print(f"\nMedians of {comparison.round_count} interleaved rounds. {versions}.")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
