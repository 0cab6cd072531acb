"""Batch inference on Ray Data. Ray itself is not imported."""

import os
from collections.abc import Mapping
from typing import Unpack

import numpy as np

from tnet_engine._dehazer import Dehazer, DehazerOptions
from tnet_engine._images import Array
from tnet_engine.errors import UsageError


def _get_column(batch: Mapping[str, Array], name: str) -> Array:
    if name not in batch:
        raise UsageError(f"the batch has no column {name!r}; its columns are {list(batch)}")
    return batch[name]


class BatchDehazer:
    """A picklable callable for `ray.data.Dataset.map_batches`. Pass the class, so that each actor opens one engine.

    Args:
        column: The column of images or of paths.
        output_column: The column that receives the results. The default is `column`.
        destination_column: A column of output paths. If it is given, `Dehazer.dehaze_file` writes the result of each
            path in `column` there, and the batch is returned unchanged.
        **options: The arguments of `Dehazer`. `threads` defaults to `OMP_NUM_THREADS`, which Ray sets to the actor's
            `num_cpus`.
    """

    def __init__(
        self,
        column: str = "image",
        output_column: str | None = None,
        *,
        destination_column: str | None = None,
        **options: Unpack[DehazerOptions],
    ) -> None:
        if output_column is not None and destination_column is not None:
            raise UsageError("output_column and destination_column are mutually exclusive")
        thread_limit = os.environ.get("OMP_NUM_THREADS", "")
        if options.get("threads") is None and thread_limit.isdecimal():
            options["threads"] = int(thread_limit) or None
        self.column = column
        self.output_column = output_column or column
        self.destination_column = destination_column
        self.dehazer = Dehazer(**options)

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        images = _get_column(batch, self.column)
        if self.destination_column is not None:
            for source, destination in zip(images, _get_column(batch, self.destination_column), strict=True):
                self.dehazer.dehaze_file(source, destination)
            return dict(batch)
        if images.ndim == 1:
            # Paths, or images of different sizes.
            results = np.fromiter(map(self.dehazer.dehaze, images), dtype=object, count=len(images))
        else:
            # NHW must not be read as HWC.
            results = self.dehazer.dehaze(images[..., None] if images.ndim == 3 else images).reshape(images.shape)
        return {**batch, self.output_column: results}
