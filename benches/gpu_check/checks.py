"""The correctness sections, which run in parallel."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from config import PROGRAM, PROGRAM_DIRECTORY
from process import BenchmarkError, Command, Process, run_command
from report import SectionSkippedError


@dataclass(frozen=True)
class TestSelection:
    binary: str
    filters: list[str]
    # Test names that contain any of these are excluded.
    excluded: list[str]
    # One fast test, for a dry run.
    dry_run_filter: str
    thread_count: int = 1


# Every test name that this program depends on.
TEST_SELECTIONS = {
    "wrappers": TestSelection("test-emulator", ["wrappers::every_wrapper"], [], "wrappers::every_wrapper"),
    "kernels": TestSelection("test-engine", ["::cuda"], [], "max_pool_matches_reference::cuda", thread_count=4),
    "cuda": TestSelection(
        "test-cuda",
        ["kernels::", "runs::", "commands::", "autotune::autotuned", "batching::output_is_bit", "batching::overflow"],
        ["emulator"],
        "runs::out_of_range_parameters",
    ),
    # Whole models are too slow under a sanitizer, and launch no other kernels.
    "sanitizer": TestSelection(
        "test-engine",
        ["::cuda"],
        ["every_variant", "any_size", "golden_default", "recomputation"],
        "max_pool_matches_reference::cuda",
    ),
}
SANITIZERS = ["memcheck", "racecheck", "initcheck", "synccheck"]
CHECK_SECTIONS = ["doctor", "wrappers", "kernels", "cuda", *SANITIZERS]


def find_sanitizer() -> str:
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin", str(PROGRAM_DIRECTORY / "bin")])
    if sanitizer := shutil.which("compute-sanitizer", path=search_path):
        return sanitizer
    raise SectionSkippedError("compute-sanitizer was not found: use `scripts/gpu-check pack --sanitizer`")


def check_filters_match(selection: TestSelection, deadline: float) -> None:
    """Fails if a renamed test has left a filter without a match, which the test harness would accept."""
    test_names = run_command([PROGRAM_DIRECTORY / selection.binary, "--list"], deadline)
    for pattern in [*selection.filters, *selection.excluded, selection.dry_run_filter]:
        if pattern not in test_names:
            raise BenchmarkError(f"no test in {selection.binary} matches {pattern!r}")


def run_check(section: str, dry_run: bool, cache_directory: Path, deadline: float, log: TextIO) -> str:
    """`cache_directory` must differ from the timed phase's, which must not reuse autotuning from a busy GPU."""
    environment = {
        "XDG_CACHE_HOME": str(cache_directory),
        "TNET_TEST_GPU": "" if dry_run else "real",
        "TNET_TEST_PROGRAM": str(PROGRAM),
        "TNET_TEST_WRAPPERS": str(PROGRAM_DIRECTORY / "wrappers.fatbin"),
    }

    def run_logged(command: Command) -> None:
        with Process(command, environment, log, stdout=log) as process:
            process.wait_for_exit(deadline)

    if section == "doctor":
        run_logged([PROGRAM, "doctor", "--device", "cuda"])
        return ""
    selection = TEST_SELECTIONS["sanitizer" if section in SANITIZERS else section]
    prefix = []
    if section in SANITIZERS and not dry_run:
        options = f"--tool {section} --error-exitcode 1 --print-limit 20 --report-api-errors no"
        prefix = [find_sanitizer(), *options.split()]
    if dry_run:
        check_filters_match(selection, deadline)
        if section in SANITIZERS:
            raise SectionSkippedError("compute-sanitizer needs a real GPU")
    filters = [selection.dry_run_filter] if dry_run else selection.filters
    arguments = [*filters, *(f"--skip={name}" for name in selection.excluded)]
    run_logged([*prefix, PROGRAM_DIRECTORY / selection.binary, *arguments, f"--test-threads={selection.thread_count}"])
    summaries = re.findall(r"^test result: ok\. (\d+) passed", Path(log.name).read_text(errors="replace"), re.MULTILINE)
    if not summaries or summaries[-1] == "0":
        raise BenchmarkError(f"no test in {selection.binary} matches {filters}")
    return f"{summaries[-1]} passed"
