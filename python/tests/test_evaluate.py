import json
import math

import pytest
from PIL import Image
from support import create_hazy_image, run_command, write_pairs

import tnet_engine
from tnet_engine import Dehazer, evaluate


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs", 3)


@pytest.mark.parametrize(
    ("options", "flags"), [({}, []), ({"ssim": "gaussian", "unclamped": True}, ["--ssim=gaussian", "--unclamped"])]
)
def test_scores_match_command(pairs, options, flags):
    expected = json.loads(run_command("eval", pairs, "--json", "--quiet", "--device=cpu", "--stages=2", *flags))
    actual = evaluate(pairs, Dehazer(device="cpu", stages=2), **options)
    assert [image.path for image in actual.images] == [pairs / "hazy" / image["name"] for image in expected["images"]]
    for scores, record in zip([actual, *actual.images], [expected, *expected["images"]], strict=True):
        assert (scores.psnr, scores.ssim, scores.ciede2000) == (record["psnr"], record["ssim"], record["ciede2000"])
        assert [score._asdict() for score in [scores.input, *scores.stages]] == [record["input"], *record["stages"]]


def test_results_and_default_model(pairs):
    perfect = evaluate(pairs, results=pairs / "clear")
    assert (perfect.psnr, perfect.ciede2000, perfect.unscored_count) == (math.inf, 0, 0)
    image = evaluate(pairs).images[0]
    assert image.psnr == tnet_engine.psnr(tnet_engine.dehaze(image.path), pairs / "clear/0.png")
    assert evaluate(pairs, "built-in").images[0] == image
    with pytest.raises(tnet_engine.UsageError, match="results"):
        evaluate(pairs, "built-in", results=pairs / "clear")


def test_unscored_images_are_counted_and_reported(pairs):
    (pairs / "hazy/1.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    Image.fromarray(create_hazy_image()).save(pairs / "hazy/unpaired.png")
    with pytest.warns(tnet_engine.EngineWarning) as records:
        evaluation = evaluate(pairs, Dehazer(device="cpu", threads=1))
    assert (len(evaluation.images), evaluation.unscored_count) == (2, 2)
    assert all(any(name in str(record.message) for record in records) for name in ["1.png", "unpaired.png"])


def test_error_is_raised_if_no_image_is_scored(tmp_path):
    pairs = write_pairs(tmp_path / "pairs", 1)
    (pairs / "hazy/0.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with pytest.raises(tnet_engine.FileError, match=r"0\.png"):
        evaluate(pairs)
