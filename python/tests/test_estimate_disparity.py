"""The parts of scripts/estimate_disparity.py that need no depth model."""

import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from support import create_clear_image

SCRIPT_PATH = Path(__file__).parents[2] / "scripts/estimate_disparity.py"


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_16_bit_grey_photo_loads_as_its_8_bit_equivalent(tmp_path, monkeypatch, bit_depth):
    for name in ["torch", "transformers"]:
        monkeypatch.setitem(sys.modules, name, Mock())
    expected = create_clear_image()[..., 0]
    Image.fromarray(expected.astype(np.uint16) << (bit_depth - 8)).save(tmp_path / "photo.png")
    actual = runpy.run_path(str(SCRIPT_PATH))["load_photo"](tmp_path / "photo.png", 256)
    assert_array_equal(actual, np.dstack([expected] * 3))
