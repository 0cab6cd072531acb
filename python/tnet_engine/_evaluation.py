"""Evaluation on a directory of hazy/clear pairs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tnet_engine import _native
from tnet_engine._dehazer import Dehazer
from tnet_engine._images import StrPath
from tnet_engine._metrics import SsimVariant


class Score(NamedTuple):
    """`ssim` is None if the image is smaller than its window."""

    psnr: float
    ssim: float | None
    ciede2000: float | None


@dataclass(frozen=True)
class _StageScores:
    input: Score
    stages: list[Score]

    @property
    def psnr(self) -> float:
        return self.stages[-1].psnr

    @property
    def ssim(self) -> float | None:
        return self.stages[-1].ssim

    @property
    def ciede2000(self) -> float | None:
        return self.stages[-1].ciede2000


@dataclass(frozen=True)
class ImageEvaluation(_StageScores):
    """The scores of the hazy `input` at `path`, and of its `stages`. The properties are those of the last stage."""

    path: Path


@dataclass(frozen=True)
class Evaluation(_StageScores):
    """The means of the scores in `images`. They exclude the `unscored_count` hazy images that could not be scored."""

    images: list[ImageEvaluation] = field(repr=False)
    unscored_count: int


def evaluate(
    pairs: StrPath,
    model: Dehazer | StrPath | None = None,
    *,
    results: StrPath | None = None,
    ssim: SsimVariant = "uniform",
    unclamped: bool = False,
) -> Evaluation:
    """Returns the scores that `tnet-engine eval` prints for the directory `pairs`.

    An image that cannot be scored causes an `EngineWarning`. If none can, the first one's error is raised.

    Args:
        model: A dehazer or a weights file. The default is the built-in model.
        results: A directory of precomputed predictions to score instead of a model.
        unclamped: Score the network's floats instead of the 8-bit result.
    """
    dehazer = model if isinstance(model, Dehazer) or (model is None and results is not None) else Dehazer(model)
    mean, images, unscored_count = _native.evaluate_pairs(
        pairs, dehazer._native if dehazer else None, results, ssim, unclamped
    )
    image_evaluations = [
        ImageEvaluation(Score(*hazy), list(map(Score._make, stages)), path) for path, hazy, stages in images
    ]
    return Evaluation(Score(*mean[1]), list(map(Score._make, mean[2])), image_evaluations, unscored_count)
