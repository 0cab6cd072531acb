"""Adapts arrays, Pillow images and paths to the types that the extension module accepts."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from tnet_engine.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

Array: TypeAlias = NDArray[Any]
StrPath: TypeAlias = str | os.PathLike[str]

# The sample type that the extension module receives, for each supported dtype's kind and size.
_SAMPLE_TYPES = {"u1": np.uint8, "u2": np.uint16, "f2": np.float32, "f4": np.float32, "f8": np.float32}
_STRIP_PIXELS = 1 << 17
_OPAQUE_MODES = {"1": "L", "L": "L", "P": "RGB", "RGB": "RGB", "RGBX": "RGB", "YCbCr": "RGB", "HSV": "RGB"}
_OTHER_MODES = {"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}
_NATIVE_MODES = {"LA", "RGBA", "CMYK", "I;16", "I;16L", "I;16B", "I;16N"}


class DecodedPhoto(NamedTuple):
    """A Pillow image's NHWC samples, and the metadata that affects their interpretation."""

    samples: Array
    icc_profile: bytes | None
    exif: bytes | None
    xmp: bytes | None
    is_cmyk: bool


def is_path(image: object) -> TypeGuard[StrPath]:
    return isinstance(image, (str, os.PathLike))


def is_pillow_image(image: object) -> TypeGuard[Image]:
    # Pillow is optional, and no instance can exist unless it has been imported.
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(image, module.Image)


def convert_to_array(image: object, name: str) -> Array:
    if not hasattr(image, "__array__"):
        raise TypeError(f"{name} must be an array, a Pillow image or a path, not {type(image).__name__}")
    return np.asarray(image)


def convert_to_batch(array: Array, name: str) -> Array:
    """Returns `array` as aligned NHWC samples in native byte order. It is a view where possible."""
    sample_type = _SAMPLE_TYPES.get(array.dtype.str[1:])
    if sample_type is None:
        raise UsageError(f"{name} has dtype {array.dtype}; expected uint8, uint16 or a floating-point type")
    batch = array[None, :, :, None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    if batch.ndim != 4 or not 1 <= batch.shape[3] <= 4:
        raise UsageError(f"{name} has shape {array.shape}; expected HW, HWC or NHWC, with 1 to 4 channels last")
    if 0 in batch.shape[1:]:
        raise UsageError(f"{name} has shape {array.shape}, and so no pixels")
    return batch.astype(sample_type, copy=not batch.flags.aligned)


def _copy_samples(image: Image) -> Array:
    """Equals `np.asarray(image)`, which makes two copies. In strips, the intermediate copies stay in the cache."""
    width, height = image.size
    if width * height <= _STRIP_PIXELS:
        return np.asarray(image)
    row_count = max(1, _STRIP_PIXELS // width)
    first_row = np.asarray(image.crop((0, 0, width, 1)))[0]
    samples = np.empty((height, *first_row.shape), first_row.dtype)
    for top in range(0, height, row_count):
        samples[top : top + row_count] = np.asarray(image.crop((0, top, width, min(top + row_count, height))))
    return samples


def decode_pillow_image(image: Image) -> DecodedPhoto:
    # Loading can change the mode and add metadata.
    image.load()
    if image.mode in _OPAQUE_MODES:
        mode = _OPAQUE_MODES[image.mode] + ("A" if image.has_transparency_data else "")
    elif image.mode in _OTHER_MODES or image.mode in _NATIVE_MODES:
        mode = _OTHER_MODES.get(image.mode, image.mode)
    else:
        raise UsageError(f"the Pillow mode {image.mode} is not supported; convert the image to RGB, L or I;16")
    samples = _copy_samples(image if mode == image.mode else image.convert(mode))
    blocks = map(image.info.get, ["icc_profile", "exif", "xmp"])
    icc_profile, exif, xmp = (block if isinstance(block, bytes) and block else None for block in blocks)
    return DecodedPhoto(convert_to_batch(samples, "image"), icc_profile, exif, xmp, is_cmyk=mode == "CMYK")


def squeeze_grey_channel(samples: Array) -> Array:
    return samples[:, :, 0] if samples.shape[2] == 1 else samples


def create_pillow_image(samples: Array, icc_profile: bytes | None) -> Image:
    from PIL.Image import fromarray

    image = fromarray(squeeze_grey_channel(samples))
    if icc_profile:
        image.info["icc_profile"] = icc_profile
    return image
