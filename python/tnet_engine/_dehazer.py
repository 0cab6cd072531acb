"""Dehazing of arrays, Pillow images and files."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from tnet_engine import _images, _native
from tnet_engine._images import Array, StrPath

if TYPE_CHECKING:
    from PIL.Image import Image


class DehazerOptions(TypedDict, total=False):
    """The arguments of `Dehazer`."""

    weights: StrPath | bytes | None
    strength: float
    keep_brightness: bool
    full_resolution: bool
    stages: int | None
    working_size: int | None
    normalise_exposure: bool | None
    device: str
    threads: int | None
    memory: int | None


class Dehazer:
    """A model on a device. It is thread-safe and picklable, and reopens the device after a fork.

    Args:
        weights: A safetensors file or PyTorch checkpoint, or a safetensors file's content. The default is built in.
        strength: 0 changes nothing, 1 gives the network's result, and up to 4 amplifies the change.
        keep_brightness: Restore the input's mean luminance.
        full_resolution: Run the network at full resolution, instead of at the model's working size.
        stages: The number of times that the network is applied. The default is stored with the weights.
        working_size: The shorter side at which the network runs. The default is stored with the weights.
        normalise_exposure: Brighten the network's copy of a dark image. The default is stored with the weights.
        device: "auto", "cpu", "cuda" or "cuda:N".
        threads: The number of CPU threads. The default is one for each core.
        memory: A limit in bytes for the network's buffers. The default is the free memory.
    """

    def __init__(
        self,
        weights: StrPath | bytes | None = None,
        *,
        strength: float = 1.0,
        keep_brightness: bool = False,
        full_resolution: bool = False,
        stages: int | None = None,
        working_size: int | None = None,
        normalise_exposure: bool | None = None,
        device: str = "auto",
        threads: int | None = None,
        memory: int | None = None,
    ) -> None:
        self._is_built_in = weights is None
        self._options: dict[str, Any] = {
            "strength": strength,
            "keep_brightness": keep_brightness,
            "full_resolution": full_resolution,
            "stages": stages,
            "working_size": working_size,
            "normalise_exposure": normalise_exposure,
            "device": str(device),
            "threads": threads,
            "memory": memory,
        }
        self._native = _native.Dehazer(weights, **self._options)

    @property
    def device(self) -> str:
        """The device in use: "cpu" or "cuda:N". Under "auto", it changes once the workload repays a GPU's start-up."""
        return self._native.get_device_name()

    @overload
    def dehaze(self, image: Array | StrPath) -> Array: ...
    @overload
    def dehaze(self, image: Image) -> Image: ...
    def dehaze(self, image: Array | StrPath | Image) -> Array | Image:
        """Returns the pixels that `tnet-engine infer` would write for `image`, which is not modified.

        An HW, HWC or NHWC array in RGB order gives an array of the same shape and dtype. Floats are in [0, 1].
        A Pillow image gives a Pillow image, and a path gives an array; both have their EXIF orientation applied.
        """
        if _images.is_path(image):
            return _images.squeeze_grey_channel(self._native.dehaze_photo(image)[0])
        if _images.is_pillow_image(image):
            return _images.create_pillow_image(*self._native.dehaze_photo(_images.decode_pillow_image(image)))
        array = _images.convert_to_array(image, "image")
        result = self._native.dehaze_array(_images.convert_to_batch(array, "image"))
        return result.reshape(array.shape).astype(array.dtype, copy=False)

    __call__ = dehaze

    def dehaze_file(self, source: StrPath, output: StrPath, *, overwrite: bool = False, quality: int = 95) -> None:
        """Does what `tnet-engine infer SOURCE -o OUTPUT` does, for one photo or video. `quality` applies to JPEG."""
        self._native.dehaze_file(source, output, overwrite, quality)

    def __reduce__(self) -> tuple[Callable[..., Dehazer], tuple[bytes | None]]:
        # The weights are embedded, since their file may have changed or be on another machine.
        weights = None if self._is_built_in else self._native.encode_weights()
        return functools.partial(type(self), **self._options), (weights,)


_get_cached_dehazer = functools.lru_cache(maxsize=2)(Dehazer)


@overload
def dehaze(image: Array | StrPath, **options: Unpack[DehazerOptions]) -> Array: ...
@overload
def dehaze(image: Image, **options: Unpack[DehazerOptions]) -> Image: ...
def dehaze(image: Array | StrPath | Image, **options: Unpack[DehazerOptions]) -> Array | Image:
    """Returns `Dehazer(**options).dehaze(image)`. The built-in model stays loaded between calls."""
    # A weights file is read on every call, since it may have been rewritten.
    create_dehazer: Callable[..., Dehazer] = _get_cached_dehazer if options.get("weights") is None else Dehazer
    return create_dehazer(**options).dehaze(image)
