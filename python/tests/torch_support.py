"""Models, comparisons and training runs for the tests of `tnet_engine.torch` and of data-parallel training."""

import csv
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tnet_engine.torch import StackTNet, Variant, reference

SMALL = Variant(levels=2, trunk_pairs=1)
TINY_MODEL_OPTIONS = ["--levels", "1", "--trunk-pairs", "1", "--crop", "12", "--stages", "2"]
NO_BATCH_NORM = ["--bottleneck", "rdb"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
TIMEOUT_SECONDS = 180


def create_models(variant=SMALL, stages=2):
    """Returns the engine's module and the plain model in float64, with equal parameters and attention enabled."""
    torch.manual_seed(0)
    model = StackTNet(variant, stages, initialisation="uniform")
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("alpha", "beta", "running_var", "coefficient", "conv_out.bias")):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith("running_mean"):
                tensor.uniform_(-0.05, 0.05)
            elif name.startswith(("downsample", "upsample")) and name.endswith("weight"):
                # Preserves the variance, so that the deep levels contribute to the gradients.
                tensor.mul_(2.0)
    plain = reference.StackTNet(variant, stages)
    plain.load_state_dict(model.state_dict())
    return model, plain.double()


def create_images(shape=(2, 3, 13, 18), seed=1):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def compute_loss(outputs):
    """A smooth loss whose gradient differs between stages and between pixels."""
    return sum(
        (stage + 1) * (output - create_images(output.shape, 100 + stage).to(output)).square().mean()
        for stage, output in enumerate(outputs)
    )


def flatten(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def get_gradients(model):
    return [parameter.grad for _, parameter in sorted(model.named_parameters())]


def get_statistics(model):
    return [buffer for name, buffer in sorted(model.named_buffers()) if "running" in name]


def assert_close(actual, expected, tolerance, subject=""):
    """Compares two lists of tensors by relative L2 error. NaN fails."""
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected], subject
    if expected:
        error = (flatten(actual) - flatten(expected)).norm() / flatten(expected).norm()
        assert error < tolerance, f"{subject}: relative error {error:.1e}"


def get_half_precision_tolerances(is_training):
    """The first two are `doctor`'s. On batch statistics, the input gradient of plain PyTorch in fp16 is 0.06 off."""
    return 2e-3, 3e-2, 0.12 if is_training else 3e-2


def assert_step_matches(model, plain, tolerances, device="cpu", loss_factor=1.0):
    """`tolerances` are those of the outputs, the parameter gradients and the input gradient."""
    hazy, plain_hazy = create_images().to(device).requires_grad_(), create_images().double().requires_grad_()
    outputs, plain_outputs = model(hazy), plain(plain_hazy)
    for network, results in [(model, outputs), (plain, plain_outputs)]:
        network.zero_grad()
        (loss_factor * compute_loss(results)).backward()
    assert_close(outputs, plain_outputs, tolerances[0], "outputs")
    assert_close(get_statistics(model), get_statistics(plain), tolerances[0], "running statistics")
    assert_close(get_gradients(model), get_gradients(plain), tolerances[1], "parameter gradients")
    assert_close([hazy.grad], [plain_hazy.grad], tolerances[2], "input gradient")


def write_pairs(directory, count=8):
    generator = np.random.default_rng(0)
    for index in range(count):
        clear = generator.integers(0, 256, (4, 5, 3), dtype=np.uint8).repeat(5, 0).repeat(5, 1)
        for name, pixels in [(f"clear/{index}.png", clear), (f"hazy/{index}_1.png", clear // 2 + 110)]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / name)
    return directory


def read_log(run_directory, column="loss"):
    with (Path(run_directory) / "log.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


def create_environment(**variables):
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}


def run_train(arguments, world_size=None, **variables):
    """Runs `train` in one process, or under torchrun, and returns the completed process."""
    launcher = [sys.executable] if world_size is None else [*TORCHRUN, f"--nproc-per-node={world_size}"]
    command = [*launcher, "-m", "tnet_engine", "train", *map(str, arguments)]
    environment = create_environment(**variables)
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr
    return process


def start_ranks(arguments, world_size, program=("-m", "tnet_engine"), **variables):
    """Starts each rank with torchrun's environment and without its agent, as if each were on its own machine."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    return [
        subprocess.Popen(
            [sys.executable, *program, "train", *map(str, arguments)],
            env=create_environment(RANK=str(rank), LOCAL_RANK=str(rank), **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(world_size)
    ]


def wait_for_ranks(processes, timeout=TIMEOUT_SECONDS):
    """Returns each rank's exit status, and each rank's standard error."""
    try:
        errors = [process.communicate(timeout=timeout)[1] for process in processes]
        return [process.returncode for process in processes], errors
    finally:
        for process in processes:
            process.kill()
