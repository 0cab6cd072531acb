"""Training runs."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tnet_engine import _native
from tnet_engine._images import StrPath, is_path
from tnet_engine.errors import UsageError, issue_warning

_logger = logging.getLogger("tnet_engine")


@dataclass(frozen=True)
class TrainingStep:
    """A completed step. `step` counts from 1, and `progress` is the completed fraction of the run."""

    step: int
    loss: float
    lr: float
    step_ms: float
    progress: float


@dataclass(frozen=True)
class Validation:
    """The validation scores after `step`. `ssim` is None if the images are smaller than its window."""

    step: int
    psnr: float
    ssim: float | None
    is_best: bool


@dataclass(frozen=True)
class TrainingSummary:
    """A finished run. `best_psnr` is None if nothing was validated."""

    steps: int
    seconds: float
    best_weights: Path
    best_step: int
    best_psnr: float | None
    skipped_file_count: int


@dataclass(frozen=True)
class EventHandler:
    """Receives the extension module's events, on the thread that called `train`."""

    on_step: Callable[[TrainingStep], object] | None
    on_validation: Callable[[Validation], object] | None

    def handle_step(self, step: int, loss: float, lr: float, step_ms: float, progress: float) -> None:
        if self.on_step is not None:
            self.on_step(TrainingStep(step, loss, lr, step_ms, progress))

    def handle_validation(self, step: int, psnr: float, ssim: float | None, is_best: bool) -> None:
        _logger.info("step %d: validation PSNR %.2f dB", step, psnr)
        if self.on_validation is not None:
            self.on_validation(Validation(step, psnr, ssim, is_best))

    def handle_note(self, text: str) -> None:
        _logger.info("%s", text)


def _list_paths(paths: StrPath | Iterable[StrPath]) -> list[StrPath]:
    return [paths] if is_path(paths) else list(paths)  # type: ignore[arg-type]


def _encode_overrides(values: Mapping[str, object]) -> str:
    """Returns JSON in which each dotted key, such as `loss.dropout`, is nested."""
    tables: dict[str, Any] = {}
    for dotted_key, value in values.items():
        *parents, key = dotted_key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        if isinstance(value, Mapping):
            raise UsageError(f"overrides[{dotted_key!r}] is a mapping; use dotted keys, such as 'loss.penalty'")
        if value is not None:
            table[key] = value
    try:
        # `tolist` converts NumPy's scalars and arrays.
        return json.dumps(tables, allow_nan=False, default=lambda value: value.tolist())
    except (AttributeError, ValueError) as error:
        raise UsageError(f"recipe values must be finite numbers, strings, booleans or lists: {tables}") from error


def train(
    out: StrPath,
    *,
    data: StrPath | Iterable[StrPath] = (),
    clear: StrPath | Iterable[StrPath] = (),
    val: StrPath | None = None,
    vgg: StrPath | None = None,
    resume: bool = False,
    init: StrPath | None = None,
    working_size: int | None = None,
    recipe: StrPath | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch: int | None = None,
    crop: int | None = None,
    lr: float | None = None,
    perceptual: float | None = None,
    dropout: float | None = None,
    seed: int | None = None,
    stages: int | None = None,
    levels: int | None = None,
    trunk_pairs: int | None = None,
    skip: str | None = None,
    bottleneck: str | None = None,
    form: str | None = None,
    overrides: Mapping[str, object] | None = None,
    save_every: float = 60,
    device: str = "auto",
    threads: int | None = None,
    memory: int | None = None,
    on_step: Callable[[TrainingStep], object] | None = None,
    on_validation: Callable[[Validation], object] | None = None,
) -> TrainingSummary:
    """Trains a model in the run directory `out`. Most arguments are the options of `tnet-engine train`.

    If a callback raises an exception, or on Ctrl-C, a checkpoint is written before the exception propagates, and
    `resume=True` continues from it.

    Args:
        overrides: Any other recipe values, by dotted key, such as `{"loss.penalty": "l1"}`.
        memory: A limit in bytes.
        on_step: Called on this thread after each step.
        on_validation: Called on this thread after each validation.
    """
    recipe_values = {
        "steps": steps,
        "epochs": epochs,
        "minutes": minutes,
        "batch": batch,
        "crop": crop,
        "schedule.lr": lr,
        "loss.perceptual": perceptual,
        "loss.dropout": dropout,
        "seed": seed,
        "stages": stages,
        "model.levels": levels,
        "model.trunk_pairs": trunk_pairs,
        "model.skip": skip,
        "model.bottleneck": bottleneck,
        "model.form": form,
    }
    named_values = {key: value for key, value in recipe_values.items() if value is not None}
    request = {
        "out": out,
        "data": _list_paths(data),
        "clear": _list_paths(clear),
        "val": val,
        "vgg": vgg,
        "resume": resume,
        "init": init,
        "working_size": working_size,
        "recipe": recipe,
        "overrides": _encode_overrides({**(overrides or {}), **named_values}),
        "save_every": save_every,
        "device": str(device),
        "threads": threads,
        "memory": memory,
    }
    summary = TrainingSummary(**_native.train_model(request, EventHandler(on_step, on_validation)))
    if summary.best_step == 0:
        issue_warning("training did not improve the validation score, so the best weights are the initial ones")
    return summary
