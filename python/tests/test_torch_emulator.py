"""The CUDA paths of the PyTorch module and of data-parallel training, on the driver emulator."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

from torch_support import (
    NO_BATCH_NORM,
    TIMEOUT_SECONDS,
    TINY_MODEL_OPTIONS,
    create_environment,
    read_log,
    run_train,
    start_ranks,
    wait_for_ranks,
    write_pairs,
)

CASES_PATH = str(Path(__file__).with_name("emulator_cases.py"))
EMULATOR_DIRECTORY = Path(__file__).resolve().parents[2] / "target/emulator"

pytestmark = pytest.mark.skipif(
    not (EMULATOR_DIRECTORY / "libcuda.so").exists(), reason="`make -C tests/driver` has not built the emulator"
)


@pytest.fixture
def variables(tmp_path):
    return {
        "LD_LIBRARY_PATH": str(EMULATOR_DIRECTORY),
        "EMULATOR_DEVICES": "2",
        "TNET_CUDA_VERIFY": "0",
        "TNET_CACHE_DIR": str(tmp_path / "cache"),
    }


def test_module_orders_device_tensors_and_scales_gradients(variables):
    command = [sys.executable, CASES_PATH, "module"]
    subprocess.run(command, env=create_environment(**variables), check=True, timeout=TIMEOUT_SECONDS)


def test_two_gpus_follow_one_and_skip_step_that_overflows_in_rank_1(variables, tmp_path):
    options = ["--data", write_pairs(tmp_path / "pairs"), *TINY_MODEL_OPTIONS, *NO_BATCH_NORM, "--batch", 3]
    options += ["--recipe", "paper", "--perceptual", 0, "--steps", 5]
    run_train([*options, "--device", "cuda", "--out", tmp_path / "single"], **variables)
    arguments = [*options, "--out", tmp_path / "parallel"]
    statuses, errors = wait_for_ranks(start_ranks(arguments, 2, [CASES_PATH], OVERFLOW_STEP="5", **variables))
    assert statuses == [0, 0], errors
    assert read_log(tmp_path / "parallel") == pytest.approx(read_log(tmp_path / "single"), rel=4e-3)
    assert errors[0].count("was not finite") == 1
    assert "step 5 was not finite" in errors[0]
