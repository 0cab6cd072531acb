"""Dehazes a directory's JPEG, PNG, TIFF, WebP and BMP photos with Ray Data, keeping relative paths and metadata.

It runs locally unless RAY_ADDRESS is set. On a cluster, both directories must be on a shared file system.
"""

import argparse
import os
from pathlib import Path

import ray

import tnet_engine

PHOTO_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
BATCH_SIZE = 8


def list_jobs(input_directory: Path, output_directory: Path) -> list[dict[str, str]]:
    """Returns a row for each photo in `input_directory`, except hidden files and those in `output_directory`."""
    jobs = []
    for path in sorted(input_directory.rglob("*")):
        relative = path.relative_to(input_directory)
        is_excluded = path.is_relative_to(output_directory) or any(part.startswith(".") for part in relative.parts)
        if path.suffix.lower() in PHOTO_SUFFIXES and path.is_file() and not is_excluded:
            jobs.append({"source": str(path), "destination": str(output_directory / relative)})
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--actors", type=int, default=1, help="the number of engines")
    parser.add_argument("--gpus-per-actor", type=float, default=0)
    arguments = parser.parse_args()
    jobs = list_jobs(arguments.input_directory.resolve(), arguments.output_directory.resolve())
    if not jobs:
        parser.error("input_directory has no photos outside output_directory")

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(address=os.environ.get("RAY_ADDRESS", "local"), include_dashboard=False)
    device = "cuda" if arguments.gpus_per_actor else "cpu"
    results = ray.data.from_items(jobs).map_batches(
        tnet_engine.BatchDehazer,
        fn_constructor_kwargs={"column": "source", "destination_column": "destination", "device": device},
        compute=ray.data.ActorPoolStrategy(size=arguments.actors),
        batch_size=BATCH_SIZE,
        num_cpus=1,
        num_gpus=arguments.gpus_per_actor,
    )
    print(f"{results.materialize().count()} results are in {arguments.output_directory}")


if __name__ == "__main__":
    main()
