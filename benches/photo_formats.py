"""Times `infer` beside the reference codecs, on 12 MP photos. Prints Markdown.

A HEIC file is compared with `heif-convert`, and a directory of JPEG files with libjpeg-turbo only decoding and encoding
them on every core. It needs NumPy, Pillow, libheif-examples, libturbojpeg0 and `cargo build --release`.
"""

import argparse
import ctypes
import ctypes.util
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
SIZE = (4032, 3024)
PIXEL_COUNT = SIZE[0] * SIZE[1]
# The quality and subsampling that `infer` writes by default.
OUTPUT_QUALITY = 95
TURBOJPEG_444 = 0
TURBOJPEG_RGB = 0


def create_photo(noise_sigma: float) -> Image.Image:
    """Returns the enlarged sample, with luma noise of `noise_sigma` levels in place of fine detail."""
    pixels = np.asarray(Image.open(ROOT / "samples/hazy.jpg").resize(SIZE), dtype=np.float32)
    noise = np.random.default_rng(0).standard_normal((SIZE[1], SIZE[0], 1), dtype=np.float32)
    return Image.fromarray((pixels + noise_sigma * noise).round().clip(0, 255).astype(np.uint8))


def run_command(*arguments: str | Path) -> None:
    subprocess.run(arguments, check=True, capture_output=True)


def measure_peak_memory(*arguments: str | Path) -> int:
    """Returns the peak resident bytes. GNU time is the parent, since a child inherits its parent's peak."""
    result = subprocess.run(["time", "-f", "%M", *arguments], check=True, capture_output=True, text=True)
    return int(result.stderr.split()[-1]) * 1024


def measure_seconds(tasks: Sequence[Callable[[], object]], repeat_count: int) -> list[float]:
    """Returns the median time of each task. The tasks alternate, so that drift affects them equally."""
    times: list[list[float]] = [[] for _ in tasks]
    for _ in range(repeat_count):
        for task, task_times in zip(tasks, times, strict=True):
            start = time.perf_counter()
            task()
            task_times.append(time.perf_counter() - start)
    return [statistics.median(task_times) for task_times in times]


def transcode_files(paths: Sequence[Path], output_directory: Path) -> None:
    """Decodes each file to RGB and encodes it, with one set of buffers. ctypes releases the GIL."""
    library = ctypes.CDLL(ctypes.util.find_library("turbojpeg"))
    library.tjInitDecompress.restype = library.tjInitCompress.restype = ctypes.c_void_p
    decoder, encoder = ctypes.c_void_p(library.tjInitDecompress()), ctypes.c_void_p(library.tjInitCompress())
    pixels = np.empty(3 * PIXEL_COUNT, dtype=np.uint8)
    image = (ctypes.c_void_p(pixels.ctypes.data), SIZE[0], 0, SIZE[1], TURBOJPEG_RGB)
    output, length = ctypes.c_void_p(), ctypes.c_ulong()
    for path in paths:
        data = path.read_bytes()
        if library.tjDecompress2(decoder, data, ctypes.c_ulong(len(data)), *image, 0) or library.tjCompress2(
            encoder, *image, ctypes.byref(output), ctypes.byref(length), TURBOJPEG_444, OUTPUT_QUALITY, 0
        ):
            raise RuntimeError(f"libjpeg-turbo failed on {path}")
        (output_directory / path.name).write_bytes(ctypes.string_at(output, length.value))
    library.tjFree(output)
    library.tjDestroy(decoder)
    library.tjDestroy(encoder)


def compare_jpeg(engine: Path, directory: Path, noise_sigma: float, file_count: int, repeat_count: int) -> None:
    input_directory, output_directory = directory / f"jpeg-{noise_sigma}", directory / "results"
    input_directory.mkdir()
    output_directory.mkdir(exist_ok=True)
    paths = [input_directory / f"{index}.jpg" for index in range(file_count)]
    create_photo(noise_sigma).save(paths[0], quality=93, subsampling="4:2:0")
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    thread_count = len(os.sched_getaffinity(0))

    def run_baseline() -> None:
        with ThreadPoolExecutor(thread_count) as pool:
            partitions = [paths[index::thread_count] for index in range(thread_count)]
            list(pool.map(lambda partition: transcode_files(partition, output_directory), partitions))

    command = (engine, "infer", "--device=cpu", "--overwrite", input_directory, "-o", output_directory)
    seconds, baseline_seconds = measure_seconds([lambda: run_command(*command), run_baseline], repeat_count)
    description = f"{file_count} of {paths[0].stat().st_size / 1e6:.1f} MB"
    print(f"| {description} | {seconds:.2f} s | {baseline_seconds:.2f} s | {seconds / baseline_seconds:.2f} |")


def compare_heic(engine: Path, directory: Path, path: Path, repeat_count: int) -> None:
    output = directory / "result.jpg"
    command = (engine, "infer", "--device=cpu", "--overwrite", path, "-o", output)
    tasks = [lambda: run_command(*command), lambda: run_command("heif-convert", path, directory / "converted.jpg")]
    seconds, baseline_seconds = measure_seconds(tasks, repeat_count)
    peak_bytes = measure_peak_memory(*command)
    width, height = Image.open(output).size
    print(f"| {path.name} | {seconds:.2f} s | {baseline_seconds:.2f} s | {peak_bytes / (width * height):.1f} |")


def create_heic(directory: Path) -> Path:
    source, path = directory / "source.jpg", directory / "display-p3.heic"
    create_photo(2).save(source, quality=95)
    colour_options = ["--colour_primaries", "12", "--transfer_characteristic", "13"]
    run_command("heif-enc", "-q", "50", "-p", "preset=ultrafast", *colour_options, source, "-o", path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=["heic", "jpeg"])
    parser.add_argument("photos", nargs="*", type=Path, help="HEIC files to time instead of a generated one")
    parser.add_argument("--engine", type=Path, default=ROOT / "target/release/tnet-engine")
    parser.add_argument("--file-count", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if options.format == "heic":
            print("| File | `infer` | `heif-convert` | Peak bytes per pixel |\n| --- | --- | --- | --- |")
            for path in options.photos or [create_heic(directory)]:
                compare_heic(options.engine, directory, path, options.repeats)
        else:
            print("| Files | `infer` | libjpeg-turbo | Ratio |\n| --- | --- | --- | --- |")
            for noise_sigma in [2, 8]:
                compare_jpeg(options.engine, directory, noise_sigma, options.file_count, options.repeats)


if __name__ == "__main__":
    main()
