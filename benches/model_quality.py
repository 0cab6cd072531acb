#!/usr/bin/env python3
"""Prints a model's accuracy, its stability under JPEG compression and in video, and its effect on real photos.

DIR holds val/ (hazy/clear pairs), real/ (photos of real haze) and, for --sots, sots/indoor/ and sots/outdoor/.

Requires ffmpeg, and: pip install numpy pillow
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image, ImageOps

PHOTO_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
MAX_LONGER_SIDE = 512
JPEG_QUALITY = 75
# Results are compared after shrinking by this factor, which averages out the compression error itself.
STABILITY_SHRINK_FACTOR = 8
# For the dark channel and the local contrast.
PATCH_SIZE = 15
# A pixel is crushed if no channel exceeds this level.
CRUSHED_LEVEL = 8
# Caps the PSNR of identical images, so that percentiles stay finite.
MAX_PSNR = 100.0
VIDEO_COUNT = 4
VIDEO_FRAME_COUNT = 30
VIDEO_FRAME_RATE = 30
# Gaussian noise that differs in every frame, with a fixed seed.
VIDEO_NOISE_FILTER = "noise=alls=6:allf=t:all_seed=1"
SHEET_CELL_SIZE = (400, 300)
SHEET_PAIRS_PER_ROW = 2


def run_program(program: str | Path, *arguments: str | Path) -> bytes:
    """Returns the program's standard output, or exits if it fails."""
    try:
        result = subprocess.run([program, *arguments], capture_output=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{program} {arguments[0]} exited with {result.returncode}:\n{result.stderr.decode(errors='replace')}")
    return result.stdout


def run_ffmpeg(*arguments: str | Path) -> bytes:
    return run_program("ffmpeg", "-nostdin", "-v", "error", *arguments)


@dataclass(frozen=True)
class Engine:
    """The tnet-engine executable, with the flags that every command gets."""

    program: Path
    flags: list[str]

    def run_command(self, *arguments: str | Path) -> str:
        return run_program(self.program, *arguments, *self.flags).decode()

    def evaluate_psnr(self, directory: Path) -> float:
        psnr = json.loads(self.run_command("eval", directory, "--json"))["psnr"]
        return math.inf if psnr is None else float(psnr)

    def dehaze_images(self, images: list[Image.Image], suffix: str = ".png") -> list[Image.Image]:
        """Saves the images in the format of suffix, and returns the lossless results."""
        with tempfile.TemporaryDirectory() as temporary:
            input_directory, output_directory = Path(temporary, "input"), Path(temporary, "output")
            input_directory.mkdir()
            for index, image in enumerate(images):
                image.save(input_directory / f"{index:06}{suffix}", quality=JPEG_QUALITY, compress_level=1)
            self.run_command("infer", input_directory, "-o", output_directory, "--format", "png")
            return load_photos(output_directory)


def load_photos(directory: Path) -> list[Image.Image]:
    """Returns the photos in name order, without metadata, with a longer side of at most MAX_LONGER_SIDE."""
    photos = []
    for path in sorted(directory.glob("*")):
        if path.suffix.lower() in PHOTO_SUFFIXES:
            with Image.open(path) as stored:
                photo = ImageOps.exif_transpose(stored).convert("RGB")
            photo.thumbnail((MAX_LONGER_SIDE, MAX_LONGER_SIDE), Image.Resampling.LANCZOS)
            photo.info.clear()
            photos.append(photo)
    if not photos:
        sys.exit(f"{directory}: no photos found")
    return photos


def compute_psnr(first: Image.Image, second: Image.Image, shrink_factor: int = 1) -> float:
    first_values, second_values = (np.asarray(image.reduce(shrink_factor), np.float64) for image in (first, second))
    error = np.square(first_values - second_values).mean()
    return min(MAX_PSNR, 10 * math.log10(255**2 / error)) if error else MAX_PSNR


def compute_mean_dark_channel(image: Image.Image) -> float:
    """Returns the mean of each patch's darkest value, in 8-bit levels."""
    minima: NDArray[np.uint8] = np.asarray(image).min(axis=2)
    for axis in (0, 1):
        minima = np.minimum.reduceat(minima, range(0, minima.shape[axis], PATCH_SIZE), axis=axis)
    return float(minima.mean())


def compute_local_contrast(image: Image.Image) -> float:
    """Returns the mean of each whole patch's standard deviation of luma, in 8-bit levels."""
    patches = sliding_window_view(np.asarray(image.convert("L"), np.float64), (PATCH_SIZE, PATCH_SIZE))
    return float(patches[::PATCH_SIZE, ::PATCH_SIZE].std(axis=(2, 3)).mean())


def compute_crushed_percentage(image: Image.Image) -> float:
    return 100 * float((np.asarray(image).max(axis=2) <= CRUSHED_LEVEL).mean())


def compute_flicker(video_path: Path) -> float:
    """Returns the mean absolute change of mean brightness between consecutive frames, in 8-bit levels."""
    scaling = ["-sws_flags", "accurate_rnd+full_chroma_int"]
    samples = run_ffmpeg("-i", video_path, *scaling, "-pix_fmt", "rgb24", "-f", "rawvideo", "-")
    frame_means = np.frombuffer(samples, np.uint8).reshape(VIDEO_FRAME_COUNT, -1).mean(axis=1)
    return float(np.abs(np.diff(frame_means)).mean())


def measure_still_video_flicker(engine: Engine, photo: Image.Image) -> tuple[float, float]:
    """Returns the flicker of a lossless still video of photo with sensor noise, and of its result."""
    with tempfile.TemporaryDirectory() as temporary:
        photo_path, input_path, output_path = (Path(temporary, name) for name in ("photo.png", "in.mkv", "out.mkv"))
        photo.save(photo_path, compress_level=1)
        source = ["-loop", "1", "-framerate", str(VIDEO_FRAME_RATE), "-i", str(photo_path)]
        filters = f"format=yuv420p,{VIDEO_NOISE_FILTER}"
        run_ffmpeg(*source, "-vf", filters, "-frames:v", str(VIDEO_FRAME_COUNT), "-c:v", "ffv1", input_path)
        engine.run_command("infer", input_path, "-o", output_path, "--encoder", "ffv1")
        return compute_flicker(input_path), compute_flicker(output_path)


def write_contact_sheet(photos: list[Image.Image], results: list[Image.Image], path: Path) -> None:
    """Writes each photo to the left of its result."""
    (width, height), column_count = SHEET_CELL_SIZE, 2 * SHEET_PAIRS_PER_ROW
    sheet = Image.new("RGB", (column_count * width, math.ceil(len(photos) / SHEET_PAIRS_PER_ROW) * height))
    for index, image in enumerate(image for pair in zip(photos, results, strict=True) for image in pair):
        row, column = divmod(index, column_count)
        sheet.paste(ImageOps.contain(image, SHEET_CELL_SIZE), (column * width, row * height))
    sheet.save(path)


def print_row(measure: str, value: str) -> None:
    print(f"| {measure} | {value} |", flush=True)


def report_real_haze(engine: Engine, directory: Path, sheet_path: Path | None) -> None:
    photos = load_photos(directory)
    results, jpeg_results = engine.dehaze_images(photos), engine.dehaze_images(photos, ".jpg")
    stability = [compute_psnr(a, b, STABILITY_SHRINK_FACTOR) for a, b in zip(results, jpeg_results, strict=True)]
    print_row(
        f"real, JPEG {JPEG_QUALITY} against lossless: median, worst",
        f"{np.median(stability):.1f}, {min(stability):.1f} dB",
    )
    statistics = [
        ("dark channel, of 255", compute_mean_dark_channel),
        ("brightness, of 255", lambda image: float(np.mean(image))),
        ("crushed pixels, %", compute_crushed_percentage),
    ]
    for name, compute_statistic in statistics:
        before, after = (np.mean([compute_statistic(image) for image in images]) for images in (photos, results))
        print_row(f"real, mean {name}: input, result", f"{before:.2f}, {after:.2f}")
    gains = [compute_local_contrast(a) / compute_local_contrast(b) for a, b in zip(results, photos, strict=True)]
    print_row("real, mean gain of local contrast", f"{np.mean(gains):.2f}")
    video_photos = photos[:: math.ceil(len(photos) / VIDEO_COUNT)]
    before, after = np.mean([measure_still_video_flicker(engine, photo) for photo in video_photos], axis=0)
    print_row(
        "real, still video, mean brightness change per frame, of 255: input, result", f"{before:.3f}, {after:.3f}"
    )
    if sheet_path:
        write_contact_sheet(photos, results, sheet_path)


def report_clear_photos(engine: Engine, directory: Path) -> None:
    photos = load_photos(directory / "clear" if (directory / "clear").is_dir() else directory)
    scores = [compute_psnr(a, b) for a, b in zip(photos, engine.dehaze_images(photos), strict=True)]
    print_row(
        f"{len(photos)} haze-free photos against themselves: median, 20th percentile",
        f"{np.median(scores):.1f}, {np.percentile(scores, 20):.1f} dB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", type=Path, default=Path("target/release/tnet-engine"), help="the executable")
    parser.add_argument("--weights", help="a weights file (default: the built-in model)")
    parser.add_argument("--device", help="passed to the executable")
    parser.add_argument("--stages", help="passed to the executable")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--clear", type=Path, metavar="DIR", help="haze-free photos that the model was not trained on")
    parser.add_argument("--sots", action="store_true", help="also score the test sets")
    parser.add_argument("--sheet", type=Path, metavar="FILE", help="write a contact sheet of real/")
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in ("weights", "device", "stages")}
    engine = Engine(arguments.program, [f"--{name}={value}" for name, value in options.items() if value])

    print_row("Measure", "Value")
    print_row("---", "---")
    for name in ["val", "sots/outdoor", "sots/indoor"] if arguments.sots else ["val"]:
        print_row(f"{name}, PSNR", f"{engine.evaluate_psnr(arguments.data / name):.2f} dB")
    report_real_haze(engine, arguments.data / "real", arguments.sheet)
    if arguments.clear:
        report_clear_photos(engine, arguments.clear)


if __name__ == "__main__":
    main()
