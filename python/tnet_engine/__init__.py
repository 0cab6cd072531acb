"""Removes haze from images with Stack T-Net, and trains it, on the CPU or an NVIDIA GPU."""

import importlib
from typing import TYPE_CHECKING

from tnet_engine._native import __version__
from tnet_engine.errors import (
    DeviceError,
    EngineWarning,
    Error,
    FileError,
    ForkError,
    NotFiniteError,
    OutOfMemoryError,
    OutputExistsError,
    TrainingError,
    UsageError,
)

if TYPE_CHECKING:
    from tnet_engine._dehazer import Dehazer, DehazerOptions, dehaze
    from tnet_engine._evaluation import Evaluation, ImageEvaluation, Score, evaluate
    from tnet_engine._metrics import psnr, ssim
    from tnet_engine._ray_data import BatchDehazer
    from tnet_engine._training import TrainingStep, TrainingSummary, Validation, train

__all__ = [
    "BatchDehazer",
    "Dehazer",
    "DehazerOptions",
    "DeviceError",
    "EngineWarning",
    "Error",
    "Evaluation",
    "FileError",
    "ForkError",
    "ImageEvaluation",
    "NotFiniteError",
    "OutOfMemoryError",
    "OutputExistsError",
    "Score",
    "TrainingError",
    "TrainingStep",
    "TrainingSummary",
    "UsageError",
    "Validation",
    "__version__",
    "dehaze",
    "evaluate",
    "psnr",
    "ssim",
    "train",
]

# These are imported on first use, so that the command does not wait for NumPy.
_LAZY_MODULES = ("_dehazer", "_evaluation", "_metrics", "_ray_data", "_training")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module_name in _LAZY_MODULES:
                members = vars(importlib.import_module(f"{__name__}.{module_name}"))
                if name in members:
                    return globals().setdefault(name, members[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
