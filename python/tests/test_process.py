"""The GIL, signals and fork."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import create_hazy_image, run_script, write_pairs

import tnet_engine

EMULATOR_DIRECTORY = Path(__file__).parents[2] / "target/emulator"


@pytest.mark.parametrize("size", [400, 600])
def test_dehaze_releases_gil(size):
    dehazer, hazy = tnet_engine.Dehazer(device="cpu", full_resolution=True), create_hazy_image(0, size, size)
    dehazer(np.zeros((1, 1), np.uint8))
    results, switch_interval = [], sys.getswitchinterval()
    # Without preemption, this thread resumes before the worker has finished only if the call releases the GIL.
    sys.setswitchinterval(100)
    try:
        worker = threading.Thread(target=lambda: results.append(dehazer(hazy)))
        worker.start()
        result_count = len(results)
    finally:
        sys.setswitchinterval(switch_interval)
    worker.join()
    assert (result_count, len(results)) == (0, 1)


def test_sigint_interrupts_dehaze_and_dehazer_stays_usable():
    script = """
        import os, signal, threading, numpy as np, tnet_engine
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dehazer = tnet_engine.Dehazer(device="cpu", full_resolution=True, stages=8, threads=1)
        hazy = np.random.default_rng(0).integers(100, 200, (100, 100, 3), dtype=np.uint8)
        expected = dehazer(hazy)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            # The whole batch would outlast the subprocess timeout.
            dehazer(np.broadcast_to(hazy, (30_000, *hazy.shape)))
        except KeyboardInterrupt:
            print(np.array_equal(dehazer(hazy), expected))
    """
    assert run_script(script) == "True\n"


def test_dehaze_and_metrics_survive_fork(tmp_path):
    script = """
        import gc, multiprocessing, sys, numpy as np, tnet_engine
        hazy = np.random.default_rng(0).integers(100, 200, (2, 400, 400, 3), dtype=np.uint8)
        dehazer, unused = tnet_engine.Dehazer(device="cpu"), [tnet_engine.Dehazer(device="cpu")]
        path = sys.argv[1] + "/hazy/0.png"

        def compute_results(_):
            unused.clear()
            gc.collect()
            images = [dehazer(hazy), tnet_engine.dehaze(hazy[0], device="cpu"), dehazer(path)]
            scores = [tnet_engine.ssim(images[0], hazy), tnet_engine.psnr(path, images[2])]
            return [image.tobytes() for image in images], scores

        expected = compute_results(None)
        unused.append(tnet_engine.Dehazer(device="cpu"))
        dehazer.dehaze_file(path, sys.argv[1] + "/clear.png")
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(compute_results, range(2)) == [expected] * 2)
    """
    assert run_script(script, write_pairs(tmp_path / "pairs", 1)) == "True\n"


def test_forked_child_raises_fork_error_only_after_parent_used_shared_pool(tmp_path):
    script = """
        import multiprocessing, sys, tnet_engine
        dehazer, path = tnet_engine.Dehazer(device="cpu"), sys.argv[1] + "/hazy/0.png"

        def write_result():
            return dehazer.dehaze_file(path, sys.argv[1] + "/clear.png", overwrite=True)

        for _ in range(2):
            dehazer(path)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    print(pool.apply(write_result))
                except tnet_engine.ForkError as error:
                    print("spawn" in str(error))
            write_result()
    """
    assert run_script(script, write_pairs(tmp_path / "pairs", 1)) == "None\nTrue\n"


@pytest.mark.skipif(not (EMULATOR_DIRECTORY / "libcuda.so").exists(), reason="the CUDA driver emulator is not built")
def test_batches_and_threads_on_emulated_gpu_match_cpu(tmp_path, monkeypatch):
    for name, value in [("LD_LIBRARY_PATH", EMULATOR_DIRECTORY), ("TNET_CUDA_VERIFY", 0), ("TNET_CACHE_DIR", tmp_path)]:
        monkeypatch.setenv(name, str(value))
    script = """
        import concurrent.futures, numpy as np, tnet_engine
        hazy = np.random.default_rng(0).integers(100, 200, (4, 8, 8, 3), dtype=np.uint8)
        dehazer, expected = tnet_engine.Dehazer(device="cuda", threads=2), tnet_engine.dehaze(hazy, device="cpu")
        with concurrent.futures.ThreadPoolExecutor(4) as executor:
            results = np.stack([dehazer(hazy), list(executor.map(dehazer, hazy))])
        print(dehazer.device, np.abs(results.astype(int) - expected).max())
    """
    device, max_difference = run_script(script).split()
    assert device == "cuda:0"
    # The GPU computes in half precision.
    assert int(max_difference) <= 2
