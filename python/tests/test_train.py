import csv
import signal
import threading

import numpy as np
import pytest
from support import create_hazy_image, run_command, write_pairs

import tnet_engine
from tnet_engine import train

OPTIONS = {"steps": 6, "levels": 1, "trunk_pairs": 1, "crop": 12, "batch": 2, "lr": 0.001, "seed": 3, "stages": 2}
OPTIONS |= {"skip": "conv", "bottleneck": "attention", "form": "paper", "dropout": 0.1, "perceptual": 0}
OPTIONS |= {"device": "cpu", "threads": 1}

pytestmark = pytest.mark.filterwarnings("ignore:training did not improve")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def expected_weights(pairs, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    run_command("train", "--data", pairs, "--out", run, "--quiet", *flags)
    return (run / "last.safetensors").read_bytes()


def test_run_matches_command_and_reports_every_step(tmp_path, pairs, expected_weights):
    steps, validations, threads = [], [], set()

    def record_step(step):
        steps.append(step)
        threads.add(threading.current_thread())

    summary = train(tmp_path, data=pairs, on_step=record_step, on_validation=validations.append, **OPTIONS)
    assert (tmp_path / "last.safetensors").read_bytes() == expected_weights
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [(step.step, step.loss) for step in steps] == [(int(row["step"]), np.float32(row["loss"])) for row in rows]
    assert (summary.steps, steps[-1].progress, threads) == (6, 1, {threading.current_thread()})
    assert summary.best_psnr == max(validation.psnr for validation in validations)
    assert tnet_engine.dehaze(create_hazy_image(), weights=summary.best_weights).shape == (40, 56, 3)


def raise_runtime_error():
    raise RuntimeError("raised by the callback")


def send_sigint():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("interrupt", "expected"), [(raise_runtime_error, RuntimeError), (send_sigint, KeyboardInterrupt)]
)
def test_interrupted_run_resumes_to_same_weights(tmp_path, pairs, expected_weights, interrupt, expected):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(expected):
        train(tmp_path, data=[pairs], on_step=lambda step: step.step == 2 and interrupt(), **OPTIONS)
    signal.signal(signal.SIGINT, previous_handler)
    steps = []
    train(tmp_path, resume=True, device="cpu", on_step=lambda step: steps.append(step.step))
    assert steps == [3, 4, 5, 6]
    assert (tmp_path / "last.safetensors").read_bytes() == expected_weights


def test_exception_in_validation_callback_stops_before_next_step(tmp_path, pairs):
    # Validations are at least 20 steps apart.
    steps, options = [], OPTIONS | {"steps": 23}
    with pytest.raises(RuntimeError, match="callback"):
        train(tmp_path, data=pairs, on_step=steps.append, on_validation=lambda _: raise_runtime_error(), **options)
    assert len(steps) == 20
    train(tmp_path, resume=True, device="cpu", on_step=steps.append)
    assert [step.step for step in steps] == list(range(1, 24))


def test_overrides_accept_dotted_keys_and_numpy_scalars(tmp_path, pairs):
    options = OPTIONS | {"steps": np.int64(1)}
    train(tmp_path, data=pairs, overrides={"optimiser.weight_decay": np.float32(0.25)}, **options)
    assert "weight_decay = 0.25" in (tmp_path / "config.toml").read_text()
    with pytest.raises(tnet_engine.TrainingError, match="already contains a run"):
        train(tmp_path, data=pairs, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "no training data"),
        ({"batch": 0}, "batch"),
        ({"lr": float("nan")}, "finite"),
        ({"skip": "unknown"}, "weighted"),
        ({"overrides": {"loss.unknown": 1}}, "unknown"),
        ({"save_every": -1}, "save_every"),
        ({"working_size": 64}, "init"),
    ],
)
def test_invalid_argument_raises_usage_error_and_writes_nothing(tmp_path, pairs, options, message):
    with pytest.raises(tnet_engine.UsageError, match=message):
        train(tmp_path / "run", **{"data": pairs, **OPTIONS, **options})
    assert not (tmp_path / "run").exists()
