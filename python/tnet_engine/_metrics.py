"""PSNR and SSIM of images in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from tnet_engine import _images, _native
from tnet_engine._images import Array, StrPath
from tnet_engine.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

SsimVariant: TypeAlias = Literal["uniform", "gaussian", "shrunk"]


def _read_batch(image: Array | StrPath | Image, name: str) -> Array:
    if _images.is_path(image):
        return _native.read_rgb8(image)[None]
    if _images.is_pillow_image(image):
        return _native.read_rgb8(_images.decode_pillow_image(image))[None]
    batch = _images.convert_to_batch(_images.convert_to_array(image, name), name)
    # Alpha is ignored. Repeating a grey channel changes neither metric.
    return batch[..., :3] if batch.shape[3] >= 3 else np.broadcast_to(batch[..., :1], (*batch.shape[:3], 3))


def _convert_to_floats(image: Array) -> Array:
    return image if image.dtype.kind == "f" else np.divide(image, np.iinfo(image.dtype).max, dtype=np.float32)


def _compute_mean(
    metric: Callable[[tuple[Array, Array]], float],
    prediction: Array | StrPath | Image,
    ground_truth: Array | StrPath | Image,
) -> float:
    predictions, ground_truths = _read_batch(prediction, "prediction"), _read_batch(ground_truth, "ground_truth")
    if predictions.shape != ground_truths.shape or len(predictions) == 0:
        raise UsageError(
            f"prediction and ground_truth must be non-empty and of equal size, but their (N, H, W) are "
            f"{predictions.shape[:3]} and {ground_truths.shape[:3]}"
        )
    total = 0.0
    for first, second in zip(predictions, ground_truths, strict=True):
        if second.dtype != np.uint8:
            second = _convert_to_floats(second)
        if first.dtype != second.dtype:
            first = _convert_to_floats(first)
        total += metric((np.ascontiguousarray(first), np.ascontiguousarray(second)))
    return total / len(predictions)


def psnr(prediction: Array | StrPath | Image, ground_truth: Array | StrPath | Image) -> float:
    """Returns the PSNR in dB, or for NHWC batches its mean. It is infinite for identical images.

    Each image's data range is that of its dtype, and [0, 1] for floats.
    """
    return _compute_mean(_native.compute_psnr, prediction, ground_truth)


def ssim(
    prediction: Array | StrPath | Image, ground_truth: Array | StrPath | Image, *, variant: SsimVariant = "uniform"
) -> float:
    """Returns the SSIM, or for NHWC batches its mean. The images are as for `psnr`.

    `variant` is "uniform" (scikit-image's default), "gaussian", or "shrunk" (Gaussian, after downsampling).
    """
    return _compute_mean(lambda pair: _native.compute_ssim(pair, variant), prediction, ground_truth)
