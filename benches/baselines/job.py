"""The workload that the engine and a baseline run. `benches/engine/job.rs` reads the same fields."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Job:
    # "infer", "step", or "paper": a training step with the perceptual loss.
    workload: str = "infer"
    batch_size: int = 1
    width: int = 1
    height: int = 1
    stages: int = 3
    weight_decay: float = 0.0
    device: str = "cpu"
    threads: int = 1
    avx2: bool = False
    # Disables the engine's 16-bit integer operands.
    full_precision: bool = False
    # The engine accepts the driver emulator, and PyTorch runs on the CPU without code generation.
    dry_run: bool = False
    directory: str = ""

    def with_row(self, row: str) -> Job:
        """Returns this job with the workload and shape of `row`, such as `infer:620x460` or `step:4x128x128`."""
        workload, _, shape = row.partition(":")
        sizes = [int(size) for size in shape.split("x") if size.isdigit()]
        if (workload, len(sizes)) not in {("infer", 2), ("step", 3), ("paper", 3)}:
            raise SystemExit(f"invalid row {row!r}: see --help")
        batch_size, width, height = [1, *sizes][-3:]
        return replace(self, workload=workload, batch_size=batch_size, width=width, height=height)

    @property
    def pixel_shape(self) -> tuple[int, int, int, int]:
        return self.batch_size, self.height, self.width, 3

    @property
    def torch_device(self) -> str:
        return "cpu" if self.dry_run else self.device

    def get_path(self, name: str) -> Path:
        return Path(self.directory, name)

    def to_json(self) -> str:
        return json.dumps(asdict(self))
