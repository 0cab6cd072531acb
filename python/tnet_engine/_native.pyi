from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias, final

from tnet_engine._images import Array, DecodedPhoto, StrPath
from tnet_engine._training import EventHandler
from tnet_engine.distributed import ProcessGroup
from tnet_engine.torch._function import TensorHandle

_ScoreFields: TypeAlias = tuple[float, float | None, float | None]
_ImageFields: TypeAlias = tuple[Path, _ScoreFields, list[_ScoreFields]]

__version__: str

@final
class Dehazer:
    def __new__(
        cls,
        weights: StrPath | bytes | None,
        strength: float,
        keep_brightness: bool,
        full_resolution: bool,
        stages: int | None,
        working_size: int | None,
        normalise_exposure: bool | None,
        device: str,
        threads: int | None,
        memory: int | None,
    ) -> Self: ...
    def get_device_name(self) -> str: ...
    def encode_weights(self) -> bytes: ...
    def dehaze_array(self, batch: Array) -> Array: ...
    def dehaze_photo(self, source: DecodedPhoto | StrPath) -> tuple[Array, bytes | None]: ...
    def dehaze_file(self, input: StrPath, output: StrPath, overwrite: bool, quality: int) -> None: ...

@final
class SavedActivations: ...

@final
class DifferentiableNetwork:
    def __new__(cls, variant: str, device: str, threads: int) -> Self: ...
    @property
    def uses_half_precision(self) -> bool: ...
    def run_forward(
        self,
        size: tuple[int, int, int],
        dropout: float | None,
        seed: int,
        needs_parameter_gradients: bool,
        needs_input_gradient: bool,
        parameters: tuple[TensorHandle, TensorHandle],
        hazy: TensorHandle,
        outputs: Sequence[TensorHandle],
        updated_statistics: TensorHandle | None,
    ) -> tuple[SavedActivations, bool]: ...
    def run_backward(
        self,
        activations: SavedActivations,
        parameters: tuple[TensorHandle, TensorHandle],
        output_gradients: Sequence[TensorHandle],
        parameter_gradients: TensorHandle,
        stage_input_gradients: Sequence[TensorHandle],
    ) -> bool: ...

def list_tensors(variant: str) -> list[tuple[str, list[int], bool]]: ...
def initialise_values(variant: str, initialisation: str, seed: int) -> Array: ...
def read_weights(source: StrPath | None) -> tuple[str, int, int | None, bool, Array]: ...
def write_weights(
    path: StrPath, variant: str, stages: int, working_size: int | None, normalise_exposure: bool, values: Array
) -> None: ...
def read_rgb8(source: DecodedPhoto | StrPath) -> Array: ...
def compute_psnr(pair: tuple[Array, Array]) -> float: ...
def compute_ssim(pair: tuple[Array, Array], variant: str) -> float: ...
def evaluate_pairs(
    pairs: StrPath, dehazer: Dehazer | None, results: StrPath | None, ssim: str, unclamped: bool
) -> tuple[_ImageFields, list[_ImageFields], int]: ...
def train_model(request: Mapping[str, object], handler: EventHandler) -> dict[str, Any]: ...
def run_command(arguments: list[str]) -> int: ...
def run_distributed_command(arguments: list[str], group: ProcessGroup) -> int: ...
