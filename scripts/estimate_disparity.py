#!/usr/bin/env python3
"""Estimates the disparity maps that `tnet-engine train --clear` and `synth` use.

For each photo DIR/clear/NAME.EXT, or DIR/NAME.EXT if there is no clear/, it writes DIR/disparity/NAME.webp: a
greyscale image in which 0 is sky, and ground runs from 16 (farthest) to 255 (nearest), linear in inverse depth.

Requires: pip install numpy pillow torch torchvision transformers
"""

import argparse
import sys
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers import pipeline

PHOTO_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
MIN_GROUND_DISPARITY = 16
# Sky has less than this fraction of the nearest disparity, and a brightest channel above MIN_SKY_LEVEL.
MAX_SKY_DISPARITY = 0.03
MIN_SKY_LEVEL = 0.35
# The weighted median's taps: their offsets in pixels, and the colour distance at which a tap's weight is 1/e.
MEDIAN_OFFSETS = range(-6, 7, 2)
MEDIAN_COLOUR_SCALE = 0.1

FloatArray: TypeAlias = NDArray[np.float32]


def find_photos(directory: Path) -> list[tuple[Path, Path]]:
    """Returns each photo's path with its map's path."""
    root = directory / "clear" if (directory / "clear").is_dir() else directory
    jobs = []
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        is_excluded = any(part.startswith(".") or part.lower() in ("depth", "disparity") for part in relative.parts)
        if path.suffix.lower() in PHOTO_SUFFIXES and not is_excluded:
            jobs.append((path, directory / "disparity" / relative.with_suffix(".webp")))
    return jobs


def load_photo(path: Path, max_size: int) -> Image.Image:
    """Returns the oriented RGB photo, with a shorter side of at most max_size."""
    with Image.open(path) as stored:
        photo = ImageOps.exif_transpose(stored)
    if photo.mode.startswith("I;16"):
        # `convert` would clamp the samples to 255. They may use fewer than 16 bits.
        samples = np.asarray(photo)
        photo = Image.fromarray((samples >> max(0, int(samples.max()).bit_length() - 8)).astype(np.uint8))
    photo = photo.convert("RGB")
    scale = min(1.0, max_size / min(photo.size))
    return photo.resize((round(photo.width * scale), round(photo.height * scale)), Image.Resampling.BOX)


def align_to_edges(disparity: FloatArray, colours: FloatArray) -> FloatArray:
    """Applies a median filter weighted by colour similarity, which moves depth edges onto the photo's edges."""
    height, width = disparity.shape
    tap_values, tap_weights = [], []
    for row_offset in MEDIAN_OFFSETS:
        rows = np.clip(np.arange(height) + row_offset, 0, height - 1)
        for column_offset in MEDIAN_OFFSETS:
            taps = np.ix_(rows, np.clip(np.arange(width) + column_offset, 0, width - 1))
            tap_values.append(disparity[taps])
            tap_weights.append(np.exp(-np.square(colours[taps] - colours).sum(axis=2) / MEDIAN_COLOUR_SCALE**2))
    values, weights = np.stack(tap_values, axis=2), np.stack(tap_weights, axis=2)
    order = values.argsort(axis=2)
    cumulative = np.take_along_axis(weights, order, axis=2).cumsum(axis=2)
    rank = (cumulative < cumulative[..., -1:] / 2).sum(axis=2, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, rank, axis=2), axis=2)[..., 0]


def segment_sky(disparity: FloatArray, colours: FloatArray) -> NDArray[np.bool_]:
    """Returns the bright pixels of near-zero disparity that are connected to the top edge."""
    is_candidate = (disparity < MAX_SKY_DISPARITY * disparity.max()) & (colours.max(axis=2) > MIN_SKY_LEVEL)
    sky = np.zeros_like(is_candidate)
    sky[0] = is_candidate[0]
    while True:
        padded = np.pad(sky, 1)
        dilated = is_candidate & (sky | padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:])
        if np.array_equal(dilated, sky):
            return sky
        sky = dilated


def encode_map(disparity: FloatArray, sky: NDArray[np.bool_]) -> Image.Image:
    """Scales the ground's disparity to the stored range, and sets the sky to 0."""
    farthest, nearest = np.percentile(disparity if sky.all() else disparity[~sky], [0.5, 99.5])
    normalised = np.clip((disparity - farthest) / max(nearest - farthest, 1e-6), 0, 1)
    levels = np.rint(MIN_GROUND_DISPARITY + normalised * (255 - MIN_GROUND_DISPARITY))
    return Image.fromarray(np.where(sky, 0, levels).astype(np.uint8))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument(
        "--model", default="Intel/dpt-large", help="a model that predicts relative inverse depth (default: %(default)s)"
    )
    parser.add_argument("--size", type=int, default=256, help="a map's maximum shorter side (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace existing maps instead of skipping them")
    arguments = parser.parse_args()
    if arguments.size < 1:
        parser.error(f"--size must be positive, not {arguments.size}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    jobs = find_photos(arguments.directory)
    if not jobs:
        sys.exit(f"{arguments.directory}: no photos found")
    estimator = pipeline("depth-estimation", model=arguments.model, device=0 if torch.cuda.is_available() else -1)
    failure_count = 0
    for photo_path, map_path in jobs:
        if map_path.exists() and not arguments.overwrite:
            continue
        try:
            photo = load_photo(photo_path, arguments.size)
        except (OSError, Image.DecompressionBombError) as error:
            print(f"{photo_path}: {error}", file=sys.stderr)
            failure_count += 1
            continue
        prediction = Image.fromarray(estimator(photo)["predicted_depth"].squeeze().float().cpu().numpy())
        colours = np.divide(np.asarray(photo), 255, dtype=np.float32)
        disparity = align_to_edges(np.asarray(prediction.resize(photo.size, Image.Resampling.BILINEAR)), colours)
        map_path.parent.mkdir(parents=True, exist_ok=True)
        encode_map(disparity, segment_sky(disparity, colours)).save(map_path, lossless=True)
        print(map_path)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
