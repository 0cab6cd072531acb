import importlib.metadata
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import TIMEOUT_SECONDS, run_command, run_script, write_pairs

import tnet_engine


def test_module_runs_command_line():
    assert run_command("--version") == f"tnet-engine {tnet_engine.__version__}\n"


def test_console_script_is_installed():
    try:
        version = importlib.metadata.version("tnet-engine")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the package is imported from the source tree")
    script = Path(sysconfig.get_path("scripts"), "tnet-engine")
    assert subprocess.check_output([script, "--version"], text=True) == f"tnet-engine {version}\n"


@pytest.mark.parametrize(("arguments", "status"), [(["infer", "missing.jpg"], 1), (["infer", "--unknown"], 2)])
def test_exit_status_is_that_of_the_binary(tmp_path, arguments, status):
    result = subprocess.run([sys.executable, "-m", "tnet_engine", *arguments], cwd=tmp_path, capture_output=True)
    assert result.returncode == status
    assert result.stderr.startswith(b"error: ")


def test_sigint_saves_training_run_without_traceback(tmp_path):
    command = [sys.executable, "-m", "tnet_engine", "train", "--data", write_pairs(tmp_path / "pairs")]
    command += ["--out", tmp_path / "run", "--minutes=10", "--levels=1", "--crop=12", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 1:"))
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 130
    assert "continue with --resume" in stderr
    assert "Traceback" not in stderr


def test_import_loads_no_third_party_module():
    script = "import sys, tnet_engine.__main__; print([n for n in ('numpy', 'PIL', 'torch') if n in sys.modules])"
    assert run_script(script) == "[]\n"


def test_every_exported_name_resolves():
    assert all(hasattr(tnet_engine, name) for name in tnet_engine.__all__)
    assert not hasattr(tnet_engine, "np")
