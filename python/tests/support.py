"""Generated images, and subprocesses, for the tests."""

import subprocess
import sys
import textwrap

import numpy as np
from PIL import Image

TIMEOUT_SECONDS = 120


def create_clear_image(seed=0, height=40, width=56):
    """Returns blocks of colour with low-amplitude noise."""
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 230, (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)
    return (blocks[:height, :width] + generator.integers(0, 12, (height, width, 3))).astype(np.uint8)


def create_hazy_image(seed=0, height=40, width=56):
    return create_clear_image(seed, height, width) // 2 + 110


def write_pairs(directory, count=6):
    for name, create_image in [("hazy", create_hazy_image), ("clear", create_clear_image)]:
        (directory / name).mkdir(parents=True)
        for seed in range(count):
            Image.fromarray(create_image(seed, 18, 24)).save(directory / name / f"{seed}.png")
    return directory


def run_command(*arguments):
    """Returns the standard output of the command line."""
    command = [sys.executable, "-m", "tnet_engine", *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)


def run_script(script, *arguments):
    """Runs `script` in a new interpreter, so that signals, forks and deadlocks cannot affect pytest."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
