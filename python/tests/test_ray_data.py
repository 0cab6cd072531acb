import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image
from support import TIMEOUT_SECONDS, create_hazy_image

from tnet_engine import BatchDehazer, UsageError, dehaze

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/ray_data.py"
# Runs the example, and then a column of arrays on the same Ray instance.
RAY_SCRIPT = """
import runpy, sys
import numpy as np, ray, tnet_engine

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
rows = ray.data.read_images(sys.argv[1], mode="RGB").map_batches(
    tnet_engine.BatchDehazer,
    fn_constructor_kwargs={"output_column": "clear", "device": "cpu"},
    compute=ray.data.ActorPoolStrategy(size=1),
    batch_size=8,
    num_cpus=1,
).take_all()
assert len(rows) == 4
for row in rows:
    np.testing.assert_array_equal(row["clear"], tnet_engine.dehaze(row["image"], device="cpu", threads=1), strict=True)
"""


def test_unpickled_callable_handles_each_column_layout(tmp_path):
    transform = pickle.loads(pickle.dumps(BatchDehazer("hazy", "clear", strength=0.5, device="cpu", threads=1)))
    images = [create_hazy_image(0), create_hazy_image(1), create_hazy_image(2, 20, 30)]
    Image.fromarray(images[0]).save(tmp_path / "hazy.png")
    columns = [
        np.stack(images[:2]),
        np.stack(images[:2])[:, :, :3, 0],
        np.fromiter(images, dtype=object),
        np.array([str(tmp_path / "hazy.png")]),
    ]
    for column in columns:
        batch = transform({"hazy": column})
        assert batch["hazy"] is column
        for actual, image in zip(batch["clear"], column, strict=True):
            assert_array_equal(actual, dehaze(image, strength=0.5, device="cpu", threads=1), strict=True)
    with pytest.raises(UsageError, match="no column 'hazy'"):
        transform({"image": columns[0]})


def test_example_lists_no_hidden_file_directory_or_earlier_result(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", Mock())
    for name in ["album.jpg/0.jpg", "._1.jpg", ".Trash/2.jpg", "clear/3.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    jobs = runpy.run_path(str(EXAMPLE_PATH))["list_jobs"](tmp_path, tmp_path / "clear")
    assert [job["destination"] for job in jobs] == [str(tmp_path / "clear/album.jpg/0.jpg")]


def test_example_and_image_column_run_on_local_ray_instance(tmp_path):
    pytest.importorskip("ray")
    input_directory, output_directory = tmp_path / "hazy", tmp_path / "clear"
    (input_directory / "day 1").mkdir(parents=True)
    names, exif = ["0.png", "1.png", "day 1/0.png", "day 1/1.png"], Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "artist"
    for seed, name in enumerate(names):
        Image.fromarray(create_hazy_image(seed, 30 + 10 * (seed % 2), 50)).save(input_directory / name, exif=exif)
    (input_directory / "notes.txt").write_text("not an image")
    # Without this file, Ray queries cloud metadata endpoints, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {"HOME": str(tmp_path), "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
    # Despite its name, this also makes Ray use the loopback address on Linux.
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    command = [sys.executable, "-c", RAY_SCRIPT, EXAMPLE_PATH, input_directory, output_directory]
    subprocess.run(command, env=environment, check=True, timeout=2 * TIMEOUT_SECONDS)
    for name in names:
        actual = Image.open(output_directory / name)
        assert actual.getexif()[ExifTags.Base.Artist] == "artist"
        assert_array_equal(actual, dehaze(input_directory / name, device="cpu", threads=1), strict=True)
