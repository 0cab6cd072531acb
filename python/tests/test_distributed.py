"""Data-parallel training, with real processes that communicate through Gloo on the loopback interface."""

import json
import signal
import time

import pytest

pytest.importorskip("torch")

from torch_support import (
    NO_BATCH_NORM,
    TIMEOUT_SECONDS,
    TINY_MODEL_OPTIONS,
    read_log,
    run_train,
    start_ranks,
    wait_for_ranks,
    write_pairs,
)

# The shards are uneven, and in the second phase rank 1 has no image. The stage count also changes.
# A large epsilon makes Adam depend on the gradient's scale. It and the smooth loss do not amplify rounding errors.
RECIPE = """
steps = 30
[[phases]]
share = 0.4
batch = 3
stages = 1
[[phases]]
share = 0.2
batch = 1
[[phases]]
share = 0.4
batch = 4
[loss]
penalty = "squared"
[optimiser]
epsilon = 0.1
soap_every = 0
"""


@pytest.fixture
def options(tmp_path):
    return ["--data", write_pairs(tmp_path / "pairs"), "--device", "cpu", "--threads", "1", *TINY_MODEL_OPTIONS]


def wait_until(condition, processes):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            pytest.fail(f"the condition was not reached: {wait_for_ranks(processes, timeout=5)}")
        time.sleep(0.02)


def count_logged_steps(run_directory):
    path = run_directory / "log.csv"
    return path.read_text().count("\n") - 1 if path.exists() else 0


def test_torchrun_ranks_follow_losses_of_single_process(options, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    options = [*options[:-2], *NO_BATCH_NORM, "--recipe", tmp_path / "recipe.toml", "--json"]
    run_train([*options, "--out", tmp_path / "single"])
    summary = json.loads(run_train([*options, "--out", tmp_path / "parallel"], world_size=2).stdout)
    assert summary["steps"] == 30
    assert read_log(tmp_path / "parallel") == pytest.approx(read_log(tmp_path / "single"), rel=1e-5)


def test_run_resumes_at_other_world_sizes(options, tmp_path):
    options = [*options, *NO_BATCH_NORM, "--recipe", "paper", "--perceptual", "0", "--batch", "4"]
    run_train([*options, "--steps", 12, "--out", tmp_path / "single"])
    run_train([*options, "--steps", 4, "--out", tmp_path / "run"])
    resume = ["--resume", "--device", "cpu", "--out", tmp_path / "run", "--steps"]
    statuses, errors = wait_for_ranks(start_ranks([*resume, 8], 3))
    assert statuses == [0, 0, 0], errors
    assert errors[1:] == ["", ""]
    run_train([*resume, 12])
    assert read_log(tmp_path / "run") == pytest.approx(read_log(tmp_path / "single"), rel=1e-4)


def test_one_rank_is_bit_identical_with_batch_norm_dropout_and_soap(options, tmp_path):
    options = [*options, "--steps", 25, "--batch", 2, "--dropout", 0.2]
    run_train([*options, "--out", tmp_path / "single"])
    statuses, errors = wait_for_ranks(start_ranks([*options, "--out", tmp_path / "rank"], 1))
    assert statuses == [0], errors
    assert (tmp_path / "rank/last.safetensors").read_bytes() == (tmp_path / "single/last.safetensors").read_bytes()


def test_signals_to_rank_1_save_and_stop_run_which_resumes_exactly(options, tmp_path):
    # Both runs have batch norm, dropout and SOAP. Without warm-up and decay, the length affects no step.
    (tmp_path / "recipe.toml").write_text("phases = []\n[schedule]\nwarmup = 0.0\ncosine_to = 1.0\n")
    options = [*options, "--recipe", tmp_path / "recipe.toml", "--batch", 4, "--dropout", 0.2]
    run_directory = tmp_path / "run"
    processes = start_ranks([*options, "--steps", 10**6, "--out", run_directory], 2)
    wait_until(lambda: count_logged_steps(run_directory) > 0, processes)
    initial_state = (run_directory / "state.safetensors").read_bytes()
    processes[1].send_signal(signal.SIGUSR1)
    wait_until(lambda: (run_directory / "state.safetensors").read_bytes() != initial_state, processes)
    processes[1].send_signal(signal.SIGTERM)
    statuses, errors = wait_for_ranks(processes)
    assert statuses == [130, 0], errors
    step_count = count_logged_steps(run_directory)
    assert "on request" in errors[0]
    assert f"saved step {step_count}; continue" in errors[0]

    for arguments in (["--resume", "--out", run_directory], ["--out", tmp_path / "uninterrupted"]):
        statuses, errors = wait_for_ranks(start_ranks([*options, *arguments, "--steps", step_count + 25], 2))
        assert statuses == [0, 0], errors
    assert read_log(run_directory) == read_log(tmp_path / "uninterrupted")


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_killing_one_rank_ends_the_other(options, tmp_path, killed_rank):
    run_directory = tmp_path / "run"
    processes = start_ranks([*options, "--batch", 2, "--steps", 10**6, "--out", run_directory], 2)
    wait_until(lambda: count_logged_steps(run_directory) > 0, processes)
    processes[killed_rank].kill()
    statuses, errors = wait_for_ranks(processes, timeout=20)
    assert statuses[1 - killed_rank] == 1
    assert f"error: rank {1 - killed_rank}" in errors[1 - killed_rank]
    run_train(["--resume", "--device", "cpu", "--steps", 3, "--out", run_directory])


def test_ranks_agree_on_time_limit_and_report_skipped_file_once(options, tmp_path):
    # In a batch of the whole training set, some epochs give the corrupt file to rank 1.
    corrupt_path = tmp_path / "pairs/hazy/3_1.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:60])
    options = [*options, "--val", write_pairs(tmp_path / "validation", 1), "--batch", 8, "--minutes", 0.02]
    statuses, errors = wait_for_ranks(start_ranks([*options, "--out", tmp_path / "run"], 2))
    assert statuses == [1, 1], errors
    assert errors[0].count(f"skipping {corrupt_path}") == 1
    assert "finished, but skipped the 1 unusable" in errors[0]
    assert "all_reduce" not in errors[1]


def test_error_in_rank_0_ends_every_rank(options, tmp_path):
    statuses, errors = wait_for_ranks(start_ranks([*options, "--batch", 0, "--out", tmp_path / "run"], 2))
    assert statuses == [2, 1], errors
    assert "batch" in errors[0]
    assert not (tmp_path / "run").exists()
